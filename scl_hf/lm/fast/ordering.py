"""Drawing the training examples in an order that brings those which begin alike into one micro-batch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
from accelerate.data_loader import BatchSamplerShard
from datasets import Dataset
from torch.utils.data import BatchSampler, RandomSampler, Sampler

from scl_hf.lm.fast.balancing import token_reader
from scl_hf.lm.fast.prefixes import LEAST_SAVING, shared_length, sorted_order
from scl_hf.training.dealing import Dealer
from scl_hf.training.model import IGNORE

LONG_BEGINNING = 32  # tokens. Examples are not moved for a shorter one, such as a template's.
OPENING = 8  # tokens before an answer that a template may leave out of later turns, such as "<think>\n"
ANSWER_END = 2  # tokens by which an answer is recognised in a later prompt, which lacks its reasoning
ROWS_AT_A_TIME = 4096


class _Reordered(Sampler[int]):
    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)


class WholeChats(_Reordered):
    """Shuffles chats, not their sequences: where a chat's first one is drawn, the others follow."""

    def __init__(self, sampler: Any, continues: np.ndarray) -> None:
        super().__init__(sampler)
        self.continues = np.append(continues, False)

    def __iter__(self) -> Iterator[int]:
        for index in self.sampler:
            if not self.continues[index]:
                yield index
                while self.continues[index := index + 1]:
                    yield index


class GroupedSteps(_Reordered):
    """For a single process. Each step keeps its examples, and they change places among its micro-batches."""

    def __init__(self, sampler: Any, size: int, accumulation: int, read: Callable[[list[int]], Any]) -> None:
        super().__init__(sampler)
        self.size, self.accumulation, self.read = size, accumulation, read
        self.skipped = 0  # micro-batches that a resumed run drops from its first epoch

    def __iter__(self) -> Iterator[int]:
        indices, skipped, self.skipped = iter(self.sampler), self.skipped, 0
        yield from islice(indices, skipped * self.size)
        while step := list(islice(indices, self.size * self.accumulation)):
            whole = len(step) - len(step) % self.size  # an epoch's last micro-batch may be short
            if whole > self.size:
                step[:whole] = [step[number] for number in grouped(self.read(step[:whole]), self.size)]
            yield from step


def grouped(sequences: Sequence[np.ndarray], size: int) -> list[int]:
    """An order in which micro-batches of `size` run fewer tokens, or else the given one."""
    order = sorted_order(sequences)
    groups = [order[:1]]
    for before, this in pairwise(order):
        if shared_length(sequences[before], sequences[this]) < LONG_BEGINNING:
            groups.append([])
        groups[-1].append(this)
    # Best fit, the largest group first. One that fits nowhere fills the emptiest batch, and its rest waits.
    batches: list[list[int]] = [[] for _ in range(len(order) // size)]
    while groups:
        group = groups.pop(max(range(len(groups)), key=lambda number: len(groups[number])))
        fitting = [batch for batch in batches if len(batch) + len(group) <= size]
        batch = max(fitting, key=len) if fitting else min(batches, key=len)
        room = size - len(batch)
        batch += group[:room]
        groups += [group[room:]] if group[room:] else []
    given, found = list(range(len(order))), [number for batch in batches for number in batch]
    before, after = (_tokens_run([sequences[number] for number in each], size) for each in (given, found))
    return found if after <= (1 - LEAST_SAVING) * before else given


def _tokens_run(sequences: list[np.ndarray], size: int) -> int:
    batches = (sequences[start : start + size] for start in range(0, len(sequences), size))
    shared = (shared_length(batch[a], batch[b]) for batch in batches for a, b in pairwise(sorted_order(batch)))
    return sum(map(len, sequences)) - sum(shared)


def continued_chats(dataset: Dataset) -> np.ndarray:
    """[examples]: whether each is a later turn of the one before, whose prompt and answer its own prompt holds."""
    table, continues = (
        dataset.select_columns(["input_ids", "labels"]).with_format("arrow"),
        np.zeros(len(dataset), bool),
    )
    for start in range(0, len(dataset) - 1, ROWS_AT_A_TIME):
        rows = table[start : start + ROWS_AT_A_TIME + 1]
        ids, labels = (rows[name].combine_chunks() for name in ("input_ids", "labels"))
        tokens, starts = ids.flatten().to_numpy(), np.append(0, ids.value_lengths().to_numpy().cumsum())
        learned = np.append(np.flatnonzero(labels.flatten().to_numpy() != IGNORE), len(tokens))
        firsts = learned.searchsorted(starts)
        prompts, counts = learned[firsts[:-1]] - starts[:-1], np.diff(firsts)
        # Few pairs pass this test of one token, so a large data set is not read example by example.
        probed = np.maximum(prompts[:-1] - OPENING - 1, 0)
        alike = tokens.take(starts[:-2] + probed, mode="clip") == tokens.take(starts[1:-1] + probed, mode="clip")
        for row in np.flatnonzero(alike & (counts[:-1] > 0) & (counts[1:] > 0) & (prompts[1:] > prompts[:-1])):
            earlier, prompt = tokens[starts[row] : learned[firsts[row + 1] - 1] + 1], tokens[starts[row + 1] :]
            continues[start + row + 1] = _holds(prompt[: prompts[row + 1]], earlier, prompts[row])
    return continues


def _holds(prompt: np.ndarray, earlier: np.ndarray, answer_start: int) -> bool:
    shared, end = shared_length(prompt, earlier), earlier[max(answer_start, len(earlier) - ANSWER_END) :]
    return shared >= answer_start - OPENING and end.tobytes() in prompt[min(shared, answer_start) :].tobytes()


def order_for_sharing(loader: Any, dataset: Any, accumulation: int, whole_chats: bool) -> GroupedSteps | None:
    """Reorder a loader that accelerate has prepared. Give an `accumulation` of 1 where a dealer fills the steps."""
    batches = loader.batch_sampler
    batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
    if type(batches) not in (BatchSampler, Dealer) or (read := token_reader(dataset)) is None:
        return None
    # Packs are filled without regard to their chats.
    has_chats = isinstance(dataset, Dataset) and "labels" in dataset.features and "position_ids" not in dataset.features
    shuffled = isinstance(batches.sampler, RandomSampler) and not batches.sampler.replacement
    if whole_chats and has_chats and shuffled and (continues := continued_chats(dataset)).any():
        batches.sampler = WholeChats(batches.sampler, continues)
    if accumulation == 1 or batches.batch_size == 1:
        return None
    steps = batches.sampler = GroupedSteps(batches.sampler, batches.batch_size, accumulation, read)
    return steps
