"""SCL training beside plain fine-tuning with TRL and with the stock Trainer, on the same steps.

A shared CPU's speed drifts, so there each side takes turns with a new `scl train`, and a ratio is the median over such
pairs of steps. On a GPU the sides run one after another.
"""

import argparse
import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch
from transformers import AutoConfig

from benchmarks.measuring import BF16, DEVICE, Finding, Target, alone, matrix_rate, peak_mib, show
from benchmarks.speed.inputs import LARGE, Row, length, linear_weights, located, steps_of
from benchmarks.speed.sides import Job, Runner, Side, Step
from scl_hf.lm.fast.loss import FusedLoss, LogitTransform
from scl_hf.lm.fast.prefixes import shared_prefixes
from scl_hf.training.model import IGNORE

COMMAND, CONTROL, COMPILED, DEFAULTS = "scl train", "our supervised", "SCLTrainer, torch_compile", "TRL, defaults"
PADDING_FREE = (("padding_free", True), ("max_length", None))
# In bf16 on a CPU, eager attention beats stock sdpa on short rows, and padding-free rows lose to sorted ones.
CPU_PEERS = {
    "Trainer, 2 passes, eager, compiled": Side("trainer", 2, "eager", True),
    "Trainer, 4 passes, eager, compiled": Side("trainer", 4, "eager", True),
    "Trainer, 2 passes, sdpa, compiled": Side("trainer", 2, "sdpa", True),
    "TRL, 2 passes, eager, compiled": Side("trl", 2, "eager", True),
}
GPU_PEERS = {
    "Trainer, 1 pass, compiled": Side("trainer", 1, None, True),
    "Trainer, 4 passes, compiled": Side("trainer", 4, None, True),
    # cuDNN's attention is built anew for each length.
    "Trainer, 2 passes, padded to 128s, compiled": Side("trainer", 2, None, True, padding=128),
    "TRL, 4 passes, compiled": Side("trl", 4, None, True),
    "TRL, padding-free, flex attention, compiled": Side("trl", 1, "flex_attention", True, PADDING_FREE),
}
PEERS = CPU_PEERS if DEVICE.type == "cpu" else GPU_PEERS
SIDES = {
    CONTROL: Side("scl", options=(("objective", "supervised"),)),
    "SCLTrainer": Side("scl"),
    COMPILED: Side("scl", compiled=True),
    DEFAULTS: Side("trl defaults"),
    **PEERS,
}


class Result(NamedTuple):
    rate: float  # tokens a second
    lead: float  # of `scl train` over this side
    first_step: float
    peak_mib: float

    def cells(self, limit: float) -> list[str]:
        values = (self.rate, self.rate / limit, *self[1:])
        return [f"{value:.{digits}f}" for value, digits in zip(values, (0, 2, 2, 1, 0), strict=True)]


def run(options: argparse.Namespace) -> Iterator[Finding]:
    for name, data, method in options.cases:
        yield from _case(located(name, options.data_dir, options.scratch), name, data, method, options)
    print(f"\nThe loss at 4,096 tokens and a vocabulary of 49,152 takes {alone(loss_memory):.0f} MiB.")


