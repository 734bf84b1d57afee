"""The pacer on simulated machines: no clock is read."""

import random

import pytest
import torch

from scl_hf.drafter.pacing import Pacer, PassTimes
from scl_hf.drafter.tree import Node

CHANCES = [0.6 / rank for rank in range(1, 32)]


def speed_up(cost, accuracy, sequences=1, drafting_cost=0.1):
    """Tokens in the time of a plain step, over five answers of 200 tokens."""
    times, draw, tokens, seconds = PassTimes(), random.Random(0), 0, 0.0
    tree = [Node((), chance, None) for chance in [1.0, *CHANCES]]
    for answer in range(1, 6):
        pacer = Pacer(times, torch.device("cpu"))
        while tokens < 200 * answer:
            most = pacer.max_drafts(sequences, 100)
            count = pacer.drafts([tree[: most + 1]] * sequences) if most else 0
            gained = 1 + sum(draw.random() < accuracy * chance for chance in CHANCES[:count])
            pacer.record(drafting_cost if most else None, cost(count + 1), gained)
            tokens, seconds = tokens + gained, seconds + cost(count + 1) + drafting_cost * bool(most)
    return tokens / seconds


@pytest.mark.parametrize(
    "cost",
    [lambda width: 1.0, lambda width: 1 + 0.08 * (width - 1), lambda width: 1.0 if width <= 4 else 2.5],
    ids=["free", "linear", "a cliff"],
)
def test_the_pace_comes_near_the_best_fixed_number_of_drafts(cost):
    best = max((1 + sum(CHANCES[: width - 1])) / (cost(width) + 0.1) for width in range(1, 33))
    assert speed_up(cost, accuracy=1.0) > 0.9 * best


def test_a_drafter_that_is_sure_and_always_wrong_costs_little():
    assert speed_up(lambda width: 1 + 0.03 * (width - 1), accuracy=0.0) > 0.97


def test_a_run_of_misses_does_not_pause_a_drafter_that_pays_on_average():
    best = max((1 + 0.6 * sum(CHANCES[: width - 1])) / (1.5 + 0.03 * (width - 1)) for width in range(1, 33))
    assert speed_up(lambda width: 1 + 0.03 * (width - 1), accuracy=0.6, drafting_cost=0.5) > 0.9 * best > 1


def test_a_large_batch_is_never_drafted():
    assert speed_up(lambda width: 1.0, accuracy=1.0, sequences=16) == 1
