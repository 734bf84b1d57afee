"""Time every speed target, and print the ratios of this one run.

    python -m benchmarks.speed

On a CPU this times SmolLM2. On CUDA it times random weights in two Llama shapes, and needs no network.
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
from benchmarks.speed.inputs import FILES, GPU_MODELS, SHAPES

PARTS = ("training", "generation", "mmlu", "tasks", "startup")
# Each method's data, for the first model and for the others.
DATA = {"full": (["code", "chats"], ["gsm8k"]), "lora": (["gsm8k", "chats"], ["code"])}
CPU_MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, models = parser.add_argument, CPU_MODELS if DEVICE.type == "cpu" else GPU_MODELS
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--data_dir", type=os.path.abspath, default=os.environ.get("SCL_DATA_DIR"), help="default: SCL_DATA_DIR")
    add("--models", nargs="+", default=models, help=f"hub ids, folders, or the shapes {', '.join(SHAPES)}")
    add("--data", nargs="+", choices=FILES, help="default: each method meets each once or more")
    add("--methods", nargs="+", choices=DATA, default=list(DATA))
    add("--sides", nargs="*", default=[""], help="train only the sides whose name holds one of these words")
    add("--tasks", nargs="+", default=[""], help="the same for the graph and image tasks")
    add("--tokens", type=int, help="about so many a training step")
    add("--warmup", type=int, default=1 if DEVICE.type == "cpu" else 4, help="training steps that are not timed")
    add("--steps", type=int, default=3 if DEVICE.type == "cpu" else 6, help="timed steps, and repeats of all else")
    add("--new_tokens", type=int, default=32, help="to generate")
    add("--no_compile", dest="compile", action="store_false", help="leave compiled generation out")
    add("--questions", type=int, default=20, help="of each MMLU subject")
    options = parser.parse_args()
    if min(options.warmup, options.steps) < 1:
        parser.error("--warmup and --steps must be 1 or more")
    options.data_dir = options.data_dir and Path(options.data_dir)
    options.cases = [
        (model, data if options.data_dir else "the quickstart's rows", method)
        for number, model in enumerate(options.models)
        for method in options.methods
        for data in (options.data or DATA[method][number > 0])[: None if options.data_dir else 1]
    ]
    return options


def main() -> None:
    options, values, failed = parse(), defaultdict(list), []
    os.environ |= QUIET | (OFFLINE if set(options.models) <= SHAPES.keys() else {})
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/compiled"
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
