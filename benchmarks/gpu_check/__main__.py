"""Check and time scl-hf on this machine's GPUs, and write what was found as one Markdown file.

    make gpu-check

It needs no network: the models have random weights, and the examples are the quickstart's.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
import traceback
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu_check import agreement, decoding, sharded, testing, training
from benchmarks.measuring import DEVICE, OFFLINE, QUIET, hardware
from benchmarks.speed.inputs import GPU_MODELS, SHAPES
from scl_hf.errors import InputError
from scl_hf.training.launch import launch_device

PARTS = {
    "CUDA tests": testing.run,
    "Loss and gradient beside the CPU's": agreement.run,
    "Training": training.run,
    "Decoding": decoding.run,
    "ZeRO-3": sharded.run,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    gib = torch.cuda.get_device_properties(0).total_memory / 2**30 if DEVICE.type == "cuda" else 0
    add("--output", type=Path, default="runs/gpu-check.md")
    add("--models", nargs="+", choices=SHAPES, default=GPU_MODELS)
    add("--tokens", type=int, default=4096 if gib > 70 else 2048 if gib > 35 else 1024, help="a step and GPU, about")
    add("--warmup", type=int, default=3, help="training steps that are not timed")
    add("--steps", type=int, default=5, help="timed steps")
    add("--ranks", type=int, default=torch.cuda.device_count(), help="for ZeRO-3")
    add("--tests", default="tests/cuda")
    add("--use_cpu", action="store_true", help="go on without a GPU, to try this script with --models tiny")
    options = parser.parse_args()
    if min(options.warmup, options.steps) < 1:
        parser.error("--warmup and --steps must be 1 or more")
    try:
        if launch_device(options.use_cpu).type != "cuda" and not options.use_cpu:
            parser.error("this machine has no GPU. --use_cpu --models tiny tries the script itself.")
    except InputError as error:
        parser.error(str(error))
    options.gib = gib
    return options


def main() -> None:
    options, start, sections, failed = parse(), time.monotonic(), [], []
    os.environ |= QUIET | OFFLINE
    machine = f"{torch.cuda.device_count()} × {hardware()}, {options.gib:.0f} GiB" if options.gib else hardware()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "accelerate"))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.output.parent) as scratch:  # /tmp may be too small for 7B
        options.scratch = Path(scratch).resolve()
        for title, run in PARTS.items():
            print(f"{title}...", file=sys.stderr, flush=True)
            try:
                text, passed = run(options)
            except Exception as error:  # the other parts still say much
                traceback.print_exc()
                text, passed = f"This part stopped with `{type(error).__name__}`.", False
            sections.append(f"## {title}\n\n{text}")
            failed += [] if passed else [title]
            gc.collect()
            torch.cuda.empty_cache()
            verdict = f"These parts failed: {', '.join(failed)}." if failed else "No part failed."
            summary = (
                f"`make gpu-check` ran on {machine}, with {libraries} and CUDA {torch.version.cuda}, for "
                f"{(time.monotonic() - start) / 60:.1f} minutes. {verdict}"
            )
            options.output.write_text("\n\n".join(["# GPU check", summary, *sections]) + "\n", encoding="utf-8")
    print(f"{verdict} Wrote {options.output}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
