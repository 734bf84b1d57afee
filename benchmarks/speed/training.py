"""SCL training beside plain fine-tuning with the stock Trainer and with TRL, on the same steps.

A shared CPU's speed drifts, so there each side takes turns with `scl train` if both fit in memory, and a ratio is the
median over such pairs of steps. On a GPU the sides run one after another.
"""

import argparse
import statistics
import sys
import traceback
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import psutil
import torch

from benchmarks.measuring import BF16, DEVICE, FORK, Finding, Target, alone, now, peak_mib, show
from benchmarks.speed.cases import CASES, UNRELATED, Case
from benchmarks.speed.inputs import LARGE, Row, length, linear_weights, located, miniature, steps_of
from benchmarks.speed.peers import fastest_peers, in_miniature
from benchmarks.speed.sides import Job, Runner, Side, Step
from scl_hf.lm.fast.loss import FusedLoss, LogitTransform

COMMAND, CONTROL, DEFAULTS = "scl train", "our supervised", "TRL, defaults"
OTHERS = {
    "SCLTrainer": Side("scl"),
    "SCLTrainer, torch_compile": Side("scl", compiled=True),
    DEFAULTS: Side("trl defaults"),
}
WARM_MICRO_BATCHES = 2  # of a peer's step that is not timed; the others are cut to a few tokens
ROOM = 1.3  # the free memory that a second side needs, over our peak


class Result(NamedTuple):
    rate: float  # tokens a second
    leads: list[float]  # of `scl train` over this side, in each step
    peak_mib: float

    @property
    def lead(self) -> float:
        return statistics.median(self.leads)

    def lead_with_range(self) -> str:
        return f"{self.lead:.2f}" + f" ({min(self.leads):.2f} to {max(self.leads):.2f})" * (len(self.leads) > 1)


class Outcome(NamedTuple):
    label: str
    timed: list[list[Row]]
    results: dict[str, Result]  # of the sides that did not fail
    peer: str | None  # the fastest

    def step(self) -> str:
        return f"{statistics.mean(map(length, self.timed)):,.0f} in {len(self.timed[0])}"


def run(options: argparse.Namespace) -> Iterator[Finding]:
    outcomes, failed = {}, []
    for name in options.cases:
        try:
            if outcome := _case(name, CASES[name], options):
                outcomes[name] = outcome
                yield from _findings(CASES[name], outcome)
        except Exception:  # the other cases take too long to lose
            traceback.print_exc()
            failed.append(name)
    _summarise({name: outcome for name, outcome in outcomes.items() if outcome.peer}, options.miniature)
    if all(name in outcomes and outcomes[name].peer for name in UNRELATED):
        mean = statistics.geometric_mean(outcomes[name].results[outcomes[name].peer].lead for name in UNRELATED)
        print(f"\nThe geometric mean of the first six speed-ups is {mean:.2f}.")
        yield Target("SCL training, unrelated examples", "geometric mean of those speeds", least=1.35), mean
    if failed:
        raise RuntimeError(f"These cases failed: {', '.join(failed)}")
    if outcomes:
        memory = alone(loss_memory, context=FORK)
        print(f"\nThe loss at 4,096 tokens and a vocabulary of 49,152 takes {memory:.0f} MiB.")


def _case(name: str, case: Case, options: argparse.Namespace) -> Outcome | None:
    start, model_name = now(), case.model_among(options.models)
    model = located(model_name, options.data_dir, options.scratch)
    weights = linear_weights(model)
    # Two CPU processes should fit in memory, and one on a card of 80 GB.
    tokens = options.tokens or ((2000 if weights < 2e8 else 1300) if DEVICE.type == "cpu" else 4096)
    steps = steps_of(model, case.data, options.data_dir, tokens, options.warmup + options.steps)
    while sum(map(length, steps[options.warmup : -1])) >= (options.enough_tokens or sys.maxsize):
        steps.pop()
    job = Job(model, steps, case.lora, pure_bf16=weights > LARGE)
    label = f"{model_name.rpartition('/')[2]}, {case.data}, {'LoRA' if case.lora else 'full'}"
    peers = fastest_peers(label, job, case.packs, options)
    if options.trial_only:
        return None

    sides = {CONTROL: Side("command", options=(("objective", "supervised"),))} if name in options.controls else {}
    sides |= peers | {key: side for key, side in OTHERS.items() if any(word in key for word in options.sides)}
    job = in_miniature(job, miniature(model, options.scratch)) if options.miniature else job
    results, in_turns = _compare(job, sides, options)
    peer = min(peers.keys() & results.keys(), key=lambda side: results[side].lead, default=None)
    outcome = Outcome(label, job.steps[options.warmup :], results, peer)
    show(
        f"{label}{', all weights in bf16 on every side' * job.pure_bf16}: {outcome.step()} (tokens in sequences) per "
        f"step. The sides ran {'in turns' if in_turns else 'one after another'}, and all took {now() - start:.0f} s.",
        ("side", "tokens/s", "scl train's speed over it", "peak MiB"),
        [(side, f"{each.rate:,.0f}", each.lead_with_range(), f"{each.peak_mib:,.0f}") for side, each in results.items()]
        + [(side, *["failed"] * 3) for side in sides if side not in results],
    )
    return outcome


