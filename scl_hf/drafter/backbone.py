"""What a drafter reads of its backbone, which is any stock causal language model or PEFT model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scl_hf.drafter.model import Drafter, Embed

SIGNATURE_TOLERANCE = 0.1  # rounding to bf16 stays well below this


def input_device(backbone: Any) -> torch.device:
    device: torch.device = backbone.get_input_embeddings().weight.device
    return device


def to_device(values: Any, device: torch.device) -> Tensor:
    """Without waiting for the device, as `torch.tensor(values, device=device)` would."""
    return torch.tensor(values).to(device, non_blocking=True)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite, so that a token which sees nothing gives no NaN."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def embedder(backbone: Any) -> Embed:
    """The drafter lives where the input embeddings do, also when `device_map` spreads the model."""
    embeddings = backbone.get_input_embeddings()
    return lambda tokens: embeddings(tokens).detach().float()


def run_tapped(backbone: Any, layers: Sequence[int], **inputs: Any) -> tuple[Tensor, Tensor]:
    """The logits, and the outputs of `layers` side by side."""
    outputs = backbone(**inputs, output_hidden_states=[layer + 1 for layer in layers])
    device = inputs["input_ids"].device
    return outputs.logits, torch.cat([outputs.hidden_states[layer + 1].to(device) for layer in layers], -1)


@torch.no_grad()
def signature(backbone: Any, drafter: Drafter) -> Tensor:
    """A sample of the backbone's states. Unlike a hash of its weights, it survives casting and merging an adapter."""
    tokens = drafter.head.vocabulary[None, :8].to(input_device(backbone))
    _, states = run_tapped(backbone, drafter.config.target_layer_ids, input_ids=tokens, use_cache=False)
    return (states[0, -4:, -32:].float() * drafter.head.tap_scale[-32:].to(states.device)).flatten().cpu()


def same_shape(backbone: Any, drafter: Drafter) -> bool:
    ours, theirs = drafter.config, backbone.config.get_text_config(decoder=True)
    sizes = (ours.vocab_size, ours.hidden_size) == (theirs.vocab_size, theirs.hidden_size)
    return bool(sizes and max(ours.target_layer_ids) < theirs.num_hidden_layers)


def same_weights(backbone: Any, drafter: Drafter) -> bool:
    if drafter.config.backbone_signature is None:
        return True
    expected = torch.tensor(drafter.config.backbone_signature)
    return bool((signature(backbone, drafter) - expected).norm() <= SIGNATURE_TOLERANCE * expected.norm())
