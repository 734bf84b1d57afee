"""A Llama's passes on a CPU in fewer operations than the stock model's, whose overhead rivals a few tokens' arithmetic.

Queries, keys and values come from one matrix multiplication, as do the MLP's two inputs, and all layers share one
cache tensor. Any other model, and one with hooks, runs its own `forward`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from scl_hf.compat.modules import is_watched
from scl_hf.compat.prepacked_linear import Group, Product, product_dtype
from scl_hf.drafter.backbone import additive_mask
from scl_hf.drafter.cache import grown_size, move_to_front

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


def is_plain_llama(model: Any) -> bool:
    """Whether `LeanLlama` computes what the model does. Its linear layers may be adapted or quantised."""
    family = type(model).__name__.removesuffix("ForCausalLM")
    if family not in FAMILIES or not type(model).__module__.startswith("transformers.models."):
        return False
    decoder, config = model.model, model.config
    parts = [(model, "ForCausalLM"), (decoder, "Model")]
    for layer in decoder.layers:
        if type(layer).__name__ != f"{family}DecoderLayer":
            return False
        parts += [(layer, "DecoderLayer"), (layer.self_attn, "Attention"), (layer.mlp, "MLP")]
        parts += [(norm, "RMSNorm") for norm in _norms(layer)]
    return (
        all(type(module).__name__ == family + kind and not is_watched(module) for module, kind in parts)
        and all(weight.is_cpu for weight in model.parameters())
        and len(decoder.layers) == config.num_hidden_layers > 1
        and all(_is_silu(layer.mlp.act_fn) for layer in decoder.layers)
        and not getattr(config, "sliding_window", None)
        and not (model.training and config.attention_dropout)
        and not torch.is_autocast_enabled("cpu")
    )


def _is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation") and not is_watched(activation)


def linear_groups(model: Any) -> list[Group]:
    return [group for layer in model.model.layers for group in _groups(layer)]


def _groups(layer: Any) -> tuple[Group, ...]:
    attention, mlp = layer.self_attn, layer.mlp
    inputs = attention.q_proj, attention.k_proj, attention.v_proj
    return inputs, (attention.o_proj,), (mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)


def _norms(layer: Any) -> list[Any]:
    of_heads = [getattr(layer.self_attn, name) for name in ("q_norm", "k_norm") if hasattr(layer.self_attn, name)]
    return [layer.input_layernorm, layer.post_attention_layernorm, *of_heads]


class _Layer(NamedTuple):
    qkv: Product
    out: Product
    gate_up: Product
    down: Product
    norms: list[Callable[[Tensor], Tensor]]


class LeanLlama:
    """The passes of one call of `generate`, like `StockPasses`.

    Args:
        layers: those whose outputs each pass returns.
        products: for those of `linear_groups` that have a prepacked copy. The other layers are called.
    """

    def __init__(self, model: Any, layers: Sequence[int], products: Mapping[Group, Product]) -> None:
        self.model, self.taps, self.model_dtype = model, layers, model.get_input_embeddings().weight.dtype
        self.dtype = product_dtype(self.model_dtype) if products else self.model_dtype
        self.heads = model.config.num_attention_heads, model.config.num_key_value_heads
        self.layers = []
        for layer in model.model.layers:
            qkv, out, gate_up, down = (products.get(group) or partial(self._call, group) for group in _groups(layer))
            self.layers.append(_Layer(qkv, out, gate_up, down, list(map(self._norm, _norms(layer)))))
        self.head_dim = model.model.layers[0].self_attn.head_dim
        self.past = torch.empty(0)  # [layers, keys and values, batch, heads, columns, head_dim]
        self.length = 0

    def read_prompts(self, input_ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        mask, shown = None, positions >= 0
        if not shown.all():
            earlier = shown.new_ones(shown.shape[1], shown.shape[1]).tril()
            mask = additive_mask(shown[:, None, None] & earlier, self.dtype)
        x, states = self._decode(input_ids, positions.clamp(min=0), mask, causal=mask is None)
        return self._logits(x[:, -1:]), states

    def verify(self, input_ids: Tensor, positions: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
        x, states = self._decode(input_ids, positions, mask, causal=False)
        return self._logits(x), states

    def keep(self, width: int, kept: int, columns: Tensor | None) -> None:
        if columns is not None:
            move_to_front(self.past.narrow(4, 0, self.length), width, columns)
        self.length += kept - width

    def select(self, rows: Tensor) -> None:
        self.past = self.past.index_select(2, rows)

    def _decode(self, input_ids: Tensor, positions: Tensor, mask: Tensor | None, causal: bool) -> tuple[Tensor, Tensor]:
        (batch, count), (queries, keys), half = input_ids.shape, self.heads, self.head_dim // 2
        x = self.model.model.embed_tokens(input_ids)
        cos, sin = (part[:, None].to(self.dtype) for part in self.model.model.rotary_emb(x, positions))
        sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)
        past = self._extended(batch, count)
        x, states, new = x.to(self.dtype), [], past.narrow(4, -count, count)
        views = zip(self.layers, *(each.unbind() for each in (*past.unbind(1), *new.unbind(1))), strict=True)
        for index, (layer, all_keys, all_values, new_keys, new_values) in enumerate(views):
            heads = layer.qkv(layer.norms[0](x)).view(batch, count, -1, self.head_dim).transpose(1, 2)
            rotated, values = heads.split_with_sizes([queries + keys, keys], 1)
            if head_norms := layer.norms[2:]:
                parts = zip(head_norms, rotated.split_with_sizes([queries, keys], 1), strict=True)
                rotated = torch.cat([norm(part) for norm, part in parts], 1)
            rotated = (rotated * cos).addcmul_(rotated.roll(half, -1), sin)
            query, key = rotated.split_with_sizes([queries, keys], 1)
            new_keys.copy_(key)
            new_values.copy_(values)
            read = F.scaled_dot_product_attention(query, all_keys, all_values, mask, is_causal=causal, enable_gqa=True)
            x = layer.out(read.transpose(1, 2).flatten(2)).add_(x)
            gate, up = layer.gate_up(layer.norms[1](x)).chunk(2, -1)
            x = layer.down(F.silu(gate).mul_(up)).add_(x)
            if index in self.taps:
                states.append(x)
        return x, torch.cat(states, -1)

    def _logits(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(self.model.model.norm(x.to(self.model_dtype)))
        return logits

    def _extended(self, batch: int, count: int) -> Tensor:
        """The cache, with `count` more columns to fill."""
        start, self.length = self.length, self.length + count
        if not start or self.length > self.past.shape[4]:
            shape = len(self.layers), 2, batch, self.heads[1], grown_size(start, count), self.head_dim
            old, self.past = self.past, torch.empty(shape, dtype=self.dtype)
            if start:
                self.past.narrow(4, 0, start).copy_(old.narrow(4, 0, start))
        return self.past.narrow(4, 0, self.length)

    def _call(self, group: Group, x: Tensor) -> Tensor:
        x = x.to(self.model_dtype)
        return torch.cat([layer(x) for layer in group], -1).to(self.dtype)

    def _norm(self, module: Any) -> Callable[[Tensor], Tensor]:
        weight, size = module.weight.to(self.dtype), len(module.weight)
        if self.dtype.itemsize < 4:
            return lambda x: F.rms_norm(x, (size,), weight, module.variance_epsilon)
        # The same in four operations, where `rms_norm` takes seven on a CPU.
        weight, floor = weight * size**0.5, weight.new_tensor((size * module.variance_epsilon) ** 0.5)
        return lambda x: (x * weight).div_(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor))
