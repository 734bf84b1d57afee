"""Tokens that the data teaches and that an adapter alone could not learn, because their embeddings say nothing yet."""

import logging
from collections.abc import Callable, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow.compute as pc
import torch
from accelerate.utils import broadcast_object_list
from datasets import Dataset
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import AutoConfig, AutoTokenizer

from scl_hf.compat.peft_tokens import add_trainable_tokens
from scl_hf.errors import InputError
from scl_hf.lm.backbone import embedding_layers, name_of, original, stop_tokens
from scl_hf.training.sharding import gathered

logger = logging.getLogger(__name__)

# Tokens that pretraining never saw all got the same updates. In SmolLM2-135M their embeddings have a cosine of 0.9998
# and more, and those that its instruction tuning taught have 0.993.
TWIN_COSINE = 0.999
COMPARED_WIDTH = 256
STREAM_SAMPLE = 1000


def teach_tokens(adapted: Any, tokenizer: Any, examples: Callable[[], Any] | None, **hub: Any) -> None:
    """Have a `CausalLMAdapter` train and save the embeddings of new and untrained tokens, and no others.

    `examples` gives the tokenised training data.
    """
    model, config = adapted.get_base_model(), adapted.active_peft_config
    stored_rows, known_tokens = _base_sizes(model, **hub)
    grown = set(range(stored_rows, model.config.vocab_size))
    taught = grown | set(range(known_tokens, len(tokenizer or ())))
    if tokenizer is not None and examples is not None and (untrained := _untrained(model, tokenizer) - taught):
        taught |= untrained & _tokens_in(examples())

    inputs, outputs = embedding_layers(model)
    tied = original(inputs).weight is original(outputs).weight
    frozen = [layer for layer in (inputs, outputs) if not isinstance(layer, ModulesToSaveWrapper)]
    if trained := getattr(config, "trainable_token_indices", None):
        for rows in trained.values() if isinstance(trained, dict) else [trained]:
            if missing := grown - set(rows):
                raise InputError(f"The adapter's trainable_token_indices lack the new token {min(missing)}. Add it.")
        model.origin.keeps_embeddings = bool(grown) and not all(hasattr(layer, "token_adapter") for layer in frozen)
    elif any(isinstance(layer, BaseTunerLayer) for layer in frozen) or not hasattr(config, "trainable_token_indices"):
        model.origin.keeps_embeddings = bool(grown)  # no rows can be trained here, and new ones must at least be saved
    elif taught and frozen:
        layers = frozen[:1] if tied and len(frozen) == 2 else frozen
        add_trainable_tokens(adapted.stock(), {name_of(layer, model): sorted(taught) for layer in layers})
        model.follow_backbone()
        for name, weight in model.named_parameters():
            if "trainable_tokens_delta" in name:
                weight.data = weight.data.to(torch.promote_types(weight.dtype, torch.float32))
        adapted.record_ties()
        names = tokenizer.convert_ids_to_tokens(sorted(taught)[:5]) if tokenizer is not None else sorted(taught)[:5]
        logger.info("The adapter also trains the embeddings of %d new or untrained tokens: %s.", len(taught), names)


def _base_sizes(model: Any, **hub: Any) -> tuple[int, int]:
    """The rows of the stored base's embeddings, and the length of its tokenizer. The caller may have grown either."""
    rows = tokens = model.origin.vocab_size
    if model.name_or_path:
        with suppress(OSError, ValueError):  # a model that the caller built may have any name
            config = AutoConfig.from_pretrained(model.name_or_path, trust_remote_code=False, **hub)
            rows = tokens = min(rows, config.get_text_config().vocab_size)
            stored = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False, **hub)
            if stored.encode("a", add_special_tokens=False):  # transformers makes an empty one from no files
                tokens = len(stored)
    return rows, tokens


def _untrained(model: Any, tokenizer: Any) -> set[int]:
    """Added tokens that end a turn though the base never stopped at them, or whose embedding is zero or has a twin."""
    added = sorted(tokenizer.added_tokens_decoder)
    found = (set(stop_tokens(model.generation_config)) - set(model.origin.stop_tokens)) & set(added)
    rows = [*added, *range(len(tokenizer), model.config.vocab_size)]  # spare rows are untrained too
    for weight in dict.fromkeys(original(layer).weight for layer in embedding_layers(model)):
        with gathered(weight):
            if weight.is_meta or not weight.is_floating_point():
                continue
            unit = nn.functional.normalize(weight.detach()[rows, :COMPARED_WIDTH].float(), dim=1, eps=1e-8)
        alike = (unit[: len(added)] @ unit.T > TWIN_COSINE).sum(1)  # 1, for the token itself
        found |= {token for token, count in zip(added, alike.tolist(), strict=True) if count != 1}
    agreed: set[int] = broadcast_object_list([found])[0]  # under FSDP, only the first rank has the weights yet
    return agreed


def _tokens_in(examples: Any) -> set[int]:
    if isinstance(examples, Dataset):
        tables = examples.select_columns("input_ids").with_format("arrow").iter(10_000)
        return {token for table in tables for token in pc.unique(pc.list_flatten(table["input_ids"])).to_pylist()}
    count = len(examples) if isinstance(examples, Sized) else STREAM_SAMPLE
    return {token for example in islice(examples, count) for token in torch.as_tensor(example["input_ids"]).tolist()}
