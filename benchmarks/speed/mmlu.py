"""5-shot MMLU with `scl evaluate` beside stock lm-eval at its best batch size, on the same task files.

Sharing the prefix divides the tokens of these subjects by 5.0, and those of all 57 by 5.2, so they do not flatter us.
"""

import argparse
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks.speed.inputs import located
from benchmarks.speed.measuring import DEVICE, Finding, Target, alone, now, peak_mib, show
from scl_hf.evaluation.catalog import TASK_FILES
from scl_hf.evaluation.chatter import without_chatter
from scl_hf.evaluation.evaluator import Evaluator
from scl_hf.evaluation.options import EvaluationOptions

TASKS = [f"scl_mmlu_{subject}" for subject in ("abstract_algebra", "high_school_biology", "sociology")]
DTYPE, BATCH_SIZES = ("float32", (2, 4, 8)) if DEVICE.type == "cpu" else ("bfloat16", (8, 16, 32))


class Timing(NamedTuple):
    loading: float
    answering: float
    peak_mib: float
    answers: dict[tuple[str, int], str]


def run(options: argparse.Namespace) -> Iterator[Finding]:
    if options.data_dir is None:
        print("\nMMLU is left out: it needs --data_dir.")
        return
    name = options.models[0]
    job = located(name, options.data_dir, options.scratch), str(options.data_dir), options.questions
    mine = alone(_warmed, None, *job)
    peers = {f"stock lm-eval, batch size {size}": alone(_warmed, size, *job) for size in BATCH_SIZES}
    show(
        f"{name}, {DTYPE}: {len(mine.answers)} questions of MMLU",
        ("side", "loading, s", "answering, s", "peak MiB", "answers unlike ours"),
        [
            (side, *(f"{x:.1f}" for x in each[:2]), f"{each.peak_mib:.0f}", len(mine.answers.items() - each[3].items()))
            for side, each in ({"scl evaluate": mine} | peers).items()
        ],
    )
    fastest = min(peer.answering for peer in peers.values())
    yield Target("5-shot MMLU", "speed over stock lm-eval", least=3), fastest / mine.answering


def _warmed(batch_size: int | None, model: str, data_dir: str, limit: int) -> Timing:
    for tasks, count in ((TASKS[:1], 1), (TASKS, limit)):
        timing = _stock(model, data_dir, tasks, count, batch_size) if batch_size else _ours(model, data_dir, tasks, count)
    return timing


def _ours(model: str, data_dir: str, tasks: list[str], limit: int) -> Timing:
    """With the default batch size and an empty cache. Hashing the model and saving the results are timed too."""
    with tempfile.TemporaryDirectory() as folder:
        start = now()
        options = EvaluationOptions(tasks=tasks, data_dir=data_dir, output_dir=folder, limit=limit, dtype=DTYPE)
        evaluator = Evaluator(model, options)
        loaded = now()
        answers = {(a.task, a.index): a.answer for result in evaluator.run() for a in result.answers}
        return Timing(loaded - start, now() - loaded, peak_mib(), answers)


@without_chatter()
def _stock(model: str, data_dir: str, tasks: list[str], limit: int, batch_size: int) -> Timing:
    """What `lm_eval --model hf` runs, less its index of other tasks and its survey of the environment."""
    start = now()
    task_dict = TaskManager(include_path=TASK_FILES, include_defaults=False, metadata={"data_dir": data_dir}).load(tasks)
    harness = HFLM(model, dtype=DTYPE, device=DEVICE.type, batch_size=batch_size)
    loaded = now()
    samples = lm_eval.evaluate(lm=harness, task_dict=task_dict, limit=limit, bootstrap_iters=0)["samples"]
    answers = {(task, sample["doc_id"]): sample["resps"][0][0] for task in samples for sample in samples[task]}
    return Timing(loaded - start, now() - loaded, peak_mib(), answers)
