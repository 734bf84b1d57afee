"""Training steps beside those of the plain `Trainer` and of TRL."""

import argparse
import statistics
from contextlib import closing
from importlib.util import find_spec

from benchmarks.gpu_check.testing import MISSING
from benchmarks.measuring import matrix_rate
from benchmarks.speed.inputs import LARGE, length, linear_weights, located, steps_of
from benchmarks.speed.sides import Job, Runner, Side
from scl_hf.text import table

SIDES = {
    "SCLTrainer": Side("scl"),
    "the same, supervised": Side("scl", options=(("objective", "supervised"),)),
    "Trainer": Side("trainer", 2),
    "TRL": Side("trl", 2),
}


def run(options: argparse.Namespace) -> tuple[str, bool]:
    peak, rows, passed = matrix_rate(), [], True
    sides = {name: side for name, side in SIDES.items() if side.library != "trl" or find_spec("trl")}
    for name in options.models:
        model = located(name, None, options.scratch)
        weights = linear_weights(model)
        steps = steps_of(model, "", None, options.tokens, options.warmup + options.steps)
        job = Job(model, steps, lora=weights > LARGE, pure_bf16=False)
        for label, side in sides.items():
            with closing(Runner(side, job, options.scratch)) as runner:
                for _ in steps[1:]:
                    runner.step()
            cells = ["failed"] * 3
            if len(runner.steps) == len(steps):
                rate = statistics.median(
                    length(steps[n]) / runner.steps[n].seconds for n in range(options.warmup, len(steps))
                )
                mfu = rate * (4 if job.lora else 6) * weights / peak
                cells = [f"{rate:,.0f}", f"{mfu:.0%}", f"{runner.steps[-1].peak_mib / 2**10:.1f}"]
            elif side.library == "scl":
                passed = False
            rows.append([name, "LoRA" if job.lora else "full", label, *cells])
    text = (
        f"A step has about {options.tokens:,} tokens of the quickstart's examples, and the figure is the median of "
        f"{options.steps} steps. MFU sets plain fine-tuning's FLOP for these tokens against the "
        f"{peak / 1e12:.3g} TFLOP/s that a large matrix multiplication reaches here. No trainer is compiled, "
        "checkpoints activations or has the Hub's kernels. "
        "The peers get each step sorted by length, in two micro-batches."
    )
    notes = [] if len(sides) == len(SIDES) else [f"TRL: {MISSING.format('dev')}"]
    header = ("shape", "method", "trainer", "tokens/s", "MFU", "peak GiB")
    return "\n\n".join([text, table(header, rows), *notes]), passed
