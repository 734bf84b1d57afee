"""Write a model or adapter as a stock model, for vLLM, llama.cpp and other servers."""

import argparse
from typing import get_args

from scl_hf.training.hardware import FloatType


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("out", help="a folder that holds no model")
    parser.add_argument(
        "--dtype",
        choices=get_args(FloatType),
        help="default: the model's own, and float32 for a merged adapter; less rounds the weights",
    )


def run(arguments: argparse.Namespace) -> None:
    from scl_hf.lm.export import export

    export(arguments.model, arguments.out, arguments.dtype)
    print(f"Saved in {arguments.out}")
