"""Time every speed target, and print the ratios of this one run.

    python -m benchmarks.speed

On a CPU this times SmolLM2. On CUDA it times random weights in two Llama shapes, and needs no network.
docs/results/speed.md describes the method.
"""

import argparse
import os
import sys
import tempfile
import traceback
from collections import defaultdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks.measuring import BF16, DEVICE, OFFLINE, QUIET, hardware, show
from benchmarks.speed.cases import CASES, UNRELATED
from benchmarks.speed.inputs import GPU_MODELS, SHAPES

PARTS = ("training", "generation", "mmlu", "tasks", "startup", "growth")
CPU_MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, models = parser.add_argument, CPU_MODELS if DEVICE.type == "cpu" else GPU_MODELS
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--data_dir", type=os.path.abspath, default=os.environ.get("SCL_DATA_DIR"), help="default: SCL_DATA_DIR")
    add("--models", nargs="+", default=models, help=f"hub ids, folders, or the shapes {', '.join(SHAPES)}")
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="of training")
    add("--controls", nargs="*", choices=CASES, default=UNRELATED, help="the cases that time our supervised too")
    add("--sides", nargs="*", default=[""], help="of SCLTrainer and TRL's defaults, those named with one of the words")
    add("--peers", type=int, default=2, help="so many of the trial's fastest are timed")
    add("--try", dest="kinds", nargs="+", default=[""], help="a trial adds only the peers named with one of the words")
    add("--trial_only", action="store_true", help="choose and compile the peers, and time nothing")
    add("--miniature", action="store_true", help="only to see that all runs: time the trial's small models")
    add("--cache_dir", type=Path, default=Path.home() / ".cache/scl_hf/speed", help="for trials and compiled code")
    add("--tasks", nargs="+", default=[""], help="the graph and image tasks named with one of the words")
    add("--tokens", type=int, help="about so many a training step, where the case does not fix its size")
    add("--enough_tokens", type=int, help="a case takes no further step once it has timed so many")
    add("--warmup", type=int, default=1 if DEVICE.type == "cpu" else 4, help="training steps that are not timed")
    add("--steps", type=int, default=3 if DEVICE.type == "cpu" else 6, help="timed steps, and repeats of all else")
    add("--new_tokens", type=int, default=32, help="to generate")
    add("--no_compile", dest="compile", action="store_false", help="leave compiled generation out")
    add("--subjects", nargs="+", default=["abstract_algebra", "high_school_biology", "sociology"], help="of MMLU")
    add("--questions", type=int, default=20, help="of each MMLU subject")
    add("--default_questions", type=int, help="fewer for lm-eval's defaults, which may emulate bf16")
    add("--batch_sizes", type=int, nargs="+", default=[2, 4, 8] if DEVICE.type == "cpu" else [8, 16, 32])
    add("--scale", type=float, default=1, help="multiplies the sizes of the inputs in the part `growth`")
    add("--features", nargs="+", default=[""], help="of that part, those named with one of the words")
    options = parser.parse_args()
    if min(options.warmup, options.steps) < 1:
        parser.error("--warmup and --steps must be 1 or more")
    options.data_dir = options.data_dir and Path(options.data_dir)
    return options


def main() -> None:
    options, values, failed = parse(), defaultdict(list), []
    os.environ |= QUIET | (OFFLINE if set(options.models) <= SHAPES.keys() else {})
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(options.cache_dir.resolve() / "compiled")
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for part in options.only:
            print(f"Timing {part}", file=sys.stderr)
            try:
                for target, value in import_module(f"benchmarks.speed.{part}").run(options):
                    values[target].append(value)
            except Exception:  # the other parts take too long to lose
                traceback.print_exc()
                failed.append(part)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    show(
        f"{hardware()}; {'bf16' if BF16 else 'float32'}; {libraries}",
        ("what", "measure", "target", "measured", "cases met"),
        [target.row(each) for target, each in values.items()],
    )
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
