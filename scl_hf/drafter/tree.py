"""A tree of drafts, grown from the drafter's predictions for several hints."""

from heapq import heappop, heappush
from typing import NamedTuple

Path = tuple[int, ...]
Prediction = tuple[list[list[int]], list[list[float]]]
"""For one hint, each slot's likeliest tokens and their chances, best first."""

UNHINTED_DISCOUNT = 0.6  # for a slot that was predicted after other tokens than those of the path


class Node(NamedTuple):
    path: Path  # the tokens after the anchor
    chance: float  # that the backbone chooses all of them
    prediction: Prediction  # that of the hint which shares most of the path


class DraftTree:
    """A slot reads only the hint before it, so one hint gives the next token's chances for each of its beginnings."""

    def __init__(self, unhinted_discount: float = UNHINTED_DISCOUNT) -> None:
        self.unhinted_discount = unhinted_discount
        self.hinted: dict[Path, Prediction] = {}

    def add(self, hint: list[int], prediction: Prediction) -> None:
        for depth in range(len(hint)):
            self.hinted.setdefault(tuple(hint[:depth]), prediction)

    def likeliest(self, count: int) -> list[Node]:
        """The anchor and then `count` drafts, likeliest first. Any beginning of the list is a tree."""
        nodes = [Node((), 1.0, self.hinted[()])]
        waiting: list[tuple[float, int, int, float]] = []

        def offer(parent: int, rank: int, reach: float) -> None:
            path, _, (_, chances) = nodes[parent]
            if len(path) < len(chances) and rank < len(chances[0]) and chances[len(path)][rank] > 0:
                heappush(waiting, (-reach * chances[len(path)][rank], parent, rank, reach))

        offer(0, 0, 1.0)
        while waiting and len(nodes) <= count:
            cost, parent, rank, reach = heappop(waiting)
            before, _, prediction = nodes[parent]
            path = (*before, prediction[0][len(before)][rank])
            nodes.append(Node(path, -cost, self.hinted.get(path, prediction)))
            offer(parent, rank + 1, reach)
            offer(len(nodes) - 1, 0, -cost if path in self.hinted else -cost * self.unhinted_discount)
        return nodes

    def next_hints(self, count: int, among: int, min_chance: float = 0.0) -> list[list[int]]:
        """The likeliest drafts that no hint has covered, each filled up with the last guess for the later slots.

        There are none if the chances of those drafts add up to less than `min_chance`.
        """
        hints, total = list[list[int]](), 0.0
        for path, chance, (tokens, _) in self.likeliest(among):
            covered = path in self.hinted or any(tuple(hint[: len(path)]) == path for hint in hints)
            if not covered and len(path) < len(tokens) and len(hints) < count:
                hints.append([*path, *(slot[0] for slot in tokens[len(path) :])])
                total += chance
        return hints if total >= min_chance else []


def likeliest_chain(nodes: list[Node]) -> list[Node]:
    """For a backbone that cannot verify a tree: the anchor's likeliest child, that one's likeliest child, and so on."""
    chain = nodes[:1]
    for node in nodes[1:]:
        if node.path[:-1] == chain[-1].path:
            chain.append(node)
    return chain
