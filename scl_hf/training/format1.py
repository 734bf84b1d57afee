"""Which files of a folder scl-hf 0.2 wrote. It kept no list, but what it could write is known for good."""

import json
import re
from pathlib import Path

_MODEL = (
    *("config.json", "generation_config.json", "modeling_scl.py", "preprocessor_config.json", "training_args.bin"),
    *("model.safetensors", "model.safetensors.index.json", "adapter_config.json", "adapter_model.safetensors"),
)
_TOKENIZER = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
_STATE = (
    *("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth", "trainer_state.json", "tcssl.safetensors"),
    *("global_step*/*_states.pt", "latest", "zero_to_*.py"),  # DeepSpeed
    *("optimizer.bin", "pytorch_model_fsdp.bin", "*_0/*.distcp", "*_0/.metadata"),  # FSDP
    "complete",
)
_PYTHON_RESULTS = ("train_results.json", "eval_results.json")


def written_files(folder: Path, *, by_recipe: bool, finished: bool) -> dict[str, list[Path]]:
    """The files by group. `by_recipe` says that `scl train` left a record here, which the Python API did not."""
    groups = {}
    for checkpoint in folder.glob("checkpoint-*"):
        marker = checkpoint / "complete"  # later releases write something into it
        whole = marker.is_file() and not marker.stat().st_size
        ours = (whole or not marker.exists()) if by_recipe else whole and not checkpoint.is_symlink()
        if re.fullmatch(r"checkpoint-\d+", checkpoint.name) and ours:
            groups[checkpoint.name] = _model(checkpoint) + _matches(checkpoint, _STATE)
    if _holds(folder / "training_args.bin", b"scl_hf."):
        groups["model"] = _model(folder)
    if _holds(folder / "README.md", b"\nTrained with scl-hf, from:\n") and "model" in groups:
        groups["README.md"] = [folder / "README.md"]
    names = ["recipe.yaml"] if by_recipe else []
    if finished or (not by_recipe and "model" in groups):
        names += ["trainer_state.json", "all_results.json", *([] if by_recipe else _PYTHON_RESULTS)]
    return groups | {name: _matches(folder, (name,)) for name in names}


def _model(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.is_file() else []
    tokenizer = _TOKENIZER if (folder / "tokenizer_config.json").is_file() else ()
    return _matches(folder, (*_MODEL, *shards, *tokenizer))


def _matches(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and content in path.read_bytes()
