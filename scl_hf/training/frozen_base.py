"""An adapter's checkpoint leaves out the weights under it, so it notes a hash of them."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers.utils import CONFIG_NAME

from scl_hf.data.hashing import hash_bytes, hash_values
from scl_hf.errors import InputError
from scl_hf.training.output_folder import MARKER

_SAMPLES = 4096


def describe_base(model: Any) -> dict[str, str] | None:
    """Hashes of how this rank holds the frozen weights, and of evenly spread values from each of them."""
    if not isinstance(model, PeftModel):
        return None
    weights = [
        getattr(weight, "ds_tensor", weight).detach().flatten()  # under ZeRO-3, this rank's part
        for name, weight in model.named_parameters()
        if not (weight.requires_grad or weight.is_meta or ".original_module." in name)  # a trained copy replaces it
    ]
    samples = (weight[:: len(weight) // _SAMPLES | 1].cpu().contiguous().view(torch.uint8) for weight in weights)
    return {
        "layout": hash_values(sorted((len(weight), str(weight.dtype)) for weight in weights)),
        "values": hash_values(sorted(hash_bytes([sample.numpy()]) for sample in samples)),
    }


def check_base(checkpoint: Path, base: dict[str, str] | None, config: Any) -> None:
    """Values can be compared only if they are held alike: in another dtype, the same weights have other ones."""
    marker = checkpoint / MARKER
    saved = json.loads(marker.read_bytes() or b"{}").get("base") if marker.is_file() else None
    if saved and base:
        changed = saved["layout"] == base["layout"] and saved["values"] != base["values"]
    else:  # format 1 has only the config's checksum, of a single weight
        file = checkpoint / CONFIG_NAME
        stored = json.loads(file.read_bytes()) if base and file.is_file() else {}
        changed = len({stored.get("backbone_checksum"), getattr(config, "backbone_checksum", None)} - {None}) > 1
    if changed:
        raise InputError(
            f"The base model's weights have changed since {checkpoint} was trained on them. "
            "Restore them, or start a new run."
        )
