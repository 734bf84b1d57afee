"""Drafting for a batch of growing texts."""

import torch
from torch import Tensor
from torch.nn import functional as F

from scl_hf.drafter.copying import prompt_lookup
from scl_hf.drafter.head import Blocks
from scl_hf.drafter.model import Drafter, Embed
from scl_hf.drafter.tree import DraftTree, Node

HINTS = 4  # in each denoising step after the first
BRANCHES = 8


def propose(
    drafter: Drafter, embed: Embed, blocks: Blocks, anchors: Tensor, output_weight: Tensor, *, steps: int, count: int, slots: int
) -> list[list[Node]]:
    """A tree of up to `count` drafts for each of `anchors` [batch, 1]. Each step waits for the device once."""
    if slots != blocks.states.shape[2]:  # past the body's block, the head goes on from the last slot's state
        index = torch.arange(slots, device=anchors.device).clamp(max=blocks.states.shape[2] - 1)
        blocks = blocks._replace(states=blocks.states[:, :, index], body_logits=blocks.body_logits[:, :, index])
    trees = [DraftTree() for _ in range(len(anchors))]
    hints = prompt_lookup(blocks.tokens, blocks.recent, anchors, slots)
    for step in range(steps):
        if step:
            wanted = [tree.next_hints(HINTS, count) for tree in trees]
            if not (most := max(map(len, wanted))):
                break
            hints = torch.tensor([row + [[0] * slots] * (most - len(row)) for row in wanted]).to(anchors.device, non_blocking=True)
        tokens, chances = drafter.best(blocks, drafter.denoise(embed, blocks, hints, output_weight), BRANCHES)
        packed = torch.cat([hints[..., None], tokens, chances.view(torch.int32)], -1).cpu()
        hints, tokens, chances = packed.split([1, tokens.shape[-1], tokens.shape[-1]], -1)
        rows = zip(trees, hints[..., 0].tolist(), tokens.tolist(), chances.int().view(torch.float32).tolist(), strict=True)
        for tree, *row in rows:
            for hint, *prediction in zip(*row, strict=True):
                tree.add(hint, prediction)
    return [tree.likeliest(count) for tree in trees]
