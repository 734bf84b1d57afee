"""Predict for images, graphs or particles in files."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

from scl_hf.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "scl predict MODEL INPUT... [--output_dir DIR] [--key value ...]"
    parser.epilog = "`scl predict MODEL --help` lists the keys of a model's task."
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    from scl_hf.report.text import printable
    from scl_hf.training.checkpoints import locate
    from scl_hf.training.hardware import default_device
    from scl_hf.training.recipe import build, convert_keys
    from scl_hf.training.trained import open_task

    task = open_task(arguments.model)
    if task is None:
        raise InputError(f"{arguments.model} has no task that predicts for files. For text, use `scl generate`.")
    words = vars(_parser(task.prediction_options).parse_intermixed_args(arguments.words))
    inputs = [str(Path(name).expanduser()) for name in words.pop("inputs")]
    output_dir = Path(words.pop("output_dir")).expanduser()
    given = {key: (value, "the command line") for key, value in words.items() if value is not None}
    settings = build(task.prediction_options, convert_keys(given, [task.prediction_options], Path(), "a key", ""))

    model, processor = task.open_model(locate(arguments.model))
    output_dir.mkdir(parents=True, exist_ok=True)
    for text in task.predict_files(model.to(default_device()).eval(), processor, inputs, output_dir, settings):
        print("\n".join(map(printable, text.split("\n"))), flush=True)


def _parser(options: type) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scl predict MODEL", allow_abbrev=False)
    parser.add_argument("inputs", nargs="+", metavar="INPUT")
    parser.add_argument("--output_dir", default="predictions", help="Default: %(default)s.")
    types = get_type_hints(options)
    for field in fields(options):
        kind, flag = types[field.name], f"--{field.name}"
        text = field.metadata.get("help", "").replace("%", "%%")
        if kind in (bool, bool | None):
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            listed = any(get_origin(part) is list for part in (kind, *get_args(kind)))
            default = "" if field.default is None or listed else f" Default: {field.default}."
            parser.add_argument(flag, nargs="+" if listed else None, help=text + default)
    return parser
