"""Deciding whether a recipe starts, resumes, or must leave its output folder alone."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from scl_hf.errors import InputError
from scl_hf.training.output_folder import MODEL, OutputFolder
from scl_hf.training.paths import without_credentials

# Keys that cannot change the weights, so a run may resume with other values.
HARMLESS = (
    "activation_checkpointing",
    "dataloader_num_workers",
    "dataloader_pin_memory",
    "dataset_num_proc",
    "ddp_timeout",
    "disable_tqdm",
    "drafter_kwargs",
    "eval_on_start",
    "eval_steps",
    "eval_strategy",
    "hub_",
    "log",
    "output_dir",
    "per_device_eval_batch_size",
    "push_to_hub",
    "report_to",
    "run_name",
    "sample_prompts",
    "save_",
    "train_drafter",
)
TRAINING_DATA = "the hash of the data"
EVALUATION_DATA = "the hash of the evaluation data"
_SELECTION = (EVALUATION_DATA, "metric_for_best_model", "greater_is_better")
_WAY_OUT = "Choose another --output_dir, or pass --overwrite_output_dir to replace it."


def identity_of(keys: dict[str, Any], circumstances: dict[str, Any]) -> dict[str, Any]:
    """All that fixes a run's trajectory: its recipe's `keys`, and `circumstances` such as the hash of its data."""
    decisive = {key: value for key, value in keys.items() if not key.startswith(HARMLESS)}
    return dict(json.loads(json.dumps(without_credentials(decisive) | circumstances)))


def keep_splits(options: Any, identity: dict[str, Any]) -> None:
    """Split the data as the run with this `identity` did. Format 1 let a test split stand in, and has no such key."""
    if identity and hasattr(options, "test_as_validation"):
        options.test_as_validation |= identity.get("test_as_validation", True)
    if identity and getattr(options, "spares_scarce_labels", False):  # which format 1 did not
        options.eval_size = identity.get("eval_size")


def resumed_identity(folder: OutputFolder, asked: str | None, overwrite: bool) -> dict[str, Any]:
    """The identity of the run that would be resumed, if any. The arguments are those of `resume_point`."""
    if asked is not None and asked.lower() not in ("true", "false"):
        folder = OutputFolder(Path(asked).absolute().parent)
    return dict(folder.facts.get("identity", {})) if folder.checkpoints() and not overwrite else {}


def resume_point(folder: OutputFolder, identity: dict[str, Any], asked: str | None, overwrite: bool) -> Path | None:
    """The checkpoint to go on from, if any. `asked` is the value of `resume_from_checkpoint`."""
    if asked is None or asked.lower() in ("true", "false"):
        return None if overwrite else _own_resume_point(folder, identity)
    if overwrite:
        raise InputError("Pass either --resume_from_checkpoint or --overwrite_output_dir, not both.")
    if not Path(asked, TRAINER_STATE_NAME).exists():
        raise InputError(f"resume_from_checkpoint: {asked} is not a whole checkpoint. Give a checkpoint-N folder.")
    if not folder.name_of(Path(asked)) and Path(asked).absolute().parent.resolve() != folder.path.resolve():
        _own_resume_point(folder, identity)  # asking to resume from elsewhere is not asking to overwrite what is here
    return Path(asked)


def _own_resume_point(folder: OutputFolder, identity: dict[str, Any]) -> Path | None:
    """Refuses a folder that holds the work of anything but this run, unfinished."""
    if folder.facts.get("finished"):
        raise InputError(f"{folder.path} holds a finished run. {_WAY_OUT}")
    if not (folder.checkpoints() or folder.names(MODEL)):
        return None
    if "identity" not in folder.facts:
        raise InputError(f"{folder.path} already holds a model or checkpoints. {_WAY_OUT}")
    before = without_credentials(folder.facts["identity"])
    changes = [f"{key} was {before[key]}, now {now}" for key, now in identity.items() if before.get(key, now) != now]
    if changes:
        raise InputError(f"{folder.path} holds an unfinished run that differs: {'; '.join(changes[:3])}. {_WAY_OUT}")
    if checkpoint := folder.last_checkpoint():
        folder.check_resumable(checkpoint)
    return checkpoint


def best_after(folder: OutputFolder, identity: dict[str, Any], checkpoint: Path | None) -> int:
    """The step up to which the evaluations in `checkpoint` cannot be compared with those of the run `identity`."""
    if checkpoint is None:
        return 0
    step: int = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())["global_step"]
    source = folder if folder.name_of(checkpoint) else OutputFolder(checkpoint.absolute().parent)
    before = source.facts.get("identity", {})
    if EVALUATION_DATA not in before and source is folder:  # format 1 shows a change only in the keys
        same = all(before.get(key, now) == now for key, now in identity.items())
    else:
        same = all(before.get(key) == identity.get(key) for key in _SELECTION)
    return (
        min(step, source.facts.get("best_after", 0)) if same and source.name_of(checkpoint) in source.history else step
    )


def check_origins(folder: OutputFolder, origins: Iterable[object]) -> None:
    """Refuse to write over the model that training starts from, or over the base of that adapter."""
    replaced = [path.resolve() for path in (folder.path, *(folder.path / name for name in folder.checkpoints()))]
    for origin in origins:
        if isinstance(origin, str) and origin and Path(origin).expanduser().resolve() in replaced:
            raise InputError(f"output_dir holds the model that training starts from, {origin}. Choose another.")
