"""A hash that tells one language model from another, whatever their names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from scl_hf.data.hashing import hash_bytes, hash_values
from scl_hf.report.results import Provenance, weight_files_hash
from scl_hf.training.paths import without_home

_LOCATION_KEYS = {"_commit_hash", "_name_or_path", "backbone_name", "base_model_name_or_path", "transformers_version"}


def model_hash(model: Any, tokenizer: Any, denoising_steps: int, with_template: bool = False) -> str:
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
        *[tokenizer.chat_template] * with_template,
    )


def provenance(name: str, model: Any, identity: str, denoising_steps: int, prompt_format: str = "") -> Provenance:
    return Provenance(
        model=without_home(name),
        model_hash=identity,
        weight_files_hash=weight_files_hash(Path(name)),
        denoising_steps=denoising_steps,
        dtype=str(model.dtype).removeprefix("torch."),
        prompt_format=prompt_format,
    )


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return [(str(key), _canonical(value[key])) for key in sorted(value.keys() - _LOCATION_KEYS, key=str)]
    return sorted(value) if isinstance(value, set) else value
