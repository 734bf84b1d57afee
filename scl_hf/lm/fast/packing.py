"""Where the documents and the labels of a padded batch lie once its padding is gone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from scl_hf.lm.fast.prefixes import Prefixes, gather, shared_prefixes
from scl_hf.training.model import IGNORE

LENGTH_GROUPS = 4


@dataclass
class PackedBatch:
    """The layout of a [batch, length] batch whose tokens are laid end to end. All of it is worked out on the CPU."""

    shape: torch.Size
    lengths: list[int]  # of the documents
    offsets: Tensor  # [documents + 1], int32
    index: Tensor  # [tokens]: each token's place in the flattened batch
    position_ids: Tensor  # [tokens], from 0 in each document
    predictors: Tensor  # [labels]: the tokens whose next token is learned
    label_index: Tensor  # [labels]: that next token's place in the flattened batch
    label_numbers: Tensor  # [labels]: its number among the tokens of its sequence, from 1
    num_tokens: Tensor  # [batch]
    num_labels: Tensor  # [batch]
    prefixes: Prefixes | None = None  # with them, the packed sequence holds each shared beginning once

    @classmethod
    def of(
        cls,
        non_padding_mask: Tensor,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        input_ids: Tensor | None = None,
    ) -> "PackedBatch":
        """A position that falls starts a document. With `input_ids`, documents share their beginnings."""
        mask = non_padding_mask.cpu().bool()
        continues = torch.zeros_like(mask)
        continues[:, 1:] = mask[:, 1:] & mask[:, :-1]
        if position_ids is not None and position_ids.ndim == 2:
            continues[:, 1:] &= position_ids.cpu().diff() > 0
        # A document's first token has none before it to be predicted from.
        learned = torch.zeros_like(mask) if labels is None else continues & (labels.cpu() != IGNORE)
        index = mask.flatten().nonzero()[:, 0]
        starts = (~continues).flatten()[index].nonzero()[:, 0]
        offsets = nn.functional.pad(starts, (0, 1), value=len(index))
        lengths, labelled = offsets.diff().tolist(), learned.flatten()[index].nonzero()[:, 0]
        return cls(
            shape=mask.shape,
            lengths=lengths,
            offsets=offsets.int(),
            index=index,
            position_ids=torch.arange(len(index), device="cpu") - starts.repeat_interleave(offsets.diff()),
            predictors=labelled - 1,
            label_index=index[labelled],
            label_numbers=mask.cumsum(1)[learned],
            num_tokens=mask.sum(1),
            num_labels=learned.sum(1),
            prefixes=None if input_ids is None else shared_prefixes(input_ids.cpu().flatten()[index], lengths),
        )

    def to(self, device: torch.device | str) -> "PackedBatch":
        """A copy to an accelerator does not wait for it."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=tensor.is_cpu))

    def pin_memory(self) -> "PackedBatch":
        """A `DataLoader` calls this."""
        return self._map(Tensor.pin_memory)

    def _map(self, move: Callable[[Tensor], Tensor]) -> "PackedBatch":
        moved: dict[str, Any] = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        if shared := self.prefixes:
            moved["prefixes"] = Prefixes(move(shared.distinct), move(shared.source), shared.own_lengths)
        return replace(self, **moved)

    @property
    def has_packed_sequences(self) -> bool:
        """Whether some sequence of the batch holds several documents."""
        return len(self.lengths) > self.shape[0]

    def pack(self, padded: Tensor) -> Tensor:
        """[batch, length, ...] -> [1, distinct tokens, ...]"""
        return self.distinct(padded.flatten(0, 1)[self.index][None])

    def distinct(self, sequence: Tensor) -> Tensor:
        return sequence if self.prefixes is None else sequence.index_select(1, self.prefixes.distinct)

    def unpack(self, tokens: Tensor) -> Tensor:
        """[tokens, d] -> [batch, length, d], zero at the padding."""
        padded = tokens.new_zeros(self.shape.numel(), tokens.shape[-1])
        return padded.index_copy(0, self.index.to(tokens.device), tokens).unflatten(0, self.shape)

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """[labels] -> [batch]"""
        padded = torch.zeros(self.shape.numel(), device=values.device)
        return padded.index_copy_(0, self.label_index.to(values.device), values.float()).view(self.shape).sum(1)

    def padded_groups(self, split: bool) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Each document as a right-padded sequence of its own, for a model that cannot keep them apart.

        Returns the batches, each as its tokens' places in the flattened batch and its mask, and each token's place in
        the batches laid end to end. With `split`, a document is padded to at most twice its length, or to an eighth of
        the longest. A group with no document is empty.
        """
        lengths, offsets, device = torch.tensor(self.lengths), self.offsets.long(), self.offsets.device
        halvings = (lengths.max() / lengths).log2().long().clamp(max=LENGTH_GROUPS - 1 if split else 0)
        groups, starts, used = [], torch.zeros_like(lengths), 0
        for group in range(LENGTH_GROUPS if split else 1):
            members = (halvings == group).nonzero()[:, 0]
            columns = torch.arange(max(lengths[members].tolist(), default=0))
            starts[members] = used + len(columns) * torch.arange(len(members))
            used += len(columns) * len(members)
            mask = columns < lengths[members, None]
            mask, members, columns = (each.to(device, non_blocking=True) for each in (mask, members, columns))
            groups.append((self.index[offsets[members, None] + columns * mask], mask))
        return groups, starts.repeat_interleave(lengths).to(device, non_blocking=True) + self.position_ids


def layout(batch: Mapping[str, Any]) -> dict[str, PackedBatch]:
    """For a collator to add. Once the batch is on a GPU, `forward` would have to wait for it to work this out."""
    ids, mask, labels = (batch.get(name) for name in ("input_ids", "attention_mask", "labels"))
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor)) or (mask is not None and mask.ndim != 2):
        return {}
    mask = torch.ones_like(ids) if mask is None else mask
    return {"packed_batch": PackedBatch.of(mask, batch.get("position_ids"), labels, ids)}


@dataclass
class TokenStates:
    """The hidden states of a `PackedBatch`'s tokens, however the model was run."""

    values: Tensor  # [..., d]
    places: Tensor | None  # [tokens]: where each token is in the flattened `values`, unless they are in order

    def all(self) -> Tensor:
        return self.values.flatten(0, -2) if self.places is None else gather(self.values.flatten(0, -2), self.places)

    def of(self, tokens: Tensor) -> Tensor:
        return gather(self.values.flatten(0, -2), tokens if self.places is None else self.places[tokens])
