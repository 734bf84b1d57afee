"""Score a language model on your own test set or on lm-eval's tasks, and another model on its test data."""

import argparse

from scl_hf.cli import keyed

USAGE = """usage: scl evaluate MODEL [--key value ...]

MODEL is a folder or a hub id. The keys depend on its task, and `scl evaluate MODEL --help` lists them. A model that is
no language model also takes the data keys of its recipe, such as --dataset_name."""

add_arguments = keyed.add_arguments


def run(arguments: argparse.Namespace) -> None:
    from scl_hf.report.scoring import SplitScorer
    from scl_hf.training.keys import command_line_keys, describe

    task = keyed.task_of(arguments)
    scorer = task.scorer or SplitScorer()
    keyed.help_if_asked(arguments, lambda: f"{USAGE}\n\n{describe(scorer.options)}")
    for text in scorer.evaluate(task, arguments.name, command_line_keys(arguments.words)):
        print(text, flush=True)
