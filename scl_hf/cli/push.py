"""Upload a finished run to the Hub: the files that it wrote, without its checkpoints."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="the output_dir of a run")
    parser.add_argument("repo_id", help="such as you/your-model")
    parser.add_argument("--private", action="store_true", default=None, help="make a new repository private")
    parser.add_argument(
        "--include", nargs="+", default=[], metavar="FILE", help="also upload these files of yours, or that you edited"
    )


def run(arguments: argparse.Namespace) -> None:
    from scl_hf.training.uploading import push_run

    folder = Path(arguments.run).expanduser()
    print(f"Uploaded to {push_run(folder, arguments.repo_id, arguments.include, arguments.private)}")
