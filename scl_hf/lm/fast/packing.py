"""Where the documents and the labels of a padded batch lie once its padding is gone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from scl_hf.lm.fast.prefixes import Prefixes, gather, shared_prefixes
from scl_hf.training.model import IGNORE

MOST_READ = 0.9  # of the tokens; above it, picking them out for the last layer costs as much as it saves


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
    for_loss: "PackedBatch | None" = None  # the same batch, without the tokens on which no label depends
    read: Tensor | None = None  # the tokens of the packed sequence whose last state is read, unless it may be any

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
        batch = cls(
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
        )
        tokens = None if input_ids is None else input_ids.cpu().flatten()
        for_loss = None if labels is None or not lengths else batch._trimmed()._sharing(tokens)._reading_predictors()
        return replace(batch._sharing(tokens), for_loss=for_loss)

    def _sharing(self, tokens: Tensor | None) -> "PackedBatch":
        return self if tokens is None else replace(self, prefixes=shared_prefixes(tokens[self.index], self.lengths))

    def _trimmed(self) -> "PackedBatch":
        """Each document up to its last predictor. The longest stays whole: some rotary embeddings depend on it."""
        whole = self.offsets.diff().long()
        documents, lengths = torch.repeat_interleave(whole), torch.ones_like(whole)
        lengths.scatter_reduce_(0, documents[self.predictors], self.position_ids[self.predictors] + 1, "amax")
        lengths[whole.argmax()] = whole.max()
        kept = self.position_ids < lengths[documents]
        return replace(
            self,
            lengths=lengths.tolist(),
            offsets=nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
            index=self.index[kept],
            position_ids=self.position_ids[kept],
            predictors=(kept.cumsum(0) - 1)[self.predictors],
        )

    def _reading_predictors(self) -> "PackedBatch":
        read = self.predictors if self.prefixes is None else self.prefixes.source[self.predictors].unique()
        run = len(self.index if self.prefixes is None else self.prefixes.distinct)
        return replace(self, read=read if 0 < len(read) <= MOST_READ * run else None)

    def unshared(self) -> "PackedBatch":
        """The same batch, in which every document runs its own beginning."""
        read = None if self.read is None else self.predictors
        return replace(self, prefixes=None, read=read, for_loss=self.for_loss and self.for_loss.unshared())

    def to(self, device: torch.device | str) -> "PackedBatch":
        """A copy to an accelerator does not wait for it."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=tensor.is_cpu))

    def pin_memory(self) -> "PackedBatch":
        """A `DataLoader` calls this."""
        return self._map(Tensor.pin_memory)

    def _map(self, move: Callable[[Tensor], Tensor]) -> "PackedBatch":
        moved: dict[str, Any] = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        if shared := self.prefixes:
            moved["prefixes"] = shared._replace(
                distinct=move(shared.distinct), source=move(shared.source), own_offsets=move(shared.own_offsets)
            )
        return replace(self, **moved, for_loss=self.for_loss and self.for_loss._map(move))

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

    def padded_groups(self, most: int, overhead: int) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Each document as a right-padded sequence of its own, for a model that cannot keep them apart.

        Returns up to `most` batches, each as its tokens' places in the flattened batch and its mask, and each token's
        place in the batches laid end to end. A further batch is made only if it spares more padding than `overhead`.
        """
        lengths, offsets, device = torch.tensor(self.lengths), self.offsets.long(), self.offsets.device
        descending, order = lengths.sort(descending=True, stable=True)
        groups, starts, used = [], torch.zeros_like(lengths), 0
        for start, stop in pairwise(_cuts(descending.tolist(), most, overhead)):
            members = order[start:stop].sort().values
            columns = torch.arange(int(descending[start]))
            starts[members] = used + len(columns) * torch.arange(len(members))
            used += len(columns) * len(members)
            mask = columns < lengths[members, None]
            mask, members, columns = (each.to(device, non_blocking=True) for each in (mask, members, columns))
            groups.append((self.index[offsets[members, None] + columns * mask], mask))
        return groups, starts.repeat_interleave(lengths).to(device, non_blocking=True) + self.position_ids


def _cuts(descending: list[int], most: int, overhead: int) -> list[int]:
    """The borders of the groups, with both ends. Each new cut is the one that spares the most padding."""
    cuts = [0, len(descending)]
    while len(cuts) <= most:
        saving, best = max(
            ((descending[start] - descending[cut]) * (stop - cut), cut)
            for start, stop in pairwise(cuts)
            for cut in range(start, stop)
        )
        if saving <= overhead:
            break
        cuts = sorted([*cuts, best])
    return cuts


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
