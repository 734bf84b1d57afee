"""The calls of `generate` that our loop cannot serve. Each function gives the reason, or None."""

import inspect
from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer, MaxLengthCriteria
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.generation import GenerationMode
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from scl_hf.drafter.backbone import input_device
from scl_hf.drafter.choosing import allow_uneven_batches
from scl_hf.drafter.verifier import takes_trees

STOCK_ONLY = (
    *("assistant_model", "custom_generate", "synced_gpus", "token_healing", "cache_implementation"),
    *("cache", "past_key_values", "inputs_embeds", "position_ids"),
)
KNOWN_INPUTS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}


def obstacle_in_model(backbone: Any) -> str | None:
    """Why no drafter could ever be used."""
    config = backbone.config.get_text_config(decoder=True)
    if "cache" not in inspect.signature(backbone.forward).parameters or not _can_go_back(DynamicCache(config=config)):
        return "its cache cannot take a draft back, as with recurrent and convolutional layers"
    widths = {backbone.get_input_embeddings().embedding_dim, backbone.get_output_embeddings().in_features}
    return None if widths == {config.hidden_size} else "its embeddings and its layers differ in width"


def _can_go_back(cache: Any) -> bool:
    kinds = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache and not cache.offloading else None
    return bool(kinds and kinds <= {DynamicLayer, DynamicSlidingWindowLayer})


def obstacle_in_call(backbone: Any, kwargs: dict[str, Any]) -> str | None:
    if given := [name for name in STOCK_ONLY if kwargs.get(name) is not None and kwargs[name] is not False]:
        return f"{given[0]} is given"
    weight = backbone.get_input_embeddings().weight
    if (
        hasattr(weight, "ds_id")
        or is_deepspeed_zero3_enabled()
        or any(map(is_fsdp_managed_module, backbone.children()))
        or is_fsdp_managed_module(backbone)
    ):
        return "the weights are sharded, so all ranks must make the same passes"
    if input_device(backbone).type == "meta":
        return "the embeddings are offloaded"
    for adapter in getattr(backbone, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter changes the inputs of each step"
    return None


def obstacle_in_inputs(
    model: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, inputs: dict[str, Any]
) -> str | None:
    cache, mask, positions = (inputs.get(name) for name in ("cache", "attention_mask", "position_ids"))
    if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return "only greedy decoding and sampling are drafted"
    if config.prefill_chunk_size or not any(isinstance(criterion, MaxLengthCriteria) for criterion in criteria):
        return "the prompt is read in chunks, or the length has no limit"
    # A multimodal model that gets no image has an empty dictionary of their features.
    given = {
        name for name, value in inputs.items() if value is not None and not (isinstance(value, dict) and not value)
    }
    if others := given - KNOWN_INPUTS:
        return f"{min(others)} is given"
    if not _can_go_back(cache):
        return "the cache cannot take a draft back"
    if (positions is not None and positions.ndim != 2) or config.max_length > _steady_positions(model):
        return "a token's position embedding depends on the rest of its pass"
    if mask is not None and (mask.shape != input_ids.shape or (mask.long().diff() < 0).any() or not mask[:, -1].all()):
        return "the padding is not on the left"
    if (len(input_ids) > 1 or mask is not None) and not takes_trees(model):
        return "this attention takes no mask for sequences that grow at different rates"
    stepwise = streamer is not None or config.return_dict_in_generate
    if len(input_ids) > 1 and (stepwise or not allow_uneven_batches(processors, criteria, mask)):
        return "a processor, criterion or output needs the sequences of the batch to grow together"
    return None


def _steady_positions(model: Any) -> float:
    """Dynamic RoPE and LongRoPE change their frequencies once a pass reaches beyond this."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    changing = [each for each in kinds if each.get("rope_type") in ("dynamic", "longrope")]
    limits = [each.get("original_max_position_embeddings", config.max_position_embeddings) for each in changing]
    return float(min(limits, default=float("inf")))
