"""SCL training beside plain fine-tuning with TRL and with the stock Trainer, on the same steps.

A shared CPU's speed drifts, so there each side takes turns with `scl train`, and a ratio is the median over such pairs
of steps. On a GPU the sides run one after another.
"""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.inputs import length, located, steps_of
from benchmarks.speed.measuring import BF16, DEVICE, Finding, Target, alone, matrix_rate, peak_mib, show
from benchmarks.speed.sides import Job, Runner, Side, Step
from scl_hf.lm.loss import VocabularyProjection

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


def run(options: argparse.Namespace) -> Iterator[Finding]:
    for name, data, method in options.cases:
        yield from _case(located(name, options.data_dir, options.scratch), name, data, method, options)
    print(f"\nThe loss at 4,096 tokens and a vocabulary of 49,152 takes {alone(loss_memory):.0f} MiB.")


def _case(model: str, name: str, data: str, method: str, options: argparse.Namespace) -> Iterator[Finding]:
    with torch.device("meta"):
        modules = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).modules()
    weights = sum(module.weight.numel() for module in modules if isinstance(module, torch.nn.Linear))
    # Two CPU processes must fit in memory, and one on a card of 80 GB.
    tokens = options.tokens or ((2000 if weights < 2e8 else 1300) if DEVICE.type == "cpu" else 4096)
    steps = steps_of(model, data, options.data_dir, tokens, options.warmup + options.steps)
    job = Job(model, steps, method == "lora", pure_bf16=weights > 4e9)
    results, flops = _compare(job, options)

    # Two FLOP a weight and token forward, two for the input's gradient, and two for that of a weight that trains.
    limit = flops / ((4 if job.lora else 6) * weights)
    size = f"{len(steps[0])} rows and {statistics.mean(map(length, steps)):,.0f} tokens a step"
    show(
        f"{name}, {data}, {method}: {size}; the matrix rate is {flops / 1e9:,.0f} GFLOP/s",
        ("side", "tokens/s", "share of the matrix rate", "scl train's speed over it", "first step, s", "peak MiB"),
        [
            (
                side,
                f"{r.rate:.0f}",
                f"{r.rate / limit:.2f}",
                f"{r.lead:.2f}",
                f"{r.first_step:.1f}",
                f"{r.peak_mib:.0f}",
            )
            if r
            else (side, "out of memory", "", "", "", "")
            for side, r in results.items()
        ],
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


def _compare(job: Job, options: argparse.Namespace) -> tuple[dict[str, Result | None], float]:
    """Each side's result, and the matrix rate while `scl train` ran."""
    warm_up, timed = job.steps[: options.warmup], job.steps[options.warmup :]
    sides = {name: side for name, side in SIDES.items() if any(word in name for word in options.sides)}
    # A step of two long rows has no four passes, and sdpa has a chance only there.
    sides.pop(f"Trainer, {'4 passes, eager' if len(timed[0]) < 4 else '2 passes, sdpa'}, compiled", None)
    turns = DEVICE.type == "cpu"

    def started(side: Side, rounds: int = 1) -> Runner:
        runner = Runner(side, job._replace(steps=warm_up + timed * rounds), options.scratch)
        for _ in warm_up[1:]:
            runner.step()
        return runner

    def result(runner: Runner, own: list[Step | None], ours: list[Step | None]) -> Result | None:
        if runner.first is None or None in own:
            return None
        rates = [length(rows) / step.seconds for rows, step in zip(timed * len(own), own, strict=False)]
        leads = [a.seconds / b.seconds for a, b in zip(own, ours, strict=False) if b] or [float("nan")]
        peak = own[len(timed) - 1].peak_mib
        return Result(statistics.median(rates), statistics.median(leads), runner.first.seconds, peak)

    results, flops = {}, []
    with ExitStack() as stack:
        command = stack.enter_context(closing(started(Side("command"), 1 + len(sides))))
        ours = [] if turns and sides else [command.step() for _ in timed]
        if not turns:
            command.close()
        for name, side in sides.items():
            with closing(started(side)) as runner:
                own = []
                for _ in timed:
                    own.append(runner.step())
                    if turns:
                        ours.append(command.step())
                        flops.append(matrix_rate())
            results[name] = result(runner, own, ours[-len(timed) :])
    return {COMMAND: result(command, ours, ours)} | results, statistics.median(flops or [alone(matrix_rate)])


def loss_memory(tokens: int = 4096, width: int = 576, vocabulary: int = 49_152) -> float:
    """MiB that both terms and their backward pass add to the peak, the vocabulary matrix's gradient included."""
    projection = VocabularyProjection(width, vocabulary, bias=False, device=DEVICE)
    first, second = (torch.randn(tokens, width, device=DEVICE, requires_grad=True) for _ in range(2))
    labels = torch.randint(vocabulary, (tokens,), device=DEVICE)
    before = peak_mib()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=BF16):
        loss = projection.cross_entropy(first, labels=labels, cap=None)[0]
        loss = loss + projection.logit_mse(first, other=second, cap=None)
    loss.backward()
    return peak_mib() - before
