"""Finding the fastest way to run the stock Trainer or TRL on a case, by a trial on a miniature of its model.

A miniature's layers compile to the same code as the model's, so the trial also fills Inductor's cache.
"""

import argparse
import json
import math
import traceback
from importlib.metadata import version
from pathlib import Path

from benchmarks.measuring import BF16, DEVICE, FORK, alone, hardware, show
from benchmarks.speed.inputs import Row, length, miniature, within_vocabulary
from benchmarks.speed.sides import Job, Side, Step, train
from scl_hf.data.hashing import hash_values

KINDS = {
    "Trainer, sdpa, compiled": Side("trainer", attention="sdpa", compiled=True),
    "Trainer, uncompiled": Side("trainer"),
    "TRL, compiled": Side("trl", compiled=True),
}
if DEVICE.type == "cpu":
    # In bf16 on a CPU, eager attention beats stock sdpa on short sequences.
    KINDS["Trainer, eager, compiled"] = Side("trainer", attention="eager", compiled=True)
    KINDS["Trainer, padding-free, compiled"] = Side("trainer", attention="sdpa", compiled=True, padding_free=True)
else:
    # cuDNN's attention is built anew for each length.
    KINDS["Trainer, padded to 128s, compiled"] = Side("trainer", compiled=True, padding=128)
    KINDS["TRL, padding-free, flex attention, compiled"] = Side("trl", 1, "flex_attention", True, padding_free=True)
# The three sizes of micro-batch that are nearest to this many tokens are tried, on a step of at most so many.
MICRO_BATCH, TRIAL_TOKENS = (500, 6000) if DEVICE.type == "cpu" else (4096, 32_000)
LEAST_PADDING = 0.05  # of the tokens; with less, a padding-free peer can only lose by its longer attention
FAILED = math.inf

Times = dict[str, dict[str, float]]  # for each kind, seconds by the sequences in a micro-batch


def in_miniature(job: Job, model: str) -> Job:
    return job._replace(model=model, steps=within_vocabulary(job.steps, model))


def fastest_peers(label: str, job: Job, packs: bool, options: argparse.Namespace) -> dict[str, Side]:
    """The best of all that have been tried, in this run or an earlier one with the same hardware and libraries."""
    size, libraries = len(job.steps[0]), [version(name) for name in ("torch", "transformers", "trl", "peft")]
    file = options.cache_dir / f"trial-{hash_values(label, size, hardware(), BF16, libraries)}.json"
    times: Times = json.loads(file.read_text()) if file.exists() else {}
    allowed = [kind for kind, side in KINDS.items() if packs or not side.padding_free]
    if kinds := [kind for kind in allowed if kind not in times and any(word in kind for word in options.kinds)]:
        small = in_miniature(job, miniature(job.model, options.scratch))
        times = alone(_trial, small, kinds, times, options.scratch, context=FORK)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(times))
    ranked = {f"{kind}, micro-batches of {rows}": (time, kind, int(rows)) for time, kind, rows in _ranked(times)}
    if kinds or options.trial_only:
        show(f"The trial for {label}", ("peer", "seconds"), [(name, f"{x[0]:.3f}") for name, x in ranked.items()])
    return {
        name: KINDS[kind]._replace(passes=size // rows)
        for name, (time, kind, rows) in list(ranked.items())[: options.peers]
        if time != FAILED
    }


def _ranked(times: Times) -> list[tuple[float, str, str]]:
    return sorted((time, kind, rows) for kind in times for rows, time in times[kind].items())


def _trial(job: Job, kinds: list[str], times: Times, scratch: Path) -> Times:
    """The first kind that works finds the best size of micro-batch, and the others take that."""
    rows = job.steps[-1]
    while length(rows) > TRIAL_TOKENS and len(rows) % 2 == 0:
        rows = rows[::2]
    sizes = [size for size in range(1, len(rows) + 1) if len(rows) % size == 0]
    sizes.sort(key=lambda size: abs(math.log(size * length(rows) / len(rows) / MICRO_BATCH)))
    for kind in kinds:
        best = [int(size) for time, _, size in _ranked(times) if time != FAILED][:1]
        if best and KINDS[kind].padding_free and _padding(rows, *best) < LEAST_PADDING:
            times[kind] = {}
            continue
        times[kind] = {
            str(size): _time(KINDS[kind]._replace(passes=len(rows) // size), job._replace(steps=[rows] * 2), scratch)
            for size in best or sizes[:3]
        }
    return times


def _padding(rows: list[Row], size: int) -> float:
    """Over the tokens of sorted `rows`, in micro-batches of `size`."""
    return size * length(rows[size - 1 :: size]) / length(rows) - 1


def _time(side: Side, job: Job, scratch: Path) -> float:
    """Of the last step. On a CPU it is processor time, which other programs disturb less."""
    steps: list[Step] = []
    try:
        train(side, job, scratch, steps.append)
    except Exception:  # not every model compiles, and not every size fits
        traceback.print_exc(limit=-1)
        return FAILED
    return steps[-1].processor_seconds if DEVICE.type == "cpu" else steps[-1].seconds
