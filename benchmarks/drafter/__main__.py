"""Every table on the drafter. Run it again to go on where it stopped; delete a file in --output_dir to measure anew."""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.drafter import agreement, passes, picture, timing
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
CASES = [f"HuggingFaceTB/SmolLM2-{size}:{kind}" for size in ("135M", "360M") for kind in DATA]


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the tables")
    add("--cases", nargs="+", default=CASES, help="each is MODEL:DATA, or MODEL:DATA:EXAMPLES to train on fewer")
    add("--data_dir", default=os.environ.get("SCL_DATA_DIR"), help="by default SCL_DATA_DIR")
    add("--output_dir", default="runs/drafter-benchmark", help="for the models, drafters, answers and figures")
    add("--dtype", choices=("bfloat16", "float32"), help="by default bfloat16 where it is fast")
    add("--batch_size", type=int, default=4, help="of the fine-tunes")
    add("--examples", type=int, help="the drafters learn from no more than this many")
    add("--drafter_kwargs", type=json.loads, default={}, help="keys of the recipe drafter, as JSON")
    add("--seeds", type=int, default=2, help="for the table of passes")
    add("--trial_steps", type=int, default=12, help="timed, to give DFlash the same training time")
    add("--prompts", type=int, default=128, help="test prompts")
    add("--agreement_prompts", type=int, default=128, help="those of them that the agreement is measured on")
    add("--no_agreement_lookup", action="store_true", help="leave prompt lookup out of the agreement")
    add("--max_new_tokens", type=int, default=160, help="an answer that is longer does not count")
    add("--seconds", type=float, default=600, help="for the timed answers of one model")
    add("--lookup_tokens", type=int, nargs="+", default=[2, 3, 5, 7, 10, 15], help="the settings of prompt lookup")
    add("--long_prompt", type=int, default=2000, help="tokens")
    add("--gguf_converter", help="llama.cpp's convert_hf_to_gguf.py")
    add("--picture", type=Path, help="draw the speeds into this file")
    options = parser.parse_args(words)
    if not options.data_dir:
        parser.error("Set SCL_DATA_DIR or --data_dir to the folder that holds instruct/.")

    findings = defaultdict(list)
    for case in (Case(options, *words.split(":")) for words in options.cases):
        for part in options.only:
            for target, value in PARTS[part](case):
                findings[target].append(value)
    if options.picture:
        picture.draw([Case(options, *words.split(":")) for words in options.cases], options.picture)
    rows = [target.row(values) for target, values in findings.items()]
    show(f"Targets, on {hardware()}", ("what", "measure", "target", "measured", "met"), rows)


if __name__ == "__main__":
    main()
