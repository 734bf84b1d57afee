"""Deciding whether a recipe starts, resumes, or must leave its output folder alone."""

import json
import shutil
from pathlib import Path
from typing import Any

import yaml

from scl_hf.errors import InputError
from scl_hf.training.checkpoints import checkpoints, last_whole_checkpoint
from scl_hf.training.paths import without_home

FORMAT_VERSION = 1
RECORD = "_run.json"  # Trainer does not upload names that start with an underscore
RECIPE = "recipe.yaml"
# The files of a saved run. Nothing else in the folder is ever deleted.
MODEL_FILES = ("config.json", "adapter_config.json", "*model*.safetensors", "model.safetensors.index.json")
OTHER_FILES = ("*_results.json", "trainer_state.json", "modeling_scl.py", "chat_template.jinja")
# What else a run leaves there.
REWRITTEN_FILES = (
    *("_*", "checkpoint-*", "runs", RECIPE, "README.md", "generation_config.json", "training_args.bin"),
    *("tokenizer*", "additional_chat_templates", "added_tokens.json", "special_tokens_map.json"),
)
# Keys that cannot change the weights, so a run may resume with other values.
HARMLESS = (
    "activation_checkpointing",
    "dataloader_num_workers",
    "dataloader_pin_memory",
    "dataset_num_proc",
    "ddp_timeout",
    "disable_tqdm",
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
)
NOT_STORED = ("dry_run", "hub_token", "overwrite_output_dir", "resume_from_checkpoint")


class OutputFolder:
    """The folder of a run with the resolved `recipe`. `circumstances` are what else fixes its trajectory."""

    def __init__(self, path: Path, recipe: dict[str, Any], circumstances: dict[str, Any]) -> None:
        self.path = path
        self.recipe = {key: value for key, value in recipe.items() if key not in NOT_STORED}
        decisive = {key: value for key, value in self.recipe.items() if not key.startswith(HARMLESS)}
        self.identity: dict[str, Any] = json.loads(json.dumps(decisive | circumstances))

    def _record(self) -> dict[str, Any] | None:
        if not (self.path / RECORD).exists():
            return None
        record: dict[str, Any] = json.loads((self.path / RECORD).read_text(encoding="utf-8"))
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer scl-hf. Upgrade, or choose another output_dir.")
        return record

    def _files(self, patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def resume_point(self) -> Path | None:
        """The checkpoint to go on from, if any. Refuses a folder that holds anything but this run, unfinished."""
        way_out = "Choose another --output_dir, or pass --overwrite_output_dir to replace it."
        record, checkpoint = self._record(), last_whole_checkpoint(self.path)
        if record is None:
            if self._files(MODEL_FILES) or checkpoints(self.path):
                raise InputError(f"{self.path} already holds a model or checkpoints. {way_out}")
            return None
        if record["finished"]:
            raise InputError(f"{self.path} holds a finished run. {way_out}")
        before, now = record["identity"], self.identity
        changes = [
            f"{key} was {before[key]}, now {now[key]}" for key in now if key in before and before[key] != now[key]
        ]
        if changes and (checkpoint or self._files(MODEL_FILES)):
            raise InputError(f"{self.path} holds an unfinished run that differs: {'; '.join(changes[:3])}. {way_out}")
        if checkpoint and not any(checkpoint.glob("rng_state*")):
            raise InputError(f"{checkpoint} cannot be resumed: save_only_model left out the optimiser. {way_out}")
        return checkpoint

    def check_origins(self, *origins: object) -> None:
        """Refuse to write over the model that training starts from, or over the base of that adapter."""
        replaced = [folder.resolve() for folder in (self.path, *checkpoints(self.path)) if folder.exists()]
        for origin in origins:
            if isinstance(origin, str) and Path(origin).expanduser().resolve() in replaced:
                raise InputError(f"output_dir holds the model that training starts from, {origin}. Choose another.")

    def check_upload(self) -> None:
        """A push uploads the whole folder, so it must not be one that the user keeps other files in."""
        if foreign := sorted(set(self._files(("*",))) - set(self._files(MODEL_FILES + OTHER_FILES + REWRITTEN_FILES))):
            raise InputError(
                f"push_to_hub would upload everything in {self.path}, such as {foreign[0].name}. "
                "Choose an empty --output_dir."
            )

    def clear(self) -> None:
        (self.path / RECORD).unlink(missing_ok=True)  # first, so that what an interruption leaves is never resumed
        for folder in checkpoints(self.path):
            shutil.rmtree(folder)
        for path in self._files(MODEL_FILES + OTHER_FILES):
            path.unlink(missing_ok=True)

    def write(self, *, finished: bool) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / RECIPE).write_text(yaml.safe_dump(without_home(self.recipe), allow_unicode=True), encoding="utf-8")
        record = {"format_version": FORMAT_VERSION, "finished": finished, "identity": self.identity}
        scratch = self.path / f"{RECORD}.part"
        scratch.write_text(json.dumps(record, indent=2), encoding="utf-8")
        scratch.replace(self.path / RECORD)
