"""Every table on the drafter. Run it again to go on where it stopped; delete a file in --output_dir to measure anew."""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.drafter import agreement, passes, timing
from benchmarks.drafter.cases import DATA, Case
from benchmarks.measuring import hardware, show

PARTS = {
    "stage": timing.stage_time,
    "passes": passes.run,
    "speed": timing.speed,
    "slow": timing.slow_cases,
    "agreement": agreement.run,
    "llama.cpp": timing.llama_cpp,
}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the tables")
    add("--models", nargs="+", default=[f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M")], help="to tune")
    add("--data", nargs="+", choices=DATA, default=list(DATA), help="the kinds of data")
    add("--data_dir", default=os.environ.get("SCL_DATA_DIR"), help="by default SCL_DATA_DIR")
    add("--output_dir", default="runs/drafter-benchmark", help="for the models, drafters, answers and figures")
    add("--dtype", choices=("bfloat16", "float32"), help="by default bfloat16 where it is fast")
    add("--share", type=float, default=1.0, help="of the training examples, for the fine-tunes and their drafters")
    add("--drafter_kwargs", type=json.loads, default={}, help="keys of the recipe drafter, as JSON")
    add("--seeds", type=int, default=2, help="for the table of passes")
    add("--trial_steps", type=int, default=12, help="timed, to give DFlash the same training time")
    add("--prompts", type=int, default=128, help="test prompts")
    add("--agreement_prompts", type=int, default=128, help="those of them that the agreement is measured on")
    add("--max_new_tokens", type=int, default=160, help="an answer that is longer does not count")
    add("--seconds", type=float, default=600, help="for the timed answers of one model")
    add("--lookup_tokens", type=int, nargs="+", default=[2, 3, 5, 7, 10, 15], help="the settings of prompt lookup")
    add("--long_prompt", type=int, default=2000, help="tokens")
    add("--gguf_converter", help="llama.cpp's convert_hf_to_gguf.py")
    options = parser.parse_args(words)
    if not options.data_dir:
        parser.error("Set SCL_DATA_DIR or --data_dir to the folder that holds instruct/.")

    findings = defaultdict(list)
    for case in (Case(model, kind, options) for model in options.models for kind in options.data):
        for part in options.only:
            for target, value in PARTS[part](case):
                findings[target].append(value)
    rows = [target.row(values) for target, values in findings.items()]
    show(f"Targets, on {hardware()}", ("what", "measure", "target", "measured", "met"), rows)


if __name__ == "__main__":
    main()
