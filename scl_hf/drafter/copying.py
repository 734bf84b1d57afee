"""Matching the end of a draft against the text before it, which tells the drafter what it could copy."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

SPAN = 8  # tokens compared, one for each bit of a byte
NEAR_MISSES = 3
MATCH_KINDS = (SPAN + 1) * NEAR_MISSES


def recent_tokens(tokens: Tensor, anchors: Tensor) -> Tensor:
    """The SPAN tokens up to each anchor, and -1 before the text: [batch, length], [batch, blocks] -> [..., SPAN]."""
    index = anchors[..., None] + torch.arange(SPAN, device=tokens.device)
    return F.pad(tokens, (SPAN - 1, 0), value=-1).gather(1, index.flatten(1)).view_as(index)


def match_patterns(tokens: Tensor, drafts: Tensor) -> Tensor:
    """Compare what precedes each slot with what precedes each token of the text.

    `tokens` is [batch, length] and `drafts` [batch, blocks, SPAN - 1 + slots]. The result is [batch, blocks, slots,
    length], in which bit m is set where the two have the same token m + 1 places back.
    """
    before = F.pad(tokens, (SPAN, -1), value=-2)
    bits = (drafts[..., None] == before[:, None, None]).view(torch.uint8)
    for shift in (1, 2, 4):
        bits = torch.add(bits[..., shift:, shift:], bits[..., :-shift, :-shift], alpha=2**shift)
    return bits.long()


@cache
def match_kinds(device: torch.device) -> Tensor:
    """Sort the 256 patterns by the length of the match, then by how many tokens agree beyond its first mismatch."""
    lengths = [(~pattern & (pattern + 1)).bit_length() - 1 for pattern in range(2**SPAN)]
    kinds = [n * NEAR_MISSES + min(pattern.bit_count() - n, NEAR_MISSES - 1) for pattern, n in enumerate(lengths)]
    with torch.inference_mode(False):  # training may use it later
        return torch.tensor(kinds, device=device)


def prompt_lookup(tokens: Tensor, recent: Tensor, anchors: Tensor, slots: int) -> Tensor:
    """What follows the best, latest match of the text up to each anchor: [batch, blocks, slots].

    A copy that reaches the anchor goes on by copying itself, so nothing after the anchor is read.
    """
    columns = torch.arange(tokens.shape[1], device=tokens.device)
    kinds = match_kinds(tokens.device)[match_patterns(tokens, recent)[:, :, 0]]
    ends = anchors[..., None] + 1
    source = ((kinds * len(columns) + columns) * (columns < ends)).argmax(-1, keepdim=True)
    index = source + torch.arange(slots, device=tokens.device) % (ends - source)
    return tokens.gather(1, index.flatten(1)).view_as(index)
