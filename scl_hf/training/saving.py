"""How a trainer saves, resumes and pushes: always through the record of its folder."""

import json
import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from peft import PeftModel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import TrainOutput
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from scl_hf.compat.trainer import HookedTrainer
from scl_hf.data.record import file_names
from scl_hf.errors import InputError, explaining_failed_writes, one_line
from scl_hf.training.card import model_card
from scl_hf.training.frozen_base import check_base, describe_base
from scl_hf.training.main_process import entered_on_main_process, on_main_process
from scl_hf.training.output_folder import MARKER, MODEL, OutputFolder, checkpoint_step
from scl_hf.training.paths import without_home
from scl_hf.training.uploading import run_files, upload

logger = logging.getLogger(__name__)

CARD = "README.md"
ALL_RESULTS = "all_results.json"
_WEIGHTS = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)


class SavingTrainer(HookedTrainer):
    args: Any
    model: Any
    hub_model_id: str | None
    dataset_names: Sequence[str] = ()  # for the model card
    recipe_folder: OutputFolder | None = None  # set by the recipe that this trainer runs, which has judged the folder
    _folder: OutputFolder | None = None
    _best_after = 0
    _base: dict[str, str] | None = None
    _model_names: Sequence[str] = ()  # the model's own files in the last checkpoint

    @property
    def scl_model(self) -> Any:
        """The model, without PEFT's wrapper."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def output_folder(self) -> OutputFolder:
        path, known = Path(self.args.output_dir), self.recipe_folder or self._folder
        self._folder = known if known and known.path == path else OutputFolder(path)
        return self._folder

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:
        """As in `Trainer`, but `resume_from_checkpoint=True` takes the last whole checkpoint of the run's history."""
        with entered_on_main_process(self.args, self.output_folder.locked()):
            checkpoint, self._best_after = on_main_process(self.args, lambda: self._begin(resume_from_checkpoint))
            output = super().train(checkpoint and str(checkpoint), **kwargs)
            wait(self._uploads.values())
            best = self.state.best_model_checkpoint
            if self.args.should_save and best and self.args.save_total_limit == 1:
                self.output_folder.rotate(1, {self.output_folder.name_of(Path(best)) or ""})
        return output

    def _begin(self, asked: str | bool | None) -> tuple[Path | None, int]:
        folder = self.output_folder
        self._base = self._base or describe_base(self.model)  # before the weights are wrapped and sharded
        checkpoint = folder.last_checkpoint() if asked is True else Path(asked) if asked else None
        if asked is True:
            if checkpoint is None:
                raise InputError(f"{folder.path} has no whole checkpoint to resume from.")
            folder.check_resumable(checkpoint)
        self._check_kind(folder.path)
        if folder is not self.recipe_folder:
            if "identity" in folder.facts and not (checkpoint and folder.name_of(checkpoint)):
                raise InputError(f"{folder.path} holds a run of `scl train`. Choose another output_dir.")
            self.check_output_folder(checkpoint, [CARD] if self.args.push_to_hub else [])
        folder.begin(checkpoint)
        return checkpoint, folder.facts.get("best_after", 0)

    def state_restored(self) -> None:
        state = self.state
        if state.best_global_step is None:
            return
        if state.best_global_step <= self._best_after:
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        elif (name := f"checkpoint-{state.best_global_step}") in OutputFolder(Path(self.args.output_dir)).history:
            state.best_model_checkpoint = str(Path(self.args.output_dir, name))  # the folder may have been moved

    def check_output_folder(self, checkpoint: Path | None, other_names: Iterable[str] = ()) -> None:
        """Refuse now if the model, a checkpoint after `checkpoint` or `other_names` would replace a user's file."""
        folder = self.output_folder
        self._check_kind(folder.path, ignore=folder.owns)
        if checkpoint:
            check_base(checkpoint, self._base or describe_base(self.model), self.scl_model.config)
        foreign = any(name not in folder.files and not name.startswith(folder.name) for name in file_names(folder.path))
        names = self._rehearse_saving() if foreign else []
        folder.check([*names, *folder.names(MODEL), *other_names])
        start = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())["global_step"] if checkpoint else 0
        names += [MARKER, OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME]
        for name in folder.numbered_folders():
            if (step := checkpoint_step(name) or 0) > start and self._may_save_at(step):
                folder.check([*(f"{name}/{inner}" for inner in names), *folder.names(name)])

    def _check_kind(self, path: Path, ignore: Callable[[str], bool] = lambda name: False) -> None:
        for name in _WEIGHTS if isinstance(self.model, PeftModel) else [ADAPTER_CONFIG_NAME]:
            if (path / name).exists() and not ignore(name):
                raise InputError(
                    f"A folder cannot hold both a model and an adapter. Move {path / name}, or change output_dir."
                )

    def _rehearse_saving(self) -> list[str]:
        """The names of the model's files, found by saving it with next to no weights."""
        adapter = isinstance(self.model, PeftModel)
        stand_ins = {name: torch.zeros([2] * value.ndim) for name, value in self.model.state_dict().items() if adapter}
        with tempfile.TemporaryDirectory() as scratch:
            self.model.save_pretrained(scratch, state_dict=stand_ins)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(scratch)
            return [*sorted(file_names(Path(scratch))), TRAINING_ARGS_NAME, *([] if adapter else _WEIGHTS)]

    def _may_save_at(self, step: int) -> bool:
        args, last = self.args, self.args.max_steps
        if last <= 0 and isinstance(self.train_dataset, Sized):
            batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            last = math.ceil(args.num_train_epochs * math.ceil(len(self.train_dataset) / batch_size))
        every = (
            math.ceil(args.save_steps * (last if args.save_steps < 1 else 1)) if args.save_strategy == "steps" else 1
        )
        return bool(args.save_strategy != "no" and (step == last or (step < last and step % max(1, every) == 0)))

    def write_checkpoint(self, write: Callable[[Path], None]) -> None:
        """A checkpoint appears once every rank has saved its part, and only then are older ones deleted."""
        folder, name = self.output_folder, f"checkpoint-{self.state.global_step}"
        with entered_on_main_process(self.args, folder.writing(name, last=MARKER)):
            with explaining_failed_writes(folder.path, folder.draft):
                write(folder.draft)
            if self.state.best_model_checkpoint == str(folder.draft / name):
                self.state.best_model_checkpoint = str(folder.path / name)
            if self.args.should_save:
                self.state.save_to_json(str(folder.draft / name / TRAINER_STATE_NAME))
                (folder.draft / name / MARKER).write_text(json.dumps({"base": self._base}))
                if (folder.path / name).is_symlink() and folder.names(name):
                    folder.remove_checkpoint(name)
                folder.facts["history"] = [*(other for other in folder.history if other != name), name]
        if self.args.push_to_hub and self.is_world_process_zero():
            self._push_checkpoint(name)
        if self.args.should_save and (self.args.save_total_limit or 0) > 0:
            best = self.state.best_model_checkpoint and folder.name_of(Path(self.state.best_model_checkpoint))
            uploading = [other for other, job in self._uploads.items() if not job.done()]
            with folder.locked():
                folder.rotate(self.args.save_total_limit, {name, best or name, *uploading})

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Replace the model that we saved in the folder before, but none of the user's files."""
        self.scl_model.config.__dict__.pop("use_cache", None)  # Trainer's setting, which is for training only
        if output_dir is not None and _internal_call:  # a part of a checkpoint
            super().save_model(output_dir, _internal_call=True)
            self._model_names = list(file_names(Path(output_dir))) if self.args.should_save else []
            return
        folder = self.output_folder
        if output_dir is not None and Path(output_dir).resolve() != folder.path.resolve():
            folder = OutputFolder(Path(output_dir))
        if self.args.should_save:
            self._check_kind(folder.path)
            with folder.writing(MODEL, last=CONFIG_NAME) as draft:
                super().save_model(str(draft), _internal_call=True)
        else:  # it may hold a part of the weights
            super().save_model(str(folder.draft), _internal_call=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def save_state(self) -> None:
        if self.is_world_process_zero():
            state = replace(self.state, best_model_checkpoint=without_home(self.state.best_model_checkpoint))
            with self.output_folder.writing(TRAINER_STATE_NAME) as draft:
                state.save_to_json(str(draft / TRAINER_STATE_NAME))

    def save_metrics(self, split: str, metrics: Mapping[str, float], combined: bool = True) -> None:
        if not self.is_world_process_zero():
            return
        folder = self.output_folder
        with folder.locked():
            folder.write_text(f"{split}_results.json", json.dumps(metrics, indent=4, sort_keys=True))
            if combined:
                before = json.loads((folder.path / ALL_RESULTS).read_bytes()) if folder.owns(ALL_RESULTS) else {}
                folder.write_text(ALL_RESULTS, json.dumps({**before, **metrics}, indent=4, sort_keys=True))

    def create_model_card(self, model_name: str | None = None, dataset: Any = None, **metadata: Any) -> None:
        """Write README.md. `dataset` names the data, and other arguments go into the card's metadata."""
        if not self.is_world_process_zero():
            return
        if isinstance(metadata.get("tags"), str):
            metadata["tags"] = [metadata["tags"]]
        datasets = [dataset] if isinstance(dataset, str) else dataset or self.dataset_names
        folder = self.output_folder
        card = model_card(self, self.hub_model_id or folder.path.resolve().name, list(datasets), metadata)
        folder.write_text(CARD, card)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        super().init_hf_repo(*args, **kwargs)
        if isinstance(self.model, PeftModel):
            self.model.hub_model_id = self.hub_model_id

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in `Trainer`, but upload only the files that we wrote. `kwargs` go to `create_model_card`."""
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        if tags := getattr(self.model, "model_tags", None):
            given = kwargs.get("tags") or []
            kwargs["tags"] = list(dict.fromkeys([*([given] if isinstance(given, str) else given), *tags]))
        self.create_model_card(**kwargs)
        job = self.start_upload(run_files(self.output_folder), commit_message or "End of training", token, revision)
        return job.result() if blocking else job

    def start_upload(
        self, files: Mapping[str, Path], message: str, token: str | None = None, revision: str | None = None
    ) -> Future[Any]:
        """Uploads run in the background, one after another."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        commit = {"token": token or self.args.hub_token, "revision": revision or self.args.hub_revision}
        return self._hub.run_as_future(upload, self._hub, self.hub_model_id, files, commit_message=message, **commit)

    def _push_checkpoint(self, name: str) -> None:
        strategy, folder = self.args.hub_strategy, self.output_folder
        if strategy == "end" or not (self.args.hub_always_push or all(job.done() for job in self._uploads.values())):
            return
        files = {inner: folder.path / name / inner for inner in self._model_names}
        if strategy in ("checkpoint", "all_checkpoints"):
            place = "last-checkpoint" if strategy == "checkpoint" else name
            files |= {place + inner.removeprefix(name): folder.path / inner for inner in folder.names(name)}
        self._uploads[name] = self.start_upload(files, f"Training in progress, step {self.state.global_step}")
        self._uploads[name].add_done_callback(_warn_of_failure)

    @cached_property
    def _hub(self) -> HfApi:
        return HfApi(library_name="scl-hf")

    @cached_property
    def _uploads(self) -> dict[str, Future[Any]]:
        """By the name of the checkpoint that they read."""
        return {}


def _warn_of_failure(job: Future[Any]) -> None:
    if error := job.exception():
        logger.warning("A checkpoint was not uploaded: %s", one_line(error))
