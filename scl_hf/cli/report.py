"""Compare a run with its base model, or with other runs, on one HTML page."""

import argparse
from pathlib import Path

from scl_hf.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a folder of `scl train` or `scl evaluate`, or a model's folder or hub id. The first is the baseline; "
        "a fine-tuned language model alone is compared with its base model",
    )
    parser.add_argument("--output_dir", default="runs/report", help="default: %(default)s")
    parser.add_argument(
        "--limit",
        type=int,
        default=500,
        help="held-out examples to run each model on; 0 loads no model; default: %(default)s",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.limit < 0:
        raise InputError(f"--limit must be 0 or more, not {arguments.limit}.")

    from scl_hf.report.comparison import COLUMNS
    from scl_hf.report.page import write_report
    from scl_hf.text import printable, table

    report = write_report(arguments.runs, Path(arguments.output_dir).expanduser(), arguments.limit)
    for section in report.sections:
        print(printable(f"{section.title}: {section.facts}"))
        for label, prompt_format in section.prompt_formats.items():
            print(printable(f"{label} was prompted {prompt_format}."))
        rows = [(comparison.metric, *row) for comparison in section.comparisons for row in comparison.rows()]
        print(table(("metric", *COLUMNS), rows), end="\n\n")
    for title, (header, *cells) in report.tables:
        print(f"{printable(title)}:\n{table(header, cells)}", end="\n\n")
    for note in report.notes:
        print(printable(note))
    for word, subject, evidence in (verdict for section in report.sections for verdict in section.verdicts()):
        print(printable(f"{word}: {subject}. {evidence}"))
    print(f"Saved {printable(report.path)}")
