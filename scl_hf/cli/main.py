"""The entry point: picks the command, and turns expected failures into one line."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

import transformers
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from safetensors import SafetensorError

from scl_hf.cli import evaluate, export, generate, predict, report, train
from scl_hf.errors import DivergenceError, InputError

COMMANDS = {
    module.__name__.rpartition(".")[2]: module for module in (train, generate, predict, evaluate, report, export)
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="scl", description="Supervised consistency learning.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(
                name, help=module.__doc__, description=module.__doc__, add_help=name != "train", allow_abbrev=False
            )
        )
    arguments, keys = parser.parse_known_args(argv)
    arguments.keys = keys
    if keys and arguments.command != "evaluate":  # whose other keys depend on the model
        parser.error(f"unrecognized arguments: {' '.join(keys)}")
    _show_messages()
    try:
        COMMANDS[arguments.command].run(arguments)
    except (InputError, DivergenceError, ImportError, OSError, HfHubHTTPError) as error:
        sys.exit(f"scl: {_one_line(error)}")
    except SafetensorError as error:
        sys.exit(f"scl: The model's weights are damaged or incomplete ({error}). Copy or download them again.")
    except KeyboardInterrupt:
        sys.exit(130)


def _show_messages() -> None:
    logger = logging.getLogger("scl_hf")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO if os.environ.get("LOCAL_RANK", "0") == "0" else logging.ERROR)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def _one_line(error: BaseException) -> str:
    """Transformers wraps the Hub's errors in several paragraphs, so look through to the cause."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, InputError | HfHubHTTPError):
        cause = cause.__cause__ or cause.__context__
    login = "run `hf auth login` or set HF_TOKEN"
    if isinstance(cause, GatedRepoError):
        return f"{cause.repo_id} is gated. Accept its licence on the Hub, then {login}."
    if isinstance(cause, RepositoryNotFoundError) and cause.repo_id:
        return f"{cause.repo_id} is neither a folder nor a repository that you can see. Check the name, or {login}."
    if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403):
        return f"The Hub refused {cause.response.request.url.path}. Check the name, and {login} with the right access."
    return str(error) if isinstance(error, InputError) else " ".join(str(error).split())
