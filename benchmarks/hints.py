"""How a finished run's head responds to true hints and to more denoising steps, on the run's held-out rows.

python -m benchmarks.hints RUN
"""

import sys
from pathlib import Path

from scl_hf.report.held_out import measure

if __name__ == "__main__":
    curves = measure(Path(sys.argv[1])).curves
    print("| prediction | NLL | token accuracy |\n|---|---|---|")
    for kind, title in (("steps", "no label, {} steps"), ("hinted", "true hint at t = {}")):
        for level, figures in curves.get(kind, {}).items():
            print(f"| {title.format(level)} | {figures['loss']:.3f} | {figures['mean_token_accuracy']:.3f} |")
