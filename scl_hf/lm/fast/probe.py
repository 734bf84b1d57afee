"""Finding out, from a few tokens, which parts of the fast path give a backbone's own results."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from scl_hf.compat.causal_lm import has_attention_interface, set_attention_name
from scl_hf.lm.backbone import Backbone, is_quantized, original
from scl_hf.lm.fast.attention import knows_documents, packed_arguments, restoring_attention, runs_per_document
from scl_hf.lm.fast.last_layer import last_layer
from scl_hf.lm.fast.loss import LogitTransform
from scl_hf.lm.fast.packing import PackedBatch, TokenStates

# The last two begin alike. The lowest ids are special tokens, whose states can be very sensitive to rounding.
DOCUMENTS = ((1259, 1407, 1185, 1481, 1333), (1222, 1444, 1296, 1370, 1518), (1222, 1444, 1555, 1185, 1259))
TOLERANCE, HALF_TOLERANCE = 5e-3, 0.1  # relative, for rounding that differs between two ways to run the same tokens


@contextmanager
def _leaving_no_trace(backbone: Backbone) -> Iterator[None]:
    model, device = backbone.model, backbone.model.device
    modes = [(module, module.training) for module in model.modules()]
    devices = [] if device.type in ("cpu", "meta") else [device]
    try:
        for module, _ in modes:
            module.training = False  # `eval` would also choose other kernels
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"),
            torch.compiler.set_stance("force_eager"),
            restoring_attention(model.config.get_text_config()),
        ):
            yield
    finally:
        torch.clear_autocast_cache()  # its casts have no gradient
        for module, training in modes:
            module.training = training


def logit_transform(backbone: Backbone) -> LogitTransform | None:
    """The scale and the soft cap that the model gives its logits. None if it does more to them."""
    raw = torch.linspace(-20, 20, original(backbone.lm_head).out_features, dtype=torch.float32)
    raw[:2] = torch.tensor([1, 1e12])
    with _leaving_no_trace(backbone):
        logits = backbone.finish_logits(raw[None].to(backbone.model.device, copy=True))[0].float().cpu()
    one, huge = logits[:2].tolist()
    cap = huge if 0 < one < huge < 1e6 else None
    transform = LogitTransform(float(f"{one if cap is None else cap * math.atanh(one / cap):.6g}"), cap)
    same = logits.shape == raw.shape and torch.allclose(logits, transform(raw), rtol=1e-4, atol=1e-5)
    return transform if same else None


def packing_obstacle(backbone: Backbone) -> str | None:
    """Why the model's documents cannot be laid end to end, if so."""
    if not has_attention_interface(backbone.model) or not knows_documents(backbone.model.config.get_text_config()):
        return "its attention cannot be told where documents begin"
    with _leaving_no_trace(backbone):
        try:
            return _packing_obstacle(backbone)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return f"a packed sequence raises {error!r:.80} in it"


def _documents(backbone: Backbone) -> tuple[Tensor, PackedBatch]:
    ids = torch.tensor(DOCUMENTS, device=backbone.model.device) % backbone.model.config.get_text_config().vocab_size
    return ids, PackedBatch.of(torch.ones_like(ids), input_ids=ids).to(ids.device)


def ends_with_last_layer(backbone: Backbone) -> bool:
    """Whether it runs once, and last. Some models loop over their layers, or keep one that they do not run."""
    decoder: nn.Module = backbone.model.get_decoder()
    if (last := last_layer(decoder)) is None:
        return False
    calls: list[nn.Module] = []
    with _leaving_no_trace(backbone), ExitStack() as stack:
        for layer in decoder.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                stack.enter_context(layer.register_forward_hook(lambda layer, *_: calls.append(layer)))
        backbone.hidden_states(input_ids=_documents(backbone)[0][:1, :1], use_cache=False)
    return calls.count(last) == 1 and calls[-1] is last


def weighs_router_loss(backbone: Backbone) -> bool:
    """Whether a router loss counts a token as often as its mask says, so that a shared beginning can run once."""
    (ids, batch), config = _documents(backbone), backbone.model.config.get_text_config()
    with _leaving_no_trace(backbone), packed_arguments(batch, config, set()) as arguments:
        # The experts are chosen alike in all three passes. Raising one weight must show, and doubling all not.
        ones = arguments.pop("attention_mask")
        inputs = {"input_ids": batch.pack(ids), "output_router_logits": True, **arguments}
        plain, doubled, uneven = (
            backbone.hidden_states(**inputs, attention_mask=mask)[1].get("aux_loss")
            for mask in (ones, 2 * ones, torch.cat([9 * ones[:, :1], ones[:, 1:]], dim=1))
        )
    return isinstance(plain, Tensor) and bool(torch.allclose(plain, doubled, rtol=TOLERANCE) and plain != uneven)


def _packing_obstacle(backbone: Backbone) -> str | None:
    model, config = backbone.model, backbone.model.config.get_text_config()
    (ids, batch), notes = _documents(backbone), set[str]()

    def packed(batch: PackedBatch) -> Tensor:
        with packed_arguments(batch, config, notes) as arguments:
            states, _ = backbone.hidden_states(input_ids=batch.pack(ids), **arguments)
        return TokenStates(states, batch.prefixes and batch.prefixes.source).all()

    def poison(_: object, __: object, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, torch.arange(ids.shape[1], device=embeddings.device), torch.nan)

    # NaN shows the faintest path from one document to the next. A fused kernel might spread it through its masking.
    with restoring_attention(config), model.get_input_embeddings().register_forward_hook(poison):
        set_attention_name(config, "eager")
        if not packed(batch)[ids.shape[1] :].isfinite().all():
            return "its layers carry state from one document to the next"
    if notes:
        return notes.pop()

    if runs_per_document(config):
        set_attention_name(config, "eager")  # on both sides: in half precision, two kernels round too differently
    ours = packed(batch if runs_per_document(config) else batch.unshared())
    expected = backbone.hidden_states(input_ids=ids, use_cache=False)[0].flatten(0, 1)
    rounded = torch.is_autocast_enabled(ids.device.type) or ours.element_size() < 4 or is_quantized(model)
    if not (ours - expected).float().norm() <= (HALF_TOLERANCE if rounded else TOLERANCE) * expected.float().norm():
        return "it gives other results on a packed sequence"
    return None
