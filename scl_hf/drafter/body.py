"""The stock DFlash layer, computed for many blocks of one text at once and from keys and values that are kept."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import MuseGlimmerAssistantModel

from scl_hf.drafter.config import HEAD_DIM


def fuse(body: MuseGlimmerAssistantModel, states: Tensor) -> Tensor:
    """The tapped layers' outputs as one vector a token: [..., taps * hidden] -> [..., hidden]."""
    return _norm(body.encoder.output_norm_enc, body.encoder.fc(states))


def keys_and_values(body: MuseGlimmerAssistantModel, context: Tensor, positions: Tensor) -> Tensor:
    """[..., hidden] and [...] -> [..., 2 * heads * HEAD_DIM]."""
    attention = body.layers[0].self_attn
    keys = _norm(attention.k_norm, _heads(attention.k_proj(context)))
    return torch.cat([_rotate(keys, *_angles(body, positions)).flatten(-2), attention.v_proj(context)], -1)


def slot_states(body: MuseGlimmerAssistantModel, context: Tensor, embeddings: Tensor, anchors: Tensor) -> Tensor:
    """The final state of each slot, [batch, blocks, block_size - 1, hidden].

    Args:
        context: [batch, length, ...] from `keys_and_values`. A block reads only what lies before its anchor.
        embeddings: [batch, blocks, 2, hidden], of the anchor and of the mask token.
        anchors: [batch, blocks], the anchors' positions.
    """
    layer, size = body.layers[0], body.config.block_size
    attention, length = layer.self_attn, context.shape[1]
    offsets = torch.arange(size, device=anchors.device)
    positions = anchors[..., None] + offsets
    cos, sin = _angles(body, positions)

    # Every slot holds the mask token, so slots differ only once they are rotated.
    inputs, token = _norm(layer.input_layernorm, embeddings), offsets.clamp(max=1)
    queries = _norm(attention.q_norm, _heads(attention.q_proj(inputs[:, :, 1:]))) * attention.scaling
    queries = _rotate(queries, cos[:, :, 1:], sin[:, :, 1:])
    block_keys = _rotate(_norm(attention.k_norm, _heads(attention.k_proj(inputs)))[:, :, token], cos, sin)
    block_values = _heads(attention.v_proj(inputs))[:, :, token]
    keys, values = _heads(context).chunk(2, -2)

    columns = torch.arange(length, device=anchors.device)
    hidden = (columns >= anchors[..., None, None]) | (columns < positions[..., 1:, None] - body.config.sliding_window)
    to_context = torch.einsum("bnshd,blhd->bhnsl", queries, keys).masked_fill(hidden[:, None], -torch.inf)
    to_block = torch.einsum("bnshd,bnthd->bhnst", queries, block_keys)
    to_context, to_block = torch.cat([to_context, to_block], -1).softmax(-1).split([length, size], -1)
    read = torch.einsum("bhnsl,blhd->bnshd", to_context, values)
    read = read + torch.einsum("bhnst,bnthd->bnshd", to_block, block_values)

    states = embeddings[:, :, 1:] + attention.o_proj(read.flatten(-2))
    return _norm(body.norm, states + layer.mlp(_norm(layer.post_attention_layernorm, states)))


def _norm(module: nn.Module, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], module.weight, module.variance_epsilon)  # type: ignore[arg-type]


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, HEAD_DIM))


def _angles(body: MuseGlimmerAssistantModel, positions: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[..., None, None] * body.rotary_emb.inv_freq
    sin = angles.sin()
    return angles.cos().tile(2), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(HEAD_DIM // 2, -1), sin)
