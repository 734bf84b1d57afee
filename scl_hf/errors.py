"""The errors that commands show as one line, without a traceback."""

from importlib.util import find_spec


class InputError(ValueError):
    """A file, recipe or option cannot be used. The message says what is wrong, where, and what to do."""


class DivergenceError(FloatingPointError):
    """Training produced a number that is not finite."""


def require(module: str, extra: str) -> None:
    """Name the extra to install if `module` is missing."""
    if find_spec(module) is None:
        raise InputError(f'This needs {module}. In the checkout, run: pip install ".[{extra}]"')
