"""The errors that commands show as one line, without a traceback."""

from importlib.util import find_spec

from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from safetensors import SafetensorError


class InputError(ValueError):
    """A file, recipe or option cannot be used. The message says what is wrong, where, and what to do."""


class DivergenceError(FloatingPointError):
    """Training produced a number that is not finite."""


EXPECTED = (InputError, DivergenceError, ImportError, OSError, HfHubHTTPError, SafetensorError)


def require(module: str, extra: str) -> None:
    """Name the extra to install if `module` is missing."""
    if find_spec(module) is None:
        raise InputError(f'This needs {module}. Run: pip install "scl-hf[{extra}]" or, in a checkout, ".[{extra}]"')


def one_line(error: BaseException) -> str:
    """Transformers wraps the Hub's errors in several paragraphs, so look through to the cause."""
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
