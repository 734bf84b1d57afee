import itertools
import math
import random

import pytest

from scl_hf.drafter.tree import DraftTree, likeliest_chain


def prediction(chances_after, hint):
    ranked = [sorted(enumerate(chances_after[tuple(hint[:slot])]), key=lambda pair: -pair[1]) for slot in range(3)]
    return [[token for token, _ in slot] for slot in ranked], [[chance for _, chance in slot] for slot in ranked]


@pytest.mark.parametrize("seed", range(5))
def test_denoising_steps_lead_to_the_likeliest_paths(seed):
    draw = random.Random(seed)
    paths = [path for depth in range(4) for path in itertools.product(range(3), repeat=depth)]
    chances_after = {path: [draw.random() / 2 for _ in range(3)] for path in paths}
    chance = {path: math.prod(chances_after[path[:at]][token] for at, token in enumerate(path)) for path in paths}
    tree, hints = DraftTree(), [[0, 0, 0]]
    while hints:
        for hint in hints:
            tree.add(hint, prediction(chances_after, hint))
        hints = tree.next_hints(2, 9)
    nodes = tree.likeliest(9)
    assert [node.path for node in nodes] == sorted(paths, key=lambda path: -chance[path])[:10]
    assert [node.chance for node in nodes] == pytest.approx([chance[node.path] for node in nodes])
    chain = [node.path for node in likeliest_chain(nodes)]
    assert all(path[:-1] == before for before, path in itertools.pairwise(chain))


def test_no_step_is_taken_for_drafts_that_are_unlikely_to_be_reached():
    tree = DraftTree()
    tree.add([0, 0], ([[0, 1, 2], [0, 1, 2]], [[0.7, 0.1, 0.05], [0.9, 0.01, 0.01]]))
    assert tree.next_hints(4, 9, min_chance=0.14) == [[1, 0], [2, 0]]
    assert not tree.next_hints(4, 9, min_chance=0.16)
