"""The errors that commands show as one line, without a traceback."""


class InputError(ValueError):
    """A file, recipe or option cannot be used. The message says what is wrong, where, and what to do."""


class DivergenceError(FloatingPointError):
    """Training produced a number that is not finite."""
