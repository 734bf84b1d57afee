"""Uploading the files of a run that its record lists."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi
from huggingface_hub.errors import HFValidationError
from transformers.trainer import TRAINING_ARGS_NAME

from scl_hf.errors import InputError
from scl_hf.training.output_folder import MODEL, OutputFolder, checkpoint_step
from scl_hf.training.paths import without_home

logger = logging.getLogger(__name__)


def run_files(folder: OutputFolder, included: Sequence[Path] = ()) -> dict[str, Path]:
    """Our files but the checkpoints, by their name in the repository. Of those that changed, only the `included`."""
    files = {}
    for name, entry in folder.files.items():
        path = folder.path / name
        if checkpoint_step(entry.group) is not None:
            continue
        if path in included or folder.owns(name):
            files[name] = path
        elif entry.group == MODEL and name != TRAINING_ARGS_NAME:
            raise InputError(
                f"{path} is missing or has changed. To upload it as it is, name it after `scl push --include`."
            )
        elif path.exists():
            logger.warning("%s has changed since it was saved, so it is not uploaded.", path)
    for name, stage in folder.stages().items():
        files |= {f"{name}/{inner}": path for inner, path in run_files(stage, included).items()}
    return files


def push_run(path: Path, repo_id: str, include: Sequence[str], private: bool | None) -> str:
    """Upload the run in `path`, and the files in it that `include` names. Return the repository's address."""
    folder = OutputFolder(Path(os.path.abspath(path)))
    if not folder.names(MODEL) or folder.facts.get("finished") is False:
        raise InputError(f"{path} holds no finished run. Give the output_dir of one.")
    included = [Path(os.path.abspath(path / name if (path / name).exists() else name)) for name in include]
    if stray := next((file for file in included if not (file.is_file() and file.is_relative_to(folder.path))), None):
        raise InputError(f"--include: {stray} is not a file in {path}.")
    files = run_files(folder, included) | {file.relative_to(folder.path).as_posix(): file for file in included}
    api = HfApi(library_name="scl-hf")
    try:
        repository = api.create_repo(repo_id, private=private, exist_ok=True)
    except HFValidationError as error:
        raise InputError(str(error)) from None
    upload(api, repository.repo_id, files, commit_message="Upload the run")
    return str(repository)


def upload(api: HfApi, repo_id: str, files: Mapping[str, Path], **commit: Any) -> CommitInfo:
    """Trainer's pickled arguments stay behind: they hold local paths, and nothing reads them."""
    additions = [
        CommitOperationAdd(name, _shareable(path)) for name, path in files.items() if path.name != TRAINING_ARGS_NAME
    ]
    return api.create_commit(repo_id, additions, **commit)


def _shareable(path: Path) -> Path | bytes:
    """Libraries write the paths that they were given into their configs and states."""
    if not path.name.endswith(("config.json", "state.json")):
        return path
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}.") from None
    clean = json.dumps(without_home(content), indent=2)
    return path if clean == json.dumps(content, indent=2) else clean.encode()
