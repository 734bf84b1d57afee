"""Score a language model on MMLU, BBH, CRASS or any task of lm-eval, and another model on its test data."""

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING, get_args

from scl_hf.errors import InputError
from scl_hf.lm.evaluation.options import BENCHMARKS, EvaluationOptions
from scl_hf.training.hardware import FloatType

if TYPE_CHECKING:
    from scl_hf.training.task import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "scl evaluate MODEL [--key value ...]"
    parser.epilog = (
        "A model that is no language model takes --output_dir, --limit, --batch_size, several --denoising_steps, "
        "--split, its task's own keys, and the data keys of its recipe, such as --dataset_name."
    )
    parser.add_argument("model", help="a folder or hub id: an SCL model, an adapter or a plain model")
    parser.add_argument(
        "--tasks",
        type=lambda text: text.replace(",", " ").split(),
        help=f"names with commas between them; default: {','.join(BENCHMARKS)}",
    )
    add_settings(parser)
    parser.add_argument("--num_fewshot", type=int, help="shots for lm-eval's own tasks; default: each task's")
    parser.add_argument("--include_path", help="a folder of your own lm-eval task files")
    parser.add_argument(
        "--confirm_run_unsafe_code", action="store_true", default=None, help="let tasks run the model's code"
    )


def add_settings(parser: argparse.ArgumentParser) -> None:
    """The options that the scripts in eval/ share."""
    parser.add_argument("--data_dir", help="a folder that holds mmlu/, bbh/ and crass/; default: the public sources")
    parser.add_argument("--output_dir", help="default: MODEL/_evaluation, or runs/evaluations/MODEL for a hub id")
    parser.add_argument("--limit", type=int, help="only the first so many questions of each subject or task")
    parser.add_argument("--denoising_steps", type=int, nargs="+", help="for generated answers; default: the model's")
    parser.add_argument("--dtype", choices=get_args(FloatType), help="default: bfloat16 on a GPU with it, else float32")
    parser.add_argument("--batch_size", type=int, help=f"at most so many rows; default: {EvaluationOptions.batch_size}")
    parser.add_argument("--bbh_shots", type=int, help="default: 0, as in the paper; INSTRUCTEVAL uses 3")
    parser.add_argument("--crass_seed", type=int, help="shuffles CRASS's options; default: 0")


def options_of(arguments: argparse.Namespace) -> EvaluationOptions:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(EvaluationOptions)}
    if steps := given["denoising_steps"]:
        if len(steps) > 1:
            raise InputError("A language model takes one number of --denoising_steps at a time.")
        given["denoising_steps"] = steps[0]
    return EvaluationOptions(**{name: value for name, value in given.items() if value is not None})


def run(arguments: argparse.Namespace) -> None:
    from scl_hf.training.trained import open_task

    task = open_task(arguments.model)
    if task is None:
        _run_benchmarks(arguments)
    else:
        _run_task(task, arguments)


def _run_task(task: "Task", arguments: argparse.Namespace) -> None:
    from scl_hf.report.scoring import score_model
    from scl_hf.report.text import printable, table
    from scl_hf.training.recipe import command_line_keys

    flags = {field.name: getattr(arguments, field.name) for field in fields(EvaluationOptions)}
    flags["per_device_eval_batch_size"], output_dir = flags.pop("batch_size"), flags.pop("output_dir")
    given = {key: (value, "the command line") for key, value in flags.items() if value is not None}
    scores, path = score_model(task, arguments.model, given | command_line_keys(arguments.keys), output_dir)
    if path is not None:
        metrics = list(dict.fromkeys(metric for row in scores.values() for metric in row))
        rows = [(name, *(f"{row[key]:.5g}" if key in row else "" for key in metrics)) for name, row in scores.items()]
        print(f"{table(('', *metrics), rows)}\n\nSaved {printable(path)}")


def _run_benchmarks(arguments: argparse.Namespace) -> None:
    if arguments.keys and arguments.tasks and not arguments.keys[0].startswith("-"):
        raise InputError(f"Put commas between the tasks: --tasks {','.join([*arguments.tasks, arguments.keys[0]])}")
    if arguments.keys:
        raise InputError(f"{arguments.keys[0]} is no option for a language model. `scl evaluate --help` lists them.")
    options = options_of(arguments)

    from scl_hf.lm.evaluation.evaluator import Evaluator
    from scl_hf.report.comparison import Comparison
    from scl_hf.report.text import printable, table

    evaluator = Evaluator(arguments.model, options)
    rows = [
        (result.benchmark, metric, score, len(result.answers), result.protocol["shots"])
        for result in evaluator.run()
        for metric in result.metrics
        for _, score, *_ in Comparison.of_results([("", result)], metric).rows()
    ]
    if evaluator.processes.is_main_process:
        print(table(("benchmark", "metric", "score", "questions", "shots"), rows))
        print(f"\nSaved in {printable(evaluator.output_dir)}")
    evaluator.processes.destroy_process_group()
