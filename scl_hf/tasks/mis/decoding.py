"""Turning scores into independent sets."""

from collections import defaultdict

import torch
from torch import Tensor

from scl_hf.tasks.mis.batch import GraphBatch

PARALLEL_ROUNDS = 32


def greedy_sets(graphs: GraphBatch, scores: Tensor) -> Tensor:
    """Visit nodes by falling score, the first of equals first, and take each that has no taken neighbour.

    Scores and the mask returned are [graphs, nodes]. A round takes every open node that no open neighbour precedes,
    which gives the set of the one-by-one rule.
    """
    scores = scores[graphs.mask]
    u, v = graphs.edges
    ahead = scores.index_select(0, u) >= scores.index_select(0, v)
    early, late = torch.where(ahead, u, v), torch.where(ahead, v, u)
    barred = torch.zeros_like(scores, dtype=torch.bool)
    for _ in range(PARALLEL_ROUNDS):
        if not len(early):
            break
        waiting = torch.zeros_like(barred).index_fill_(0, late, True)
        barred.index_fill_(0, late[~waiting.index_select(0, early)], True)
        (still_open,) = (~(barred.index_select(0, early) | barred.index_select(0, late))).nonzero(as_tuple=True)
        early, late = early.index_select(0, still_open), late.index_select(0, still_open)
    if len(early):
        barred[_barred_one_by_one(scores, early, late)] = True
    return graphs.padded(~barred)


def _barred_one_by_one(scores: Tensor, early: Tensor, late: Tensor) -> list[int]:
    """Scores that fall along a path settle two nodes a round, which would take quadratic time."""
    followers, barred = defaultdict(list), set()
    for node, follower in zip(early.tolist(), late.tolist(), strict=True):
        followers[node].append(follower)
    for node in scores.argsort(descending=True, stable=True).tolist():
        if node not in barred:
            barred.update(followers[node])
    return list(barred)
