"""Keeping out of the terminal what lm-eval says for each of 57 subjects, and its advice for other uses."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module

from tqdm import tqdm

_WITH_BARS = ("lm_eval.api.task", "lm_eval.api.model")  # no argument switches theirs off
_LOGGERS = ("lm_eval.api.task", "lm_eval.models.huggingface")
_ADVICE = ("Custom kwargs can be passed", "`pretrained` model kwarg", "already-initialized model")


def _matters(record: logging.LogRecord) -> bool:
    return not any(advice in record.getMessage() for advice in _ADVICE)


@contextmanager
def quiet_lm_eval() -> Iterator[None]:
    with ExitStack() as stack:
        for names in (vars(import_module(module)) for module in _WITH_BARS):
            stack.callback(names.update, tqdm=names["tqdm"])
            names["tqdm"] = partial(tqdm, disable=True)
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(_matters)
            stack.callback(logger.removeFilter, _matters)
        yield
