"""Drafting for a batch of growing texts."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from scl_hf.drafter.backbone import to_device
from scl_hf.drafter.cache import SPARE
from scl_hf.drafter.choosing import Text
from scl_hf.drafter.copying import prompt_lookup
from scl_hf.drafter.head import Blocks
from scl_hf.drafter.model import Drafter, Embed
from scl_hf.drafter.tree import DraftTree, Node

HINTS = 4  # in each denoising step after the first
MIN_HINT_CHANCE = 0.2  # a step whose hints are this unlikely to be accepted gains less than it costs
BRANCHES = 8
SHARPENING = 1.3  # the drafter learns soft targets, so its best guess is right more often than it says


def propose(
    drafter: Drafter,
    embed: Embed,
    blocks: Blocks,
    anchors: Tensor,
    output_weight: Tensor,
    *,
    steps: int,
    count: int,
) -> list[list[Node]]:
    """A tree of up to `count` drafts for each of `anchors` [batch, 1]. Each step waits for the device once."""
    slots = drafter.config.block_size - 1
    trees = [DraftTree() for _ in range(len(anchors))]
    hints = prompt_lookup(blocks.tokens, blocks.recent, anchors, slots)
    for step in range(steps):
        if step:
            wanted = [tree.next_hints(HINTS, count, MIN_HINT_CHANCE) for tree in trees]
            if not (most := max(map(len, wanted))):
                break
            hints = to_device([row + [[0] * slots] * (most - len(row)) for row in wanted], anchors.device)
        tokens, chances = drafter.best(blocks, drafter.denoise(embed, blocks, hints, output_weight), BRANCHES)
        sharp = chances**SHARPENING
        chances = sharp * (chances.sum(-1, keepdim=True) / (sharp.sum(-1, keepdim=True) + 1e-12))
        packed = torch.cat([hints[..., None], tokens, chances.view(torch.int32)], -1).cpu()
        hints, tokens, chances = packed.split([1, tokens.shape[-1], tokens.shape[-1]], -1)
        rows = zip(
            trees, hints[..., 0].tolist(), tokens.tolist(), chances.int().view(torch.float32).tolist(), strict=True
        )
        for tree, *row in rows:
            for hint, best, likelihoods in zip(*row, strict=True):
                tree.add(hint, (best, likelihoods))
    return [tree.likeliest(count) for tree in trees]


class Proposer:
    """Keeps what the drafter has read of each text. New states wait until a draft is wanted."""

    def __init__(self, drafter: Drafter, embed: Embed, sequences: int, steps: int) -> None:
        self.drafter, self.embed, self.steps, self.device = drafter, embed, steps, drafter.device
        self.tokens = torch.zeros(sequences, 0, dtype=torch.long, device=self.device)
        self.features = torch.zeros(sequences, 0, drafter.feature_size, device=self.device)
        self.waiting: list[Tensor] = []
        self.places: list[tuple[int, int, int]] = []  # index among the waiting states, row, position
        self.offset = 0

    @cached_property
    def output_weight(self) -> Tensor:
        return self.drafter.head.output_weight()

    def add(self, texts: list[Text], states: Tensor, columns: Sequence[Sequence[int]]) -> None:
        """The `columns` of `states` [batch, width, ...] belong to the tokens just before each text's last."""
        for index, (text, chosen) in enumerate(zip(texts, columns, strict=True)):
            start, offset = len(text.tokens) - 1 - len(chosen), self.offset + index * states.shape[1]
            self.places += [(offset + column, text.row, start + step) for step, column in enumerate(chosen)]
        self.waiting.append(states.flatten(0, 1))
        self.offset += len(self.waiting[-1])

    def propose(self, texts: list[Text], count: int) -> list[list[Node]]:
        length = max(len(text.tokens) for text in texts)
        if length > self.tokens.shape[1]:
            more = length - self.tokens.shape[1] + SPARE + length // 4
            self.tokens, self.features = F.pad(self.tokens, (0, more)), F.pad(self.features, (0, 0, 0, more))
        live = {text.row: text.tokens for text in texts}
        places = [(index, row, at, *live[row][at : at + 2]) for index, row, at in self.places if row in live]
        index, rows, positions, tokens, following = to_device(places, self.device).unbind(1)
        self.tokens[rows, positions], self.tokens[rows, positions + 1] = tokens, following
        self.features[rows, positions] = self.drafter.read(
            self.embed, tokens, torch.cat(self.waiting)[index], positions
        )
        self.waiting, self.places, self.offset = [], [], 0

        rows, anchors = to_device([[text.row, len(text.tokens) - 1] for text in texts], self.device).unbind(1)
        chosen = slice(None) if len(texts) == len(self.tokens) else rows
        blocks = self.drafter.encode(
            self.embed, self.tokens[chosen, :length], self.features[chosen, :length], anchors[:, None]
        )
        return propose(
            self.drafter,
            self.embed,
            blocks,
            anchors[:, None],
            self.output_weight,
            steps=self.steps,
            count=count,
        )
