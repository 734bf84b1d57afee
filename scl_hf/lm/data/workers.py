"""Converting batches in several processes, in order."""

import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

from scl_hf.data import Row
from scl_hf.lm.data.conversion import Converter
from scl_hf.lm.data.examples import TokenSequence
from scl_hf.lm.data.report import Report

Converted = tuple[list[TokenSequence], Report]

_converter: Converter


def _start(converter: Converter) -> None:
    global _converter
    _converter = converter


def _convert(batch: list[Row]) -> Converted:
    return _converter(batch)


def convert_all(converter: Converter, batches: Iterable[list[Row]], processes: int) -> Iterator[Converted]:
    processes = min(processes, os.cpu_count() or 1)  # the recipe may come from a larger machine
    # Any other start method would run the user's script again in each worker.
    if processes <= 1 or "fork" not in multiprocessing.get_all_start_methods():
        yield from map(converter, batches)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (converter,)) as pool:
        # `pool.map` would read the whole input into memory first.
        pending: deque[Future[Converted]] = deque()
        for batch in batches:
            pending.append(pool.submit(_convert, batch))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
