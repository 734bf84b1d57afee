"""Running the documents of a batch through a backbone, on the fast path or on the general one."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import is_fsdp_managed_module

from scl_hf.lm.backbone import Backbone, original
from scl_hf.lm.fast import probe
from scl_hf.lm.fast.attention import packed_arguments, runs_per_document
from scl_hf.lm.fast.loss import FusedLoss, LogitLoss, LogitTransform, working_layer
from scl_hf.lm.fast.packing import PackedBatch, TokenStates

logger = logging.getLogger(__name__)

LENGTH_GROUPS = 4  # passes that the general path makes for a batch, at most
CPU_PASS_TOKENS, ACCELERATOR_PASS_TOKENS = 64, 1024  # as many as could be run in the fixed time that a pass takes


@dataclass
class Encoded:
    states: TokenStates  # the input of `lm_head`
    router_loss: Tensor | None  # a mixture of experts' load-balancing loss, if it was asked for
    hidden_states: list[TokenStates] | None  # of every layer, if they were asked for


def _is_sharded(model: nn.Module) -> bool:
    return any(hasattr(x, "ds_id") for x in model.parameters()) or any(map(is_fsdp_managed_module, model.modules()))


class Runner(Backbone):
    """Each check runs once, when it is first needed: only within `forward` do ZeRO-3 and FSDP supply the weights."""

    @cached_property
    def transform(self) -> LogitTransform | None:
        return probe.logit_transform(self)

    @cached_property
    def packing_obstacle(self) -> str | None:
        """Why the model takes the general path, if it does."""
        return probe.packing_obstacle(self)

    @cached_property
    def ends_with_last_layer(self) -> bool:
        return probe.ends_with_last_layer(self)

    @cached_property
    def weighs_router_loss(self) -> bool:
        return probe.weighs_router_loss(self)

    def forget(self) -> None:
        """Check again, since the model has changed."""
        for name in ("transform", "packing_obstacle", "ends_with_last_layer", "weighs_router_loss", "_fused_loss"):
            vars(self).pop(name, None)

    @cached_property
    def _fused_loss(self) -> FusedLoss | None:
        return self.transform and FusedLoss(self.lm_head, self.transform)

    def losses(self) -> FusedLoss | LogitLoss:
        if self._fused_loss is not None and self._fused_loss.lm_head is not self.lm_head:
            del self._fused_loss
        return (
            self._fused_loss if self._fused_loss and working_layer(self.lm_head) is not None else LogitLoss(self.logits)
        )

    def raw_logits(self, hidden: Tensor) -> Tensor:
        weight = original(self.lm_head).weight
        logits: Tensor = self.lm_head(hidden.to(weight.dtype) if weight.is_floating_point() else hidden)
        return logits

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., d] -> [..., vocabulary], with whatever the model does after its `lm_head`."""
        raw = self.raw_logits(hidden)
        if self.transform is None:
            return self.finish_logits(raw.flatten(0, -2)).unflatten(0, raw.shape[:-1])
        return self.transform(raw)

    def encode(self, batch: PackedBatch, name: str, inputs: Tensor, packing: bool = False, **kwargs: Any) -> Encoded:
        """`inputs` [batch, length, ...] is the argument `name` of `forward`. No document sees another.

        `packing` says that sequences may hold several documents, and must be the same on every rank.
        """
        known = "packing_obstacle" in vars(self)
        if obstacle := self.packing_obstacle:
            if not known and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
                logger.warning("%s takes the general path, on padded batches: %s.", type(self.model).__name__, obstacle)
            return self._encode_padded(batch, name, inputs, packing, kwargs)
        config, routed = self.model.config.get_text_config(), bool(kwargs.get("output_router_logits"))
        if not runs_per_document(config) or (routed and not self.weighs_router_loss):
            batch = batch.unshared()
        if not self.ends_with_last_layer:
            batch = replace(batch, read=None)
        with packed_arguments(batch, config, set(), routed) as arguments:
            states, outputs = self.hidden_states(**{name: batch.pack(inputs)}, **kwargs | arguments)
        places = batch.prefixes and batch.prefixes.source
        layers = outputs.get("hidden_states") and [TokenStates(layer, places) for layer in outputs.hidden_states]
        return Encoded(TokenStates(states, places), outputs.get("aux_loss"), layers)

    def _encode_padded(self, batch: PackedBatch, name: str, inputs: Tensor, packing: bool, kwargs: Any) -> Encoded:
        # Sharded weights are fetched again for each pass, and a router loss is a statistic of its pass.
        sharded = torch.distributed.is_initialized() and _is_sharded(self.model)
        most = LENGTH_GROUPS if packing or not (sharded or kwargs.get("output_router_logits")) else 1
        groups, places = batch.padded_groups(most, CPU_PASS_TOKENS if inputs.is_cpu else ACCELERATOR_PASS_TOKENS)
        flat, results, idle, router_loss = inputs.flatten(0, 1), [], [], None
        for index, mask in groups:
            states, outputs = self.hidden_states(
                **{name: flat[index]}, attention_mask=mask.long(), use_cache=False, **kwargs
            )
            results.append([states, *(outputs.get("hidden_states") or ())])
            if (loss := outputs.get("aux_loss")) is not None:
                loss = loss * (mask.sum() / len(places)).to(loss.device)
                router_loss = loss if router_loss is None else router_loss + loss
        for _ in range(most - len(groups) if sharded else 0):  # the ranks must make the same calls, both ways
            states, outputs = self.hidden_states(**{name: flat[None, :1]}, use_cache=False, **kwargs)
            idle.append([states, *(outputs.get("hidden_states") or ())])
        last, *layers = (
            TokenStates(torch.cat([part.flatten(0, 1) for part in parts]), places)
            for parts in zip(*results, *idle, strict=True)
        )
        return Encoded(last, router_loss, layers or None)
