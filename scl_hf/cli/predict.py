"""Answer a file of prompts, or predict for images, graphs or particles in files."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from scl_hf.cli import keyed
from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.text import printable

USAGE = """usage: scl predict MODEL INPUT... [--key value ...]

MODEL is a folder or a hub id. The keys depend on its task, and `scl predict MODEL --help` lists them."""

add_arguments = keyed.add_arguments


@dataclass(kw_only=True)
class Destination:
    output_dir: str = option("predictions", "Where the predictions go.")


def run(arguments: argparse.Namespace) -> None:
    from scl_hf.data.outputs import predictions_in
    from scl_hf.training.checkpoints import locate
    from scl_hf.training.keys import build, convert_keys, describe, split_words

    task = keyed.task_of(arguments)
    predictor = task.predictor
    groups = (Destination, predictor.options) if predictor else (Destination,)
    keyed.help_if_asked(arguments, lambda: f"{USAGE}\n\n{describe(*groups)}")
    if predictor is None:
        raise InputError(f"The task of {arguments.name} has no predictor for files.")
    names, given = split_words(arguments.words, groups)
    values = convert_keys(given, groups, Path(), "an option for this model", "--help lists them.")
    if not names:
        raise InputError("Name the files to predict for: scl predict MODEL INPUT...")
    inputs, settings = [str(Path(name).expanduser()) for name in names], build(predictor.options, values)
    output_dir = Path(build(Destination, values).output_dir)

    model, processor = predictor.open_model(task, locate(arguments.name), settings)
    with predictions_in(output_dir) as outputs:
        for text in predictor.predict_files(model, processor, inputs, outputs, settings):
            print("\n".join(map(printable, outputs.shown(text).split("\n"))), flush=True)
