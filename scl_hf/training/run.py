"""Running a recipe from start to finish."""

import logging
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from types import NoneType
from typing import Any

from huggingface_hub import get_token
from transformers import set_seed

from scl_hf.errors import InputError
from scl_hf.training.arguments import without_secrets
from scl_hf.training.keys import RENAMED
from scl_hf.training.output_folder import OutputFolder
from scl_hf.training.recipe import Recipe
from scl_hf.training.trainer import trainer_class

logger = logging.getLogger(__name__)

_OF_THE_MACHINE = ("local_rank", "use_cpu", "dataloader_pin_memory", "disable_tqdm")


def run_recipe(recipe: Recipe, show: Callable[[str], object] = logger.info) -> tuple[Any, dict[str, float]]:
    """Check the data and the output folder, then train, save, evaluate and push. Return the trainer and the results.

    The main process calls `show` with what a user wants to read.
    """
    task, args = recipe.task, recipe.args
    if args.push_to_hub and not (args.hub_token or get_token()):
        raise InputError("push_to_hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")
    with args.main_process_first():
        setup = task.build(recipe.options, args)
    train, held_out, processor = setup.train_dataset, setup.eval_dataset, setup.processing_class
    if held_out is None and (args.eval_on_start or args.eval_strategy != "no"):
        raise InputError("The recipe asks for evaluation, but there are no rows for it. Set eval_size above 0.")

    circumstances = {"the number of processes": args.world_size, "the hash of the data": setup.fingerprint(train)}
    folder = OutputFolder(Path(str(args.output_dir)), resolved(recipe), circumstances)
    checkpoint = _checkpoint(recipe, folder)
    if args.push_to_hub:
        folder.check_upload()
    set_seed(args.seed)  # a new model starts from random weights
    source = setup.load_model()
    peft = recipe.peft.config()
    trainer = trainer_class(task)(source, args, None, train, held_out, processor, peft_config=peft, task=task)
    start = getattr(recipe.options, "model_name_or_path", source)
    folder.check_origins(start, source, getattr(trainer.scl_model.config, "backbone_name", None))
    names = recipe.values.get("dataset_name") or []
    trainer.dataset_names = [names] if isinstance(names, str) else names

    trainer.accelerator.wait_for_everyone()  # every rank has judged the folder before it changes
    if args.should_save:
        folder.recipe |= trainer.settings()  # those that the recipe left to the model
        if recipe.run.overwrite_output_dir:
            folder.clear()
        folder.write(finished=False)
    trainer.accelerator.wait_for_everyone()
    if checkpoint and args.should_log:
        logger.info("Resuming from %s.", checkpoint)

    results: dict[str, float] = trainer.train(checkpoint).metrics
    trainer.save_model(_internal_call=True)
    if held_out is not None:
        first = trainer.state.log_history[0]
        if first["step"] == 0 and "eval_loss" in first:
            results["initial_eval_loss"] = first["eval_loss"]
        results |= trainer.evaluate()
        before = f"{results['initial_eval_loss']:.4f} before, " if "initial_eval_loss" in results else ""
        if trainer.is_world_process_zero():
            show(f"Held-out loss: {before}{results['eval_loss']:.4f} after training.")
    for text in setup.after_training(trainer):  # on every rank, since each may hold only a part of the weights
        if trainer.is_world_process_zero():
            show(text)
    if args.should_save:
        trainer.save_metrics("all", results, combined=False)
        trainer.save_state()
        trainer.create_model_card()
        folder.write(finished=True)
    if args.push_to_hub:
        trainer.push_to_hub()
    return trainer, results


def _checkpoint(recipe: Recipe, folder: OutputFolder) -> str | None:
    asked = recipe.args.resume_from_checkpoint
    if asked is None or asked.lower() in ("true", "false"):
        found = None if recipe.run.overwrite_output_dir else folder.resume_point()
        return str(found) if found else None
    if recipe.run.overwrite_output_dir:
        raise InputError("Pass either --resume_from_checkpoint or --overwrite_output_dir, not both.")
    if not Path(asked, "trainer_state.json").exists():
        raise InputError(f"resume_from_checkpoint: {asked} is not a whole checkpoint. Give a checkpoint-N folder.")
    if Path(asked).resolve().parent != folder.path.resolve():
        folder.resume_point()  # asking to resume from elsewhere is not asking to overwrite what is here
    return str(asked)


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
    return {key: value for key, value in without_secrets(values).items() if key not in RENAMED}
