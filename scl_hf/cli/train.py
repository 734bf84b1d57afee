"""Train from a recipe."""

import argparse
import textwrap
from dataclasses import fields

from scl_hf.cli import keyed
from scl_hf.training.shipped import shipped_recipes

USAGE = "usage: scl train RECIPE [--key value ...]\n\nRECIPE is a YAML file or the name of a shipped recipe."

add_arguments = keyed.add_arguments


def run(arguments: argparse.Namespace) -> None:
    from scl_hf.training.recipe import load_recipe
    from scl_hf.training.run import run_recipe

    keyed.help_if_asked(arguments, _help)
    recipe = load_recipe(arguments.name, arguments.words)
    if recipe.run.dry_run:
        if recipe.args.should_log:
            print(recipe.task.preview(recipe.options, recipe.args))
        return

    trainer, _ = run_recipe(recipe, show=lambda text: print(f"\n{text}", flush=True))
    if trainer.is_world_process_zero():
        print(f"\nSaved in {recipe.args.output_dir}")
    trainer.accelerator.end_training()


def _help() -> str:
    from transformers import TrainingArguments

    from scl_hf.training.arguments import ObjectiveArguments
    from scl_hf.training.recipe import PeftOptions, RunOptions
    from scl_hf.training.registry import installed_tasks

    def names(*groups: type, but: type = TrainingArguments) -> list[str]:
        known = {field.name for field in fields(but)}
        return [field.name for group in groups for field in fields(group) if field.name not in known]

    def shared(kind: type) -> type:
        return ObjectiveArguments if issubclass(kind, ObjectiveArguments) else TrainingArguments

    sections = {
        "Shipped recipes": list(shipped_recipes()),
        "Keys of every recipe": names(RunOptions, PeftOptions),
        "Keys of SCL": names(ObjectiveArguments),
        **{
            f"Keys of the task {name}": names(task.options, task.arguments_class, but=shared(task.arguments_class))
            for name, task in installed_tasks().items()
        },
        "Keys of TrainingArguments": [field.name for field in fields(TrainingArguments)],
    }
    listing = [
        f"{title}:\n{textwrap.indent(textwrap.fill(', '.join(keys), 100), '  ')}" for title, keys in sections.items()
    ]
    return "\n\n".join([USAGE, *listing])
