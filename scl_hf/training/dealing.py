"""Dealing the examples of each optimiser step to the ranks, so that none waits long for another."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler

Balance = Callable[[list[int], int], list[tuple[int, list[int]]]]
"""Splits examples, given by their indices, into micro-batches of a given size. Returns each one's cost and indices."""

MOST_EXAMPLES = 1024  # that are balanced at once, since the work grows with their square


class Dealer(BatchSampler):
    """Yields the micro-batches of all ranks in turn, for a `BatchSamplerShard` to pick its own from.

    A step has the examples that it would have without this, with the repeats that fill an epoch's last batch.
    """

    def __init__(self, batches: BatchSampler, ranks: int, accumulation: int, balance: Balance) -> None:
        super().__init__(batches.sampler, batches.batch_size, batches.drop_last)
        self.ranks, self.accumulation, self.balance = ranks, accumulation, balance
        self.skipped = 0  # micro-batches of each rank that a resumed run drops from its first epoch

    def __iter__(self) -> Iterator[list[int]]:
        batches = BatchSampler(list(self.sampler), self.batch_size, self.drop_last)
        rounds = zip(*(BatchSamplerShard(batches, self.ranks, rank) for rank in range(self.ranks)), strict=True)
        skipped, self.skipped = self.skipped, 0
        yield from chain.from_iterable(islice(rounds, skipped))
        at_once = max(1, MOST_EXAMPLES // (self.ranks * self.batch_size))
        while step := list(islice(rounds, self.accumulation)):
            for start in range(0, len(step), at_once):
                yield from self._deal([index for batch in chain(*step[start : start + at_once]) for index in batch])

    def _deal(self, examples: list[int]) -> Iterator[list[int]]:
        """Sharded ranks wait for each other in every micro-batch, and those of DDP once a step. This suits both."""
        batches, loads = sorted(self.balance(examples, self.batch_size), reverse=True), [0] * self.ranks
        for start in range(0, len(batches), self.ranks):
            hands = dict(zip(sorted(range(self.ranks), key=loads.__getitem__), batches[start:], strict=False))
            for rank, (cost, batch) in sorted(hands.items()):
                loads[rank] += cost
                yield batch


def deal(loader: Any, accumulation: int, balance: Balance) -> Dealer | None:
    """Put a dealer into a loader that accelerate has prepared, if that gives each rank whole batches of one size."""
    shard = loader.batch_sampler
    if not isinstance(shard, BatchSamplerShard) or shard.num_processes == 1:
        return None
    if shard.split_batches or not shard.even_batches or type(shard.batch_sampler) is not BatchSampler:
        return None
    dealer = shard.batch_sampler = Dealer(shard.batch_sampler, shard.num_processes, accumulation, balance)
    return dealer
