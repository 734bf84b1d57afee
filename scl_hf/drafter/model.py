"""The drafter: a DFlash body over a frozen backbone's states, and a head that denoises its block."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F
from transformers import MuseGlimmerAssistantModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME, cached_file

from scl_hf.compat.hub_files import find_file
from scl_hf.drafter import body
from scl_hf.drafter.config import HEAD_DIM, DrafterConfig
from scl_hf.drafter.copying import SPAN, match_patterns, recent_tokens
from scl_hf.drafter.head import HINT_SPAN, Blocks, DrafterHead
from scl_hf.errors import InputError
from scl_hf.training.model import SCLPreTrainedModel

FOLDER = "drafter"  # where a model keeps its drafter
HEAD_FOLDER, HEAD_WEIGHTS = "scl", "head.safetensors"

Embed = Callable[[Tensor], Tensor]
"""The backbone's input embeddings, in float32 and on the drafter's device."""


class Drafter(SCLPreTrainedModel):
    """Saved, it is a stock DFlash checkpoint with the head and these settings in its subfolder `scl/`."""

    config: DrafterConfig

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.body = MuseGlimmerAssistantModel(config.body_config())
        self.head = DrafterHead(config)
        self.head.reset_parameters()

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        folder, weights = Path(save_directory), self.body.state_dict()
        # The scales are powers of two, so folding them in for stock engines loses nothing.
        weights["encoder.fc.weight"] = weights["encoder.fc.weight"] * self.head.tap_scale
        self.body.config.save_pretrained(folder)
        save_file(weights, folder / SAFE_WEIGHTS_NAME, {"format": "pt"})
        self.config.save_pretrained(folder / HEAD_FOLDER)
        save_file(self.head.state_dict(), folder / HEAD_FOLDER / HEAD_WEIGHTS, {"format": "pt"})

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], subfolder: str = "", **hub: Any) -> "Drafter":
        """Load from a folder or a hub id. `hub` holds `revision`, `token` and the like."""
        if Path(name).is_dir() and not Path(name, subfolder, HEAD_FOLDER, HEAD_WEIGHTS).is_file():
            raise InputError(f"{Path(name, subfolder)} holds no drafter. Train one with `scl train drafter`.")
        for file in (SAFE_WEIGHTS_NAME, f"{HEAD_FOLDER}/{HEAD_WEIGHTS}", f"{HEAD_FOLDER}/{CONFIG_NAME}"):
            found = Path(cached_file(name, file, subfolder=subfolder, **hub))
        with torch.random.fork_rng(devices=[]):  # loading must not change what a seed samples
            drafter = cls(DrafterConfig.from_json_file(found))
        drafter.load_weights(found.parents[1])
        drafter.eval()
        return drafter

    @classmethod
    def of_model(cls, name: str, subfolder: str = "", **hub: Any) -> "Drafter | None":
        """The drafter in the folder or repository of the model `name`, if it has one."""
        subfolder = f"{subfolder}/{FOLDER}".lstrip("/")
        found = find_file(name, f"{subfolder}/{HEAD_FOLDER}/{HEAD_WEIGHTS}", **hub)
        return None if found is None else cls.from_pretrained(name, subfolder, **hub)

    def load_weights(self, folder: Path) -> None:
        head, weights = load_file(folder / HEAD_FOLDER / HEAD_WEIGHTS), load_file(folder / SAFE_WEIGHTS_NAME)
        try:
            self.head.load_state_dict(head)
            self.body.load_state_dict(weights | {"encoder.fc.weight": weights["encoder.fc.weight"] / head["tap_scale"]})
        except (KeyError, RuntimeError) as error:
            raise InputError(
                f"The drafter's weights in {folder} do not fit its config. Copy or train it again."
            ) from error

    @property
    def feature_size(self) -> int:
        return int(2 * self.body.config.num_key_value_heads * HEAD_DIM + self.config.head_width + HEAD_DIM)

    def read(self, embed: Embed, tokens: Tensor, states: Tensor, positions: Tensor) -> Tensor:
        """All that later blocks need of some tokens, from their states: [..., taps * hidden] -> [..., features]."""
        context = body.fuse(self.body, states.float() * self.head.tap_scale)
        return torch.cat(
            [body.keys_and_values(self.body, context, positions), self.head.read(context, embed(tokens))], -1
        )

    def encode(self, embed: Embed, tokens: Tensor, features: Tensor, anchors: Tensor) -> Blocks:
        """Start a block at each of `anchors` [batch, blocks]. It sees `tokens` [batch, length] up to its anchor, and
        their `features` before it."""
        head, width, length = self.head, self.config.head_width, tokens.shape[1]
        context, summaries, copy_keys = features.split([features.shape[-1] - width - HEAD_DIM, width, HEAD_DIM], -1)
        recent = recent_tokens(tokens, anchors)
        embeddings = embed(F.pad(recent[..., -1:], (0, 1), value=self.config.mask_token_id))
        slots = body.slot_states(self.body, context, embeddings, anchors)
        summary = summaries.gather(1, (anchors - 1)[..., None].expand(-1, -1, width))
        states = head.slot_proj(F.rms_norm(slots, slots.shape[-1:])) + summary[:, :, None] + head.slot_bias

        known = len(head.vocabulary)
        token_of = torch.cat([F.pad(head.vocabulary, (0, 1), value=-1).expand(len(tokens), -1), tokens], 1)
        index = token_of % (self.config.vocab_size + 1)
        outcome_of = tokens.new_full((len(tokens), self.config.vocab_size + 1), known + 1 + length)
        outcome_of.scatter_reduce_(
            1, index, torch.arange(known + 1 + length, device=tokens.device).expand_as(index), "amin"
        )
        return Blocks(
            tokens=tokens,
            recent=recent,
            body_logits=F.linear(slots, head.unembedding),
            states=states,
            copy_keys=copy_keys,
            copy_bias=head.copy_bias(anchors, length),
            outcome_of=outcome_of,
            merged=outcome_of.gather(1, index),
            token_of=token_of,
        )

    def denoise(self, embed: Embed, blocks: Blocks, hint: Tensor, output_weight: Tensor) -> Tensor:
        """The chance of each outcome in each slot, given the tokens of `hint` [batch, blocks, slots] before that slot.

        One block may be given several hints.
        """
        drafts = torch.cat([blocks.recent.expand(-1, hint.shape[1], -1), hint[..., :-1]], -1)
        embeddings = embed(drafts[..., SPAN - HINT_SPAN :].clamp(min=0))
        return self.head(blocks, embeddings, match_patterns(blocks.tokens, drafts), output_weight)

    def best(self, blocks: Blocks, chances: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The likeliest tokens of each slot, and their chances: [batch, blocks, slots, count] each."""
        top, outcomes = (chances * (blocks.token_of >= 0)[:, None, None]).topk(min(count, chances.shape[-1]))
        return blocks.token_of.gather(1, outcomes.flatten(1)).view_as(outcomes).clamp(min=0), top