def _case(model: str, name: str, data: str, method: str, options: argparse.Namespace) -> Iterator[Finding]:
    weights, config = linear_weights(model), AutoConfig.from_pretrained(model)
    # Two CPU processes must fit in memory, and one on a card of 80 GB.
    tokens = options.tokens or ((2000 if weights < 2e8 else 1300) if DEVICE.type == "cpu" else 4096)
    steps = steps_of(model, data, options.data_dir, tokens, options.warmup + options.steps)
    job = Job(model, steps, method == "lora", pure_bf16=weights > LARGE)
    results, flops = _compare(job, options)

    limit = flops / ((4 if job.lora else 6) * weights)
    needed = statistics.mean(
        _needed(rows, config.vocab_size * config.hidden_size / weights) for rows in steps[options.warmup :]
    )
    show(
        f"{name}, {data}, {method}{', all weights in bf16 on every side' * job.pure_bf16}: {len(steps[0])} rows and "
        f"{statistics.mean(map(length, steps)):,.0f} tokens a step. The matrix rate is {flops / 1e9:,.0f} GFLOP/s, "
        f"and we make {needed:.0%} of plain fine-tuning's products.",
        ("side", "tokens/s", "share of the matrix rate", "scl train's speed over it", "first step, s", "peak MiB"),
        [(side, *(result.cells(limit) if result else ["failed"] * 5)) for side, result in results.items()],
    )
    if not (ours := results[COMMAND]):
        return
    what = "SCL training, LoRA" if job.lora else "SCL training, full"
    if leads := [result.lead for side, result in results.items() if side in PEERS and result]:
        yield Target(what, "speed over the fastest tuned peer", least=2), min(leads)
        if compiled := results.get(COMPILED):
            yield Target(what, "the same with torch_compile", least=2), min(leads) / compiled.lead
    if defaults := results.get(DEFAULTS):
        yield Target(what, "speed over TRL's defaults", least=4), defaults.lead
        yield Target(what, "memory over TRL's defaults", most=1), ours.peak_mib / defaults.peak_mib
    if control := results.get(CONTROL):
        yield Target(what, "speed over our supervised", least=0.95), control.lead
    yield Target(what, "share of the matrix rate", least=0.5), ours.rate / limit
    yield Target(what, "the same, of the products that we make", least=0.5), needed * ours.rate / limit


def _needed(rows: list[Row], projection_share: float) -> float:
    """The share of the products that is left when shared beginnings run once, and only labels are projected."""
    lengths = [length([row]) for row in rows]
    prefixes = shared_prefixes(torch.tensor([token for row in rows for token in row["input_ids"]]), lengths)
    run = sum(prefixes.own_lengths if prefixes else lengths)
    labels = sum(label != IGNORE for row in rows for label in row["labels"])
    return (run * (1 - projection_share) + labels * projection_share) / sum(lengths)


def _compare(job: Job, options: argparse.Namespace) -> tuple[dict[str, Result | None], float]:
    """Each side's result, and the matrix rate meanwhile."""
    sides = {name: side for name, side in SIDES.items() if any(word in name for word in options.sides)}
    # A step of two long rows has no four passes, and sdpa has a chance only there.
    sides.pop(f"Trainer, {'4 passes, eager' if len(job.steps[0]) < 4 else '2 passes, sdpa'}, compiled", None)
    flops = []

    def together(*group: Side) -> list[list[Step]]:
        with ExitStack() as stack:
            runners = [stack.enter_context(closing(Runner(side, job, options.scratch))) for side in group]
            for _ in job.steps[1:]:
                for runner in runners:
                    runner.step()
                flops.extend([matrix_rate()] if DEVICE.type == "cpu" else [])
        return [runner.steps for runner in runners]

    def result(runs: list[list[Step]], ours: list[Step]) -> Result | None:
        if not (runs := [steps for steps in runs if len(steps) == len(job.steps)]):
            return None
        timed = range(options.warmup, len(job.steps))
        return Result(
            statistics.median(length(job.steps[n]) / steps[n].seconds for steps in runs for n in timed),
            statistics.median([runs[0][n].seconds / ours[n].seconds for n in timed if n < len(ours)] or [math.nan]),
            statistics.median(steps[0].seconds for steps in runs),
            statistics.median(steps[-1].peak_mib for steps in runs),
        )

    turns, results = DEVICE.type == "cpu" and bool(sides), {}
    commands = [] if turns else together(Side("command"))
    for name, side in sides.items():
        own, *partner = together(side, *[Side("command")] * turns)
        commands += partner
        results[name] = result([own], commands[-1])
    return {COMMAND: result(commands, commands[0])} | results, statistics.median(flops or [alone(matrix_rate)])


def loss_memory(tokens: int = 4096, width: int = 576, vocabulary: int = 49_152) -> float:
    """MiB that both terms and their backward pass add to the peak, the vocabulary matrix's gradient included."""
    fused = FusedLoss(torch.nn.Linear(width, vocabulary, bias=False, device=DEVICE), LogitTransform())
    first, second = (torch.randn(tokens, width, device=DEVICE, requires_grad=True) for _ in range(2))
    labels = torch.randint(vocabulary, (tokens,), device=DEVICE)
    before = peak_mib()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=BF16):
        loss = fused.cross_entropy(first, labels).total + fused.logit_mse(first, second)
    loss.backward()
    return peak_mib() - before