def _compare(job: Job, sides: dict[str, Side], options: argparse.Namespace) -> tuple[dict[str, Result], bool]:
    """The result of each side that does not fail, and whether they took turns. Ours repeats the steps for each."""
    warm, timed = job.steps[: options.warmup], job.steps[options.warmup :]

    def started(side: Side, steps: list[list[Row]]) -> Runner:
        runner = Runner(side, job._replace(steps=steps), options.scratch)
        for _ in warm[1:]:
            runner.step()
        return runner

    def take_turns(*runners: Runner) -> None:
        for _ in timed:
            for runner in runners:
                runner.step()

    def result(steps: list[Step], ours: list[Step]) -> Result:
        rate = statistics.median(length(rows) / step.seconds for rows, step in zip(timed, steps, strict=True))
        return Result(rate, [a.seconds / b.seconds for a, b in zip(steps, ours, strict=True)], steps[-1].peak_mib)

    results = {}
    with closing(started(Side("command"), warm + timed * max(1, len(sides)))) as command:
        needed = ROOM * 2**20 * max((step.peak_mib for step in command.steps), default=0)
        in_turns = DEVICE.type == "cpu" and bool(sides) and psutil.virtual_memory().available > needed
        if not in_turns:
            take_turns(command)
            command.close()
        for name, side in sides.items():
            with closing(started(side, [_shortened(rows, side.passes) for rows in warm] + timed)) as runner:
                take_turns(runner, *[command] * in_turns)
            if command.failed:
                break
            if not runner.failed:
                results[name] = result(runner.steps[-len(timed) :], command.steps[-len(timed) :])
    if command.failed:
        raise RuntimeError("scl train failed.")
    ours = command.steps[-len(timed) :]
    return {COMMAND: result(ours, ours)} | results, in_turns


def _shortened(rows: list[Row], passes: int) -> list[Row]:
    """The longest micro-batches warm up all that the others would. They come first, since Inductor tunes to those.

    Unequal lengths keep the mask, and so the compiled code.
    """
    cut = len(rows) // passes * max(0, passes - WARM_MICRO_BATCHES)
    return rows[cut:] + [{key: x[-40 - n % 2 :] for key, x in row.items()} for n, row in enumerate(rows[:cut])]


def _findings(case: Case, outcome: Outcome) -> Iterator[Finding]:
    what, results = f"SCL training, {case.kind}", outcome.results
    if outcome.peer:
        yield Target(what, "speed over the fastest tuned peer", least=case.least), results[outcome.peer].lead
    if defaults := results.get(DEFAULTS):
        yield Target(what, "speed over TRL's defaults", least=4), defaults.lead
        yield Target(what, "memory over TRL's defaults", most=1), results[COMMAND].peak_mib / defaults.peak_mib
    if control := results.get(CONTROL):
        yield Target(what, "speed over our supervised", least=0.97), control.lead


def _summarise(outcomes: dict[str, Outcome], in_miniature: bool) -> None:
    speeds, settings = [], []
    for outcome in outcomes.values():
        ours, peer, control = (outcome.results.get(side) for side in (COMMAND, outcome.peer, CONTROL))
        over_control = control.lead_with_range() if control else "not timed"
        speeds.append((outcome.label, f"{ours.rate:,.0f}", f"{peer.rate:,.0f}", peer.lead_with_range(), over_control))
        memory = f"{ours.peak_mib:,.0f} and {peer.peak_mib:,.0f}"
        settings.append((outcome.label, outcome.step(), len(outcome.timed), outcome.peer, memory))
    if outcomes:
        header = ("case", "`scl train`, tokens per second", "the peer", "speed-up", "speed over our supervised")
        show("Training" + ", with two layers and a vocabulary cut alike" * in_miniature, header, speeds)
        header = ("case", "tokens in sequences, per step", "timed steps", "the peer", "peak MiB, ours and the peer's")
        show("The steps and the peers", header, settings)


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
