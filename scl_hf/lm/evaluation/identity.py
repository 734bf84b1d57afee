"""A hash that tells one language model from another, whatever their names."""

from collections.abc import Iterator
from typing import Any

import torch

from scl_hf.data.hashing import hash_bytes, hash_values

_OF_THE_PLACE = {"_commit_hash", "_name_or_path", "backbone_name", "base_model_name_or_path", "transformers_version"}


def model_hash(model: Any, tokenizer: Any, denoising_steps: int) -> str:
    """Covers all that an answer depends on. It reads the loaded weights, so an adapter's base and the dtype count."""

    def weights() -> Iterator[Any]:
        for name, weight in model.state_dict().items():
            yield f"{name} {weight.dtype} {weight.shape}".encode()
            yield weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()

    configs = [model.config, model.generation_config, *getattr(model, "peft_config", {}).values()]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return hash_values(
        hash_bytes(weights()),
        [_canonical(config.to_dict()) for config in configs],
        backend.to_str() if backend is not None else sorted(tokenizer.get_vocab().items()),
        _canonical(tokenizer.special_tokens_map),
        tokenizer.model_max_length,
        denoising_steps,
    )


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return [(str(key), _canonical(value[key])) for key in sorted(value.keys() - _OF_THE_PLACE, key=str)]
    return sorted(value) if isinstance(value, set) else value
