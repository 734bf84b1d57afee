"""The entry point: picks the command, and turns expected failures into one line."""

import argparse
import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import transformers

from scl_hf.cli import evaluate, export, generate, keyed, predict, push, report, train
from scl_hf.errors import EXPECTED, one_line

COMMANDS = {
    module.__name__.rpartition(".")[2]: module for module in (train, generate, predict, evaluate, report, export, push)
}


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:  # the process is ours. Searching the libraries' objects for garbage would cost it about a second.
        gc.freeze()
        atexit.register(gc.freeze)
    parser = argparse.ArgumentParser(prog="scl", description="Supervised consistency learning.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        own_help = module.add_arguments is keyed.add_arguments
        text: dict[str, Any] = {"help": module.__doc__, "description": module.__doc__}
        module.add_arguments(commands.add_parser(name, **text, add_help=not own_help, allow_abbrev=False))
    arguments = parser.parse_args(argv)
    _show_messages()
    try:
        COMMANDS[arguments.command].run(arguments)
    except EXPECTED as error:
        sys.exit(f"scl: {one_line(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _show_messages() -> None:
    logger = logging.getLogger("scl_hf")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO if os.environ.get("LOCAL_RANK", "0") == "0" else logging.ERROR)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit", module="PIL")  # we shrink or refuse such images
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
