"""Train from a recipe."""

import argparse
import textwrap
from dataclasses import fields

from scl_hf.training.shipped import shipped_recipes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("recipe", nargs="?")
    parser.add_argument("overrides", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> None:
    from scl_hf.training.recipe import load_recipe
    from scl_hf.training.run import run_recipe

    if arguments.help or not arguments.recipe or {"-h", "--help"} & set(arguments.overrides):
        print(_help())
        raise SystemExit(0 if arguments.help or arguments.recipe else 2)
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    if recipe.run.dry_run:
        if recipe.args.should_log:
            print(recipe.task.preview(recipe.options, recipe.args))
        return

    trainer, results = run_recipe(recipe)
    # Every rank predicts, since each may hold only a part of the weights.
    samples = list(recipe.task.showcase(trainer.model.eval(), trainer.processing_class, recipe.options))
    if trainer.is_world_process_zero():
        if "eval_loss" in results:
            before = f"{results['initial_eval_loss']:.4f} before, " if "initial_eval_loss" in results else ""
            print(f"\nHeld-out loss: {before}{results['eval_loss']:.4f} after training.")
        for sample in samples:
            print(f"\n{sample}")
        print(f"\nSaved in {recipe.args.output_dir}")
    trainer.accelerator.end_training()


def _help() -> str:
    from transformers import TrainingArguments

    from scl_hf.training.arguments import SCLTrainingArguments
    from scl_hf.training.recipe import PeftOptions, RunOptions
    from scl_hf.training.registry import installed_tasks
    from scl_hf.training.task import Task

    def names(*groups: type) -> list[str]:
        return [field.name for group in groups for field in fields(group)]

    def own_keys(task: Task) -> list[str]:
        return [key for key in names(task.options, task.arguments_class()) if key not in names(SCLTrainingArguments)]

    stock = names(TrainingArguments)
    sections = {
        "Shipped recipes": list(shipped_recipes()),
        "Keys of every recipe": [
            key for key in names(RunOptions, SCLTrainingArguments, PeftOptions) if key not in stock
        ],
        **{f"Keys of the task {name}": own_keys(task) for name, task in installed_tasks().items()},
        "Keys of TrainingArguments": stock,
    }
    listing = [
        f"{title}:\n{textwrap.indent(textwrap.fill(', '.join(keys), 100), '  ')}" for title, keys in sections.items()
    ]
    usage = "usage: scl train RECIPE [--key value ...]\n\nRECIPE is a YAML file or the name of a shipped recipe."
    return "\n\n".join([usage, *listing])
