"""Keeping out of the terminal what lm-eval says for each of 57 subjects, and its advice for other uses."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from tqdm import tqdm

_BARS = ("lm_eval.api.task.tqdm", "lm_eval.api.model.tqdm")
_LOGGERS = ("lm_eval.api.task", "lm_eval.models.huggingface")
_ADVICE = ("Custom kwargs can be passed", "`pretrained` model kwarg", "already-initialized model")


def _matters(record: logging.LogRecord) -> bool:
    return not any(advice in record.getMessage() for advice in _ADVICE)


@contextmanager
def without_chatter() -> Iterator[None]:
    with ExitStack() as stack:
        for bar in _BARS:
            stack.enter_context(patch(bar, partial(tqdm, disable=True)))
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(_matters)
            stack.callback(logger.removeFilter, _matters)
        yield
