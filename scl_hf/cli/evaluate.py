"""Score a language model on MMLU, BBH, CRASS or any task of lm-eval."""

import argparse
from dataclasses import fields

from scl_hf.evaluation.options import BENCHMARKS, EvaluationOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or hub id: an SCL model, an adapter or a plain model")
    parser.add_argument(
        "--tasks",
        type=lambda text: text.replace(",", " ").split(),
        help=f"names with commas between them; default: {','.join(BENCHMARKS)}",
    )
    add_settings(parser)
    parser.add_argument("--num_fewshot", type=int, help="shots for lm-eval's own tasks; default: each task's")
    parser.add_argument("--include_path", help="a folder of your own lm-eval task files")
    parser.add_argument("--confirm_run_unsafe_code", action="store_true", help="let tasks run the model's code")


def add_settings(parser: argparse.ArgumentParser) -> None:
    """The options that the scripts in eval/ share."""
    parser.add_argument("--data_dir", help="a folder that holds mmlu/, bbh/ and crass/; default: the public sources")
    parser.add_argument("--output_dir", help="default: MODEL/_evaluation, or runs/evaluations/MODEL for a hub id")
    parser.add_argument("--limit", type=int, help="only the first so many questions of each subject or task")
    parser.add_argument("--denoising_steps", type=int, help="for generated answers; default: the model's")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on a GPU with it, else float32"
    )
    parser.add_argument("--batch_size", type=int, help=f"at most so many rows; default: {EvaluationOptions.batch_size}")
    parser.add_argument("--bbh_shots", type=int, help="default: 0, as in the paper; INSTRUCTEVAL uses 3")
    parser.add_argument("--crass_seed", type=int, help="shuffles CRASS's options; default: 0")


def options_of(arguments: argparse.Namespace) -> EvaluationOptions:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(EvaluationOptions)}
    return EvaluationOptions(**{name: value for name, value in given.items() if value is not None})


def run(arguments: argparse.Namespace) -> None:
    options = options_of(arguments)

    from scl_hf.evaluation.comparison import Comparison
    from scl_hf.evaluation.evaluator import Evaluator
    from scl_hf.evaluation.text import printable, table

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
