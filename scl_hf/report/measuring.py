"""Running the models of a report on what they have not been scored on."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from scl_hf.errors import EXPECTED, one_line
from scl_hf.report.held_out import measure
from scl_hf.report.runs import Run
from scl_hf.text import printable
from scl_hf.training.paths import without_home

logger = logging.getLogger(__name__)


def measure_runs(runs: Sequence[Run], limit: int) -> None:
    """Every model answers the test sets that any was scored on or, if there are none, held-out examples."""
    for run in runs:
        if run.recipe and run.folder:
            logger.info("Running %s on its held-out examples", printable(run.label))
            with _noting(run, "No held-out scores, hinted curves or curves by steps."):
                run.held_out = measure(run.folder, limit)

    # Where several have one, it is asked as the last run's, since the first may be a base model.
    test_sets = {r.questions_hash: (run, r) for run in runs for _, r in run.results if "settings" in r.protocol}
    for run, result in test_sets.values():
        for model in runs:
            if model.scorer and not _has(model, result.questions_hash):
                logger.info("Scoring %s on %s", printable(model.label), printable(result.benchmark))
                with _noting(model, f"No scores on {result.benchmark}."):
                    model.results.append((model.label, model.scorer.score_again(model, run, result)))
    if not test_sets:
        _answer_held_out(runs, limit)


def _answer_held_out(runs: Sequence[Run], limit: int) -> None:
    """A run answers only its own, since it may have trained on another's."""
    for run in (run for run in runs if run.held_out):
        questions = ""
        for model in [run, *(other for other in runs if other.is_base or not (other.folder and other.recipe))]:
            if model.scorer and not _has(model, questions) and (questions or model is run):
                logger.info("Answering held-out examples with %s", printable(model.label))
                with _noting(model, "No answers to held-out examples."):
                    result = model.scorer.score_held_out(model, run, limit)
                    if result and not _has(model, questions := result.questions_hash):
                        model.results.append((model.label, result))
                    if model is not run and model.recipe:
                        model.notes.append(f"It may have trained on what {run.label} held out.")


def _has(run: Run, questions_hash: str) -> bool:
    return any(result.questions_hash == questions_hash for _, result in run.results)


@contextmanager
def _noting(run: Run, missing: str) -> Iterator[None]:
    """The rest of a report needs neither this data nor these weights."""
    try:
        yield
    except EXPECTED as error:
        reason = one_line(error)
        if isinstance(error, OSError):
            reason += " If the recipe names its model or data by a relative path, run this where you trained."
        run.notes.append(f"{missing} {' '.join(map(without_home, reason.split()))}")
