"""The head that denoises a block: each slot reads the hint's tokens before it, and picks a token or a copy."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scl_hf.drafter.config import HEAD_DIM, DrafterConfig
from scl_hf.drafter.copying import MATCH_KINDS, NEAR_MISSES, match_kinds

HINT_SPAN = 4  # how many of the tokens before it a slot reads
DISTANCES = 12  # powers of two


class Blocks(NamedTuple):
    """All that does not depend on the hint. A slot's outcomes are the draft vocabulary, "another token", and a copy
    of each token of the text; `outcomes` counts them."""

    tokens: Tensor  # [batch, length]
    recent: Tensor  # [batch, blocks, SPAN]
    body_logits: Tensor  # [batch, blocks, slots, draft vocabulary]
    states: Tensor  # [batch, blocks, slots, width]
    copy_keys: Tensor  # [batch, length, HEAD_DIM]
    copy_bias: Tensor  # [batch, blocks, 1, length], -inf from the anchor on
    outcome_of: Tensor  # [batch, vocabulary]: a token's first outcome, or `outcomes` if it has none
    merged: Tensor  # [batch, outcomes]: the first outcome that stands for the same token
    token_of: Tensor  # [batch, outcomes], -1 for "another token"


class DrafterHead(nn.Module):
    vocabulary: Tensor
    unembedding: Tensor
    tap_scale: Tensor

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.head_width
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size))
        self.register_buffer("unembedding", torch.zeros(config.draft_vocab_size, hidden))  # those rows of `lm_head`
        self.register_buffer("tap_scale", torch.ones(len(config.target_layer_ids) * hidden))

        self.context_proj = nn.Linear(hidden, width + HEAD_DIM, bias=False)
        self.slot_proj = nn.Linear(hidden, width, bias=False)
        self.token_proj = nn.Linear(hidden, width // 2, bias=False)
        self.token_key_proj = nn.Linear(width // 2, HEAD_DIM, bias=False)
        self.hint_proj = nn.Linear(HINT_SPAN * (width // 2), width, bias=False)
        self.up_projs = nn.ModuleList(nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down_projs = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2))
        self.out_proj = nn.Linear(width, hidden, bias=False)
        self.copy_proj = nn.Linear(width, HEAD_DIM + MATCH_KINDS + 1)
        self.slot_bias = nn.Parameter(torch.zeros(config.block_size - 1, width))
        self.distance_bias = nn.Parameter(torch.zeros(DISTANCES))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """An untrained head copies what follows the longest match, as prompt lookup does."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.5 * module.in_features**-0.5)
        for weight in (self.out_proj.weight, self.copy_proj.weight, self.copy_proj.bias, self.slot_bias):
            weight.zero_()
        self.distance_bias.zero_()
        self.copy_proj.bias[HEAD_DIM:-1] = 3 + 3 * torch.arange(MATCH_KINDS).div(NEAR_MISSES).log1p()

    def embed(self, embeddings: Tensor) -> Tensor:
        return self.token_proj(_unit(embeddings))

    def read(self, context: Tensor, embeddings: Tensor) -> Tensor:
        """For each token of the text, what a block that follows it starts from, then its key for copying."""
        summary, keys = self.context_proj(context).split([self.slot_proj.out_features, HEAD_DIM], -1)
        return torch.cat([summary, keys + self.token_key_proj(self.embed(embeddings))], -1)

    def output_weight(self) -> Tensor:
        """The head adds a residual to a slot's state. This takes it straight to the logits."""
        return self.unembedding @ self.out_proj.weight * self.unembedding.square().sum(1).mean().rsqrt()

    def copy_bias(self, anchors: Tensor, length: int) -> Tensor:
        distances = anchors[..., None, None] - torch.arange(length, device=anchors.device)
        powers = distances.clamp(1, 2 ** (DISTANCES - 1)).log2().long()
        return F.embedding(powers, self.distance_bias[:, None])[..., 0].masked_fill(distances < 1, -torch.inf)

    def forward(self, blocks: Blocks, hint: Tensor, patterns: Tensor, output_weight: Tensor) -> Tensor:
        """Each outcome's probability, with those of one token summed in its first: [batch, blocks, slots, outcomes].

        `hint` [batch, blocks, HINT_SPAN - 1 + slots, hidden] embeds the tokens up to the one before the last slot.
        """
        x = blocks.states + self.hint_proj(self.embed(hint).unfold(2, HINT_SPAN, 1).flatten(-2))
        for up, down in zip(self.up_projs, self.down_projs, strict=True):
            gate, value = up(_unit(x)).chunk(2, -1)
            x = x + down(F.silu(gate) * value)
        x = _unit(x)
        queries, by_kind, another = self.copy_proj(x).split([HEAD_DIM, MATCH_KINDS, 1], -1)
        copies = torch.bmm(queries.flatten(1, 2), blocks.copy_keys.mT).view_as(patterns) * HEAD_DIM**-0.5
        copies = copies + by_kind.index_select(-1, match_kinds(x.device)).gather(-1, patterns) + blocks.copy_bias
        logits = torch.cat([blocks.body_logits + F.linear(x, output_weight), another, copies], -1)
        chances = logits.softmax(-1, dtype=torch.float32)
        return torch.zeros_like(chances).scatter_add_(-1, blocks.merged[:, None, None].expand_as(chances), chances)


def _unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)
