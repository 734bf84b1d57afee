"""Running a recipe from start to finish."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from types import NoneType
from typing import Any

import yaml
from huggingface_hub import get_token
from transformers import set_seed
from transformers.trainer import TRAINER_STATE_NAME

from scl_hf.errors import InputError, one_line
from scl_hf.training.arguments import without_secrets
from scl_hf.training.keys import RENAMED
from scl_hf.training.main_process import entered_on_main_process, on_main_process
from scl_hf.training.output_folder import RECIPE, OutputFolder
from scl_hf.training.paths import without_credentials, without_home
from scl_hf.training.recipe import Recipe
from scl_hf.training.resuming import (
    EVALUATION_DATA,
    TRAINING_DATA,
    best_after,
    check_origins,
    identity_of,
    keep_splits,
    resume_point,
    resumed_identity,
)
from scl_hf.training.saving import ALL_RESULTS, CARD
from scl_hf.training.task import Setup
from scl_hf.training.trainer import trainer_class
from scl_hf.training.uploading import run_files

logger = logging.getLogger(__name__)

_OF_THE_MACHINE = ("local_rank", "use_cpu", "dataloader_pin_memory", "disable_tqdm")
_NOT_STORED = ("dry_run", "hub_token", "overwrite_output_dir", "resume_from_checkpoint")
_RESULT_FILES = (RECIPE, CARD, ALL_RESULTS, TRAINER_STATE_NAME)


def run_recipe(recipe: Recipe, show: Callable[[str], object] = logger.info) -> tuple[Any, dict[str, float]]:
    """Check the data and the output folder, then train, save, evaluate and push. Return the trainer and the results.

    The main process calls `show` with what a user wants to read.
    """
    args = recipe.args
    if args.push_to_hub and not (args.hub_token or get_token()):
        raise InputError("push_to_hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")
    folder, overwrite = OutputFolder(Path(str(args.output_dir))), recipe.run.overwrite_output_dir
    keep_splits(recipe.options, resumed_identity(folder, args.resume_from_checkpoint, overwrite))
    with args.main_process_first():
        setup = recipe.task.build(recipe.options, args)
    if setup.eval_dataset is None and (args.eval_on_start or args.eval_strategy != "no"):
        raise InputError("The recipe asks for evaluation, but there are no examples for it. Set eval_size above 0.")

    keys = resolved(recipe)
    circumstances = {
        "the number of processes": args.world_size,
        TRAINING_DATA: setup.fingerprint(setup.train_dataset),
        EVALUATION_DATA: None if setup.eval_dataset is None else setup.fingerprint(setup.eval_dataset),
    }
    identity = identity_of(keys, circumstances)
    with entered_on_main_process(args, folder.locked()):
        checkpoint = on_main_process(
            args, lambda: resume_point(folder, identity, args.resume_from_checkpoint, overwrite)
        )
        on_main_process(args, lambda: folder.check(_RESULT_FILES))
        trainer, origins = _make_trainer(recipe, setup)
        trainer.recipe_folder = folder

        def begin() -> None:
            check_origins(folder, origins)
            trainer.check_output_folder(checkpoint)
            if overwrite:
                folder.clear()
            comparable_after = best_after(folder, identity, checkpoint)
            folder.begin(checkpoint, finished=False, identity=identity, best_after=comparable_after)
            settled = keys | trainer.settings()  # with those that the recipe left to the model
            folder.write_text(RECIPE, yaml.safe_dump(without_credentials(without_home(settled)), allow_unicode=True))
            if checkpoint:
                logger.info("Resuming from %s.", checkpoint)

        on_main_process(args, begin)
        results = _train(trainer, setup, checkpoint, show if trainer.is_world_process_zero() else lambda text: None)
        on_main_process(args, lambda: _finish(trainer, folder, results))
        if args.push_to_hub and trainer.is_world_process_zero():
            _push(trainer, folder)
    return trainer, results


def _make_trainer(recipe: Recipe, setup: Setup) -> tuple[Any, list[object]]:
    """Also return the names of the models that it starts from."""
    set_seed(recipe.args.seed)  # a new model starts from random weights
    source, data = setup.load_model(), (setup.train_dataset, setup.eval_dataset, setup.processing_class)
    trainer = trainer_class(recipe.task)(
        source, recipe.args, None, *data, peft_config=recipe.peft.config(), task=recipe.task
    )
    names = recipe.values.get("dataset_name") or []
    trainer.dataset_names = [names] if isinstance(names, str) else names
    start = getattr(recipe.options, "model_name_or_path", None)
    return trainer, [start, source, getattr(trainer.scl_model.config, "backbone_name", None)]


def _train(trainer: Any, setup: Setup, checkpoint: Path | None, show: Callable[[str], object]) -> dict[str, float]:
    metrics = trainer.train(checkpoint and str(checkpoint)).metrics
    # Resumed from its last step, a run has measured no loss and no rate, and Trainer gives 0 for them.
    results = {name: value for name, value in metrics.items() if value or not name.startswith("train_")}
    trainer.save_model(_internal_call=True)
    if setup.eval_dataset is not None:
        first = trainer.state.log_history[0]
        if first["step"] == 0 and "eval_loss" in first:
            results["initial_eval_loss"] = first["eval_loss"]
        results |= trainer.evaluate()
        best = ", at the best checkpoint" if trainer.args.load_best_model_at_end else ""
        before = f"{results['initial_eval_loss']:.4f} before, " if "initial_eval_loss" in results else ""
        show(f"Held-out loss: {before}{results['eval_loss']:.4f} after training{best}.")
    for text in setup.after_training(trainer):  # on every rank, since each may hold only a part of the weights
        show(text)
    return results


def _finish(trainer: Any, folder: OutputFolder, results: dict[str, float]) -> None:
    trainer.save_metrics("all", results, combined=False)
    trainer.save_state()
    trainer.create_model_card()
    folder.facts["finished"] = True
    folder.save()


def _push(trainer: Any, folder: OutputFolder) -> None:
    try:
        trainer.start_upload(run_files(folder), "End of training").result()
    except Exception as error:
        again = f"scl push {shlex.quote(str(folder.path))} {trainer.hub_model_id}"
        raise InputError(f"The run is saved, but not uploaded: {one_line(error)} To try again: {again}") from error


def resolved(recipe: Recipe) -> dict[str, Any]:
    """Every key with the value in force. The result is itself a recipe."""
    plain = (str, int, float, list, NoneType)
    arguments = recipe.args.to_dict()
    # Dictionaries are taken as they were given: Trainer fills them with objects and with facts about this machine.
    values = {field.name: arguments[field.name] for field in fields(recipe.args) if field.name not in _OF_THE_MACHINE}
    values = {key: value for key, value in values.items() if isinstance(value, plain)}
    values |= asdict(recipe.run) | asdict(recipe.options) | asdict(recipe.peft)
    values |= {key: recipe.values.get(key) for key in values if key.endswith("_token")}  # `to_dict` masks these
    values |= {key: value for key, value in recipe.values.items() if isinstance(value, dict) or key in _OF_THE_MACHINE}
    return {key: value for key, value in without_secrets(values).items() if key not in (*RENAMED, *_NOT_STORED)}
