"""Batches of sequences of nearly equal length."""

from collections.abc import Iterator, Sequence

MAX_TOKENS = 16_384  # in a batch, with padding and prefix: 8 GiB of keys and values for Llama-2-7B


def similar_lengths(lengths: Sequence[int], max_sequences: int, max_padding: int) -> Iterator[list[int]]:
    """Yield the indices of each batch. The longest come first, so memory runs out at once or not at all."""
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batch[0] if batch else index]
        padding += width - lengths[index]
        if batch and (len(batch) == max_sequences or padding > max_padding or (len(batch) + 1) * width > MAX_TOKENS):
            yield batch
            batch, padding = [], 0
        batch.append(index)
    if batch:
        yield batch
