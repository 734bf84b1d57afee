"""The two families of random graphs in the paper's section 5.3."""

import math

import numpy as np

from scl_hf.tasks.mis.graph import Graph


def erdos_renyi(random: np.random.Generator) -> Graph:
    """700 to 800 nodes, each pair joined with probability 0.15."""
    nodes = int(random.integers(700, 801))
    return Graph.from_edges(nodes, np.argwhere(np.triu(random.random((nodes, nodes), np.float32) < 0.15, 1)))


def model_rb(random: np.random.Generator) -> Graph:
    """20 to 24 cliques of 5 to 11 nodes, with 200 to 300 nodes in all."""
    n = k = 0
    while not 200 <= n * k <= 300:
        n, k = int(random.integers(20, 25)), int(random.integers(5, 12))
    return joined_cliques(n, k, random.uniform(0.3, 1), random)


def joined_cliques(n: int, k: int, p: float, random: np.random.Generator) -> Graph:
    """n cliques of k nodes. Each round picks two, and joins a share p of their pairs that are not joined yet."""
    a = math.log(k) / math.log(n)
    r = -a / math.log(1 - p)
    rounds = max(0, math.floor(r * n * math.log(n) - 1))
    first, second = np.triu_indices(n, 1)
    picked, times = np.unique(random.integers(len(first), size=rounds), return_counts=True)
    # All rounds on two cliques together take the start of one random order of their k² = n^(2a) pairs.
    order = random.permuted(np.tile(np.arange(k * k), (len(picked), 1)), axis=1)
    which, cell = np.nonzero(order < times[:, None] * math.floor(p * k * k))
    between = np.stack([first[picked[which]] * k + cell // k, second[picked[which]] * k + cell % k], axis=1)
    within = np.arange(n)[:, None, None] * k + np.stack(np.triu_indices(k, 1), axis=1)
    return Graph.from_edges(n * k, np.concatenate([within.reshape(-1, 2), between]))


GENERATORS = {"rb": model_rb, "er": erdos_renyi}
