"""The backbone's passes: over the prompts, then over a tree of drafts for each sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from scl_hf.compat.attention_name import attention_implementation
from scl_hf.drafter.backbone import input_device, run_tapped, to_device
from scl_hf.drafter.cache import BufferedLayer, move_to_front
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
        layers: those whose outputs each pass returns.
        own_cache: nobody else will get the cache.
    """

    def __init__(self, backbone: Any, inputs: dict[str, Any], layers: Sequence[int], own_cache: bool) -> None:
        self.backbone, self.inputs, self.layers, self.cache = backbone, inputs, layers, inputs["cache"]
        self.device, self.trees = input_device(backbone), takes_trees(backbone)
        self.dtype = backbone.get_input_embeddings().weight.dtype
        self.windows = {getattr(layer, "sliding_window", None): index for index, layer in enumerate(self.cache.layers)}
        self.own_cache, self.dense = own_cache, inputs.get("attention_mask") is None

    def read_prompts(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the last position [batch, 1, vocabulary], and the states of all."""
        for index, layer in enumerate(self.cache.layers):
            # A sliding layer forgets by counting columns, which holes would make it do too early.
            if self.own_cache and (type(layer) is DynamicLayer or len(input_ids) > 1):
                self.cache.layers[index] = BufferedLayer()
        inputs = {key: x.to(self.device) if torch.is_tensor(x) else x for key, x in self.inputs.items()}
        mask = torch.ones_like(input_ids, device=self.device) if self.dense else inputs["attention_mask"]
        self.positions = (mask.long().cumsum(1) - 1).masked_fill(mask == 0, -1)  # of each column; -1 is a hole
        logits, states = run_tapped(self.backbone, self.layers, input_ids=input_ids.to(self.device), **inputs)
        self.cache.activate_past_recording()  # only now: a sliding layer would have kept all of a long prompt
        return logits[:, -1:], states

    def verify(self, anchors: list[int], starts: list[int], trees: list[list[Path]]) -> tuple[Tensor, Tensor]:
        """The logits and states after each path of each tree, whose first path is empty: the anchor at `starts`."""
        width = max(map(len, trees))
        trees = [tree + [()] * (width - len(tree)) for tree in trees]
        tokens = [[path[-1] if path else anchor for path in tree] for anchor, tree in zip(anchors, trees, strict=True)]
        positions = [[start + len(path) for path in tree] for start, tree in zip(starts, trees, strict=True)]
        input_ids, self.new_positions = to_device([tokens, positions], self.device)
        inputs = {"input_ids": input_ids, "cache": self.cache, "use_cache": True}
        if "position_ids" in self.inputs:
            inputs["position_ids"] = self.new_positions
        if self.trees and (width > 1 or not self.dense):
            inputs["attention_mask"] = self._masks(trees)
        return run_tapped(self.backbone, self.layers, **inputs)

    def keep(self, accepted: list[list[int]]) -> None:
        """Of the last pass, keep each sequence's accepted nodes."""
        width, kept = self.new_positions.shape[1], max(map(len, accepted))
        positions = self.new_positions[:, :kept]
        if any(nodes != list(range(kept)) for nodes in accepted):
            columns = to_device([nodes + [-1] * (kept - len(nodes)) for nodes in accepted], self.device)
            positions = self.new_positions.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, -1)
            self.dense = self.dense and all(len(nodes) == kept for nodes in accepted)
            move_to_front(self.cache, width, columns.clamp(min=0))
        self.cache.crop(kept - width)
        self.positions = torch.cat([self.positions, positions], 1)

    def select(self, rows: list[int]) -> None:
        index = to_device(rows, self.device)
        self.cache.batch_select_indices(index)
        self.positions = self.positions[index]

    def _masks(self, trees: list[list[Path]]) -> Tensor | dict[str, Tensor]:
        visible = torch.cat([(self.positions >= 0)[:, None].expand(-1, len(trees[0]), -1), self._ancestors(trees)], 2)
        masks = {}
        for window, layer in self.windows.items():
            seen = visible
            if window is not None:
                distances = self.new_positions[..., None] - torch.cat([self.positions, self.new_positions], 1)[:, None]
                seen = (visible & (distances < window))[..., -self.cache.get_mask_sizes(len(trees[0]), layer)[0] :]
            mask = torch.zeros_like(seen, dtype=self.dtype).masked_fill_(~seen, torch.finfo(self.dtype).min)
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
