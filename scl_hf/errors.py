"""The errors that commands show as one line, without a traceback."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from safetensors import SafetensorError


class InputError(ValueError):
    """A file, recipe or option cannot be used. The message says what is wrong, where, and what to do."""


class DivergenceError(FloatingPointError):
    """Training produced a number that is not finite."""


EXPECTED = (InputError, DivergenceError, ImportError, OSError, HfHubHTTPError, SafetensorError)
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require(module: str, extra: str) -> None:
    """Name the extra to install if `module` is missing."""
    if find_spec(module) is None:
        raise InputError(f'This needs {module}. Run: pip install "scl-hf[{extra}]" or, in a checkout, ".[{extra}]"')


@contextmanager
def explaining_failed_writes(folder: Path, draft: Path | None = None) -> Iterator[None]:
    """Name a full disk as the cause, whichever library ran into it while writing in `draft`, inside `folder`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        code = _error_code(error)
        if code is None and draft is not None and isinstance(error, RuntimeError):
            code = _error_of_appending(draft)  # `torch.save` keeps the system's error to itself
        if code not in _OUT_OF_SPACE:
            raise
        advice = "Free some space, or choose another output folder."
        raise InputError(f"Cannot write to {folder}: {os.strerror(code)}. {advice}") from error


def _error_code(error: BaseException) -> int | None:
    """The system's error number. Libraries written in Rust give it only in their message."""
    found = re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error))
    return int(found[1] or found[2]) if found else getattr(error, "errno", None)


def _error_of_appending(draft: Path) -> int | None:
    files = [path for path in draft.rglob("*") if path.is_file()]
    try:
        with max(files, key=os.path.getsize, default=draft / "probe").open("ab") as file:
            file.write(bytes(1 << 20))
    except OSError as error:
        return error.errno
    return None


def one_line(error: BaseException) -> str:
    """Transformers wraps the Hub's errors in several paragraphs, so look through to the cause."""
    if (code := _error_code(error)) in _OUT_OF_SPACE:
        return f"Cannot write {getattr(error, 'filename', None) or 'a file'}: {os.strerror(code)}. Free some space."
    if isinstance(error, SafetensorError):
        return f"The model's weights are damaged or incomplete ({error}). Copy or download them again."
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
