"""What the commands share whose `--key value` options depend on a task: train, evaluate and predict."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from scl_hf.training.registry import default_task, get_task

if TYPE_CHECKING:
    from scl_hf.training.task import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-h", "--help", action="store_true")  # in place of argparse's, which knows no keys
    parser.add_argument("name", nargs="?")
    parser.add_argument("words", nargs=argparse.REMAINDER)


def task_of(arguments: argparse.Namespace) -> "Task":
    from scl_hf.training.trained import open_task

    return open_task(arguments.name) if arguments.name else get_task(default_task())


def help_if_asked(arguments: argparse.Namespace, text: Callable[[], str]) -> None:
    if arguments.help or not arguments.name or {"-h", "--help"} & set(arguments.words):
        print(text())
        raise SystemExit(0 if arguments.help or arguments.name else 2)
