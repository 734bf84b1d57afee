"""A key-value cache that grows in place, and that can keep one path of a tree."""

from typing import Any

from torch import Tensor
from transformers import DynamicLayer

SPARE = 128  # columns


def grown_size(length: int, count: int) -> int:
    """The columns of a buffer that must take `count` more than `length`."""
    return length + count + max(SPARE, length // 4)


class BufferedLayer(DynamicLayer):
    """`keys` and `values` are views of larger buffers. The stock layer copies the whole past at every step."""

    keys: Tensor
    values: Tensor
    buffers: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, count = self.get_seq_length(), key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if not self.buffers or start + count > self.buffers[0].shape[2]:
            size = grown_size(start, count)
            self.buffers = tuple(x.new_empty(*x.shape[:2], size, x.shape[3]) for x in (key_states, value_states))
            for buffer, past in zip(self.buffers, (self.keys, self.values), strict=True) if start else ():
                buffer[:, :, :start] = past
        keys, values = self.buffers
        keys.narrow(2, start, count).copy_(key_states)
        values.narrow(2, start, count).copy_(value_states)
        self.keys, self.values = keys.narrow(2, 0, start + count), values.narrow(2, 0, start + count)
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        if length := self.get_seq_length():
            self.buffers = tuple(buffer.index_select(0, indices.to(buffer.device)) for buffer in self.buffers)
            self.keys, self.values = (buffer.narrow(2, 0, length) for buffer in self.buffers)


def move_to_front(past: Tensor, width: int, columns: Tensor) -> None:
    """Among the last `width` columns of `past` [..., batch, heads, columns, dim], put `columns` [batch, kept] first."""
    recent = past.narrow(-2, -width, width)
    index = columns.to(past.device)[:, None, :, None].expand(*past.shape[:-2], -1, past.shape[-1])
    recent.narrow(-2, 0, columns.shape[1]).copy_(recent.gather(-2, index))
