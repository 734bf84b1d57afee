"""The stage that `train_drafter` adds to a fine-tune: the recipe `drafter`, on the saved model and the same data."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from scl_hf.compat.launch_state import without_sharding
from scl_hf.data import DataOptions
from scl_hf.drafter import FOLDER
from scl_hf.drafter.obstacles import obstacle_in_model
from scl_hf.errors import InputError
from scl_hf.lm.data import TextOptions
from scl_hf.lm.drafting.task import DrafterTask
from scl_hf.lm.drafting.trainer import DrafterTrainingArguments
from scl_hf.lm.options import CausalLMOptions, LoadingOptions
from scl_hf.training.keys import build, convert_keys, given_at
from scl_hf.training.main_process import on_main_process
from scl_hf.training.output_folder import OutputFolder
from scl_hf.training.recipe import PeftOptions, Recipe, RunOptions
from scl_hf.training.run import run_recipe

EXAMPLES_A_STEP = 8
SHARED_ARGUMENTS = ("seed", "data_seed", "bf16", "disable_tqdm", "ddp_timeout", "save_on_each_node")


def stage_keys(options: CausalLMOptions, args: Any) -> dict[str, Any]:
    """The stage's recipe. Called before the fine-tune too, so that a mistake does not wait until after it."""
    output = Path(args.output_dir, FOLDER)
    if output.exists() and any(output.iterdir()) and not OutputFolder(output).files:
        raise InputError(f"train_drafter would write into {output}, which holds other files. Move them.")
    given = given_at(options.drafter_kwargs or {}, "drafter_kwargs")
    advice = "`scl train --help` lists those of the task drafter."
    chosen = convert_keys(given, [DrafterTrainingArguments], Path(), "a key of a drafter", advice)
    keys = {
        **{field.name: getattr(options, field.name) for field in fields(DataOptions)},
        **{name: getattr(args, name) for name in (*(field.name for field in fields(TextOptions)), *SHARED_ARGUMENTS)},
        "model_name_or_path": str(args.output_dir),
        "trust_remote_code": options.trust_remote_code,
        "use_cpu": args.device.type == "cpu",
        "per_device_train_batch_size": max(1, EXAMPLES_A_STEP // args.world_size),
        "save_strategy": "no" if args.save_strategy == "no" else "steps",
        **chosen,
        "output_dir": str(output),
    }
    with without_sharding():
        build(DrafterTrainingArguments, keys)
    return keys


def train_drafter(keys: dict[str, Any], trainer: Any) -> Iterator[str]:
    """Each rank loads the whole saved model, so the stage runs under DDP however the fine-tune was sharded."""
    if reason := obstacle_in_model(trainer.scl_model.backbone):
        yield f"No drafter is trained for this model: {reason}."
        return

    def begin() -> bool:
        folder, stage = trainer.output_folder, OutputFolder(Path(keys["output_dir"]))
        same_model = folder.facts.get("drafter_after") == trainer.state.global_step
        folder.facts["drafter_after"] = trainer.state.global_step
        folder.add_stage(FOLDER)
        return bool(same_model and stage.last_checkpoint() and not stage.facts.get("finished"))

    run = RunOptions(task="drafter", overwrite_output_dir=not on_main_process(trainer.args, begin))
    trainer.model.zero_grad()
    getattr(trainer.optimizer, "state", {}).clear()  # its memory is the largest part, and is needed no more
    texts: list[str] = []
    with without_sharding():
        options, args = build(LoadingOptions, keys), build(DrafterTrainingArguments, keys)
        run_recipe(Recipe(keys, run, DrafterTask(), options, PeftOptions(), args), texts.append)
    yield from texts[-1:]
