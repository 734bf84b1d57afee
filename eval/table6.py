"""Score your base, fine-tuned and SCL models, and print the scores beside the paper's Table 6."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace

from transformers.utils import cached_file, find_adapter_config_file

from scl_hf.errors import InputError
from scl_hf.lm.evaluation.options import EvaluationOptions
from scl_hf.report.comparison import COLUMNS, Comparison
from scl_hf.report.results import Result
from scl_hf.text import table
from scl_hf.training.checkpoints import locate
from scl_hf.training.keys import command_line_keys, describe, parse_options

# Quoted from the paper, for Llama-2-7B. In this order, each row is compared with plain fine-tuning.
PAPER = {
    "fine_tuned": {"mmlu": 46.22, "crass": 58.29, "bbh": 33.38},
    "base": {"mmlu": 41.90, "crass": 37.59, "bbh": 32.93},
    "scl": {"mmlu": 47.10, "crass": 59.48, "bbh": 34.75},
}


def score(arguments: argparse.Namespace, options: EvaluationOptions) -> dict[str, dict[str, Result]]:
    from scl_hf.lm.evaluation.evaluator import Evaluator

    models = {row: locate(name) for row in PAPER if (name := getattr(arguments, row))}
    if not models:
        raise InputError("Give at least one of --base, --fine_tuned and --scl.")
    for name in models.values():  # a mistyped name must not wait for hours of work on the others
        if not (find_adapter_config_file(name) or cached_file(name, "config.json")):
            raise InputError(f"{name} has no config.json. Give a model's folder or its id on the Hub.")
    results = {}
    for row, name in reversed(models.items()):  # the SCL model first, since only it may refuse an option
        settings = options if row == "scl" else replace(options, denoising_steps=None)
        results[row] = {result.benchmark: result for result in Evaluator(name, settings).run()}
    return {row: results[row] for row in models}


def main(tasks: Sequence[str] = ("mmlu", "crass", "bbh"), argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=describe(EvaluationOptions),
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    for row in PAPER:
        parser.add_argument(f"--{row}", metavar="MODEL", help="a folder or hub id")
    arguments, words = parser.parse_known_args(argv)
    try:
        options = parse_options(EvaluationOptions, command_line_keys(words))
        results = score(arguments, replace(options, tasks=list(tasks)))
    except (InputError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    if not all(results.values()):  # only the main process has any
        return
    for task in tasks:
        answered = [(row, found[task]) for row, found in results.items()]
        rows = [(*cells, f"{PAPER[cells[0]][task]:.2f}%") for cells in Comparison.of_results(answered, "acc").rows()]
        print(f"\n{task}, {len(answered[0][1].answers):,} questions\n{table((*COLUMNS, 'paper, 7B'), rows)}")
    print("\nThe last column is quoted from the paper, for Llama-2-7B on all questions. It is not reproduced here.")


if __name__ == "__main__":
    main()
