"""How many drafts to verify, and whether to draft at all, from the drafter's confidence and the measured cost."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate

import torch

from scl_hf.drafter.tree import Node

WIDTHS = (1, 2, 4, 6, 8, 12, 16, 24, 32)  # tokens of one sequence in a pass, the anchor included
# In half precision a pass's shape changes its rounding, so a result that must repeat cannot follow the clock.
REPEATABLE_DRAFT_TOKENS = 7
FORGET_AFTER = 1000  # passes; a time that was measured under load must not rule a width out for good
SMOOTHING = 0.1
FIRST_CREDIT, MAX_CREDIT = 2.0, 6.0  # plain steps that drafting may lose before it pauses


def max_drafted_sequences(device: torch.device) -> int:
    """Beyond four tokens for each of these, a pass costs in proportion to its tokens, and drafts cannot pay."""
    return 8 if device.type == "cpu" else 64


class PassTimes:
    """The recent times of one backbone's passes, by their shape, and what drafting saved. Kept from call to call."""

    def __init__(self) -> None:
        self.passes, self.credit = 0, FIRST_CREDIT
        self.samples: dict[tuple[int, ...], tuple[int, deque[float]]] = {}

    def add(self, shape: tuple[int, ...], seconds: float) -> None:
        self.passes += 1
        _, recent = self.samples.get(shape, (0, deque(maxlen=5)))
        recent.append(seconds)
        self.samples[shape] = self.passes, recent

    def get(self, shape: tuple[int, ...]) -> float | None:
        """None until two passes were timed: the first of a shape may include choosing its kernels."""
        last, recent = self.samples.get(shape, (0, ()))
        return sorted(recent)[(len(recent) - 1) // 2] if len(recent) > 1 and self.passes - last < FORGET_AFTER else None


class Pacer:
    """Decides for one call of `generate`. Once drafting has lost the time that it saved, ever longer pauses follow."""

    def __init__(self, times: PassTimes, device: torch.device) -> None:
        self.times = times
        self.max_tokens = 4 * max_drafted_sequences(device)
        self.gained = self.spent = 0.0  # running means of a round's tokens a sequence, and of its time in plain steps
        self.accepted = self.expected = 1.0
        self.pause = self.plain_steps_left = 0

    def max_drafts(self, sequences: int, length: int) -> int:
        """Begin a round. 0 makes it a plain step."""
        self.shape = (sequences - 1).bit_length(), (length // 512).bit_length()
        self.plain_steps_left -= 1
        self.costs: dict[int, float] = {}
        known = None
        for width in (width for width in WIDTHS if width * sequences <= self.max_tokens):
            seconds = self.times.get((*self.shape, width))
            if (cost := seconds or known) is not None:  # the next width is taken to be free until it has been tried
                self.costs[width] = cost
            known = seconds
        if self.plain_steps_left >= 0 or 1 not in self.costs or 4 * sequences > self.max_tokens:
            return 0
        return max(self.costs) - 1

    def drafts(self, trees: Sequence[Sequence[Node]]) -> int:
        """The number of drafts past which one more gains less than its time would in later rounds."""
        chances = [[*accumulate((node.chance for node in tree[1:]), initial=0.0)] for tree in trees]
        gains = {w: sum(each[min(w, len(each)) - 1] for each in chances) / len(trees) for w in self.costs}
        rate = max(1.0, self.gained / self.spent if self.spent else 1.5) / self.costs[1]
        width = max(gains, key=lambda w: gains[w] * self.accepted / self.expected - rate * self.costs[w])
        self.width, self.promised = width, gains[width]
        return width - 1

    def record(self, drafting_seconds: float | None, pass_seconds: float, tokens: float) -> None:
        """End a round, which gained `tokens` a sequence."""
        self.times.add((*self.shape, 1 if drafting_seconds is None else self.width), pass_seconds)
        if drafting_seconds is None:
            return
        if not self.spent:  # the benefit of the doubt
            self.gained, self.spent = 1.3, 1.0
        spent = (drafting_seconds + pass_seconds) / self.costs[1]
        self.gained += SMOOTHING * (tokens - self.gained)
        self.spent += SMOOTHING * (spent - self.spent)
        self.accepted += SMOOTHING / 2 * (tokens - 1 - self.accepted)
        self.expected += SMOOTHING / 2 * (self.promised - self.expected)
        credit = self.times.credit + tokens - spent
        self.times.credit = min(MAX_CREDIT, max(0.0, credit))
        if credit < 0:
            self.pause = self.plain_steps_left = min(32, 2 * self.pause + 1)
        elif credit >= FIRST_CREDIT:
            self.pause = 0
