"""The backbone's passes: over the prompts, then over a tree of drafts for each sequence."""

from typing import Any

import torch
from torch import Tensor

from scl_hf.compat.attention_name import attention_implementation
from scl_hf.drafter.backbone import additive_mask, input_device, to_device
from scl_hf.drafter.lean_llama import LeanLlama
from scl_hf.drafter.stock_passes import StockPasses
from scl_hf.drafter.tree import Path


def takes_trees(backbone: Any) -> bool:
    """Whether the backbone obeys a 4D mask and `position_ids`. The others verify one chain of one sequence."""
    config = backbone.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ())
    return bool(
        backbone.is_backend_compatible()
        and attention_implementation(config) in ("sdpa", "eager")
        and kinds <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attention_chunk_size", None)
    )


class Verifier:
    """Sequences accept different numbers of drafts, so the cache has holes, which the mask hides.

    Args:
        inputs: what `generate` prepared for the first pass, an empty cache included.
    """

    def __init__(self, backbone: Any, inputs: dict[str, Any], passes: StockPasses | LeanLlama) -> None:
        self.backbone, self.passes, self.cache = backbone, passes, inputs["cache"]
        self.device, self.trees, self.dtype = input_device(backbone), takes_trees(backbone), passes.dtype
        self.windows = {getattr(layer, "sliding_window", None): index for index, layer in enumerate(self.cache.layers)}
        self.prompt_mask = inputs.get("attention_mask")
        self.dense = self.prompt_mask is None

    def read_prompts(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the last position [batch, 1, vocabulary], and the states of all."""
        mask = (torch.ones_like(input_ids) if self.prompt_mask is None else self.prompt_mask).to(self.device)
        self.positions = (mask.long().cumsum(1) - 1).masked_fill(mask == 0, -1)  # of each column; -1 is a hole
        return self.passes.read_prompts(input_ids.to(self.device), self.positions)

    def verify(self, anchors: list[int], starts: list[int], trees: list[list[Path]]) -> tuple[Tensor, Tensor]:
        """The logits and states after each path of each tree, whose first path is empty: the anchor at `starts`."""
        width = max(map(len, trees))
        trees = [tree + [()] * (width - len(tree)) for tree in trees]
        tokens = [[path[-1] if path else anchor for path in tree] for anchor, tree in zip(anchors, trees, strict=True)]
        positions = [[start + len(path) for path in tree] for start, tree in zip(starts, trees, strict=True)]
        input_ids, self.new_positions = to_device([tokens, positions], self.device)
        masked = self.trees and (width > 1 or not self.dense)
        return self.passes.verify(input_ids, self.new_positions, self._masks(trees) if masked else None)

    def keep(self, accepted: list[list[int]]) -> None:
        """Of the last pass, keep each sequence's accepted nodes."""
        width, kept = self.new_positions.shape[1], max(map(len, accepted))
        positions, columns = self.new_positions[:, :kept], None
        if any(nodes != list(range(kept)) for nodes in accepted):
            columns = to_device([nodes + [-1] * (kept - len(nodes)) for nodes in accepted], self.device)
            positions = self.new_positions.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, -1)
            self.dense = self.dense and all(len(nodes) == kept for nodes in accepted)
        self.passes.keep(width, kept, None if columns is None else columns.clamp(min=0))
        self.positions = torch.cat([self.positions, positions], 1)

    def select(self, rows: list[int]) -> None:
        index = to_device(rows, self.device)
        self.passes.select(index)
        self.positions = self.positions[index]

    def _masks(self, trees: list[list[Path]]) -> Tensor | dict[str, Tensor]:
        visible = torch.cat([(self.positions >= 0)[:, None].expand(-1, len(trees[0]), -1), self._ancestors(trees)], 2)
        masks = {}
        for window, layer in self.windows.items():
            seen = visible
            if window is not None:
                distances = self.new_positions[..., None] - torch.cat([self.positions, self.new_positions], 1)[:, None]
                seen = (visible & (distances < window))[..., -self.cache.get_mask_sizes(len(trees[0]), layer)[0] :]
            mask = additive_mask(seen, self.dtype)
            masks["full_attention" if window is None else "sliding_attention"] = mask[:, None]
        return masks if len(masks) > 1 else masks.popitem()[1]

    def _ancestors(self, trees: list[list[Path]]) -> Tensor:
        batch = []
        for tree in trees:
            rows: dict[Path, list[bool]] = {}
            for index, path in enumerate(tree):
                if path not in rows:  # the rest is padding
                    rows[path] = rows[path[:-1]].copy() if path else [False] * len(tree)
                    rows[path][index] = True
            batch.append([rows[path] for path in tree])
        return to_device(batch, self.device)
