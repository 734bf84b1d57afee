"""5-shot MMLU with `scl evaluate` beside stock lm-eval at its best batch size, on the same task files.

Sharing the prefix divides the tokens of these subjects by 5.0, and those of all 57 by 5.2, so they do not flatter us.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks.measuring import BF16, DEVICE, Finding, Target, alone, now, peak_mib, show
from benchmarks.speed.inputs import located
from scl_hf.compat.lm_eval_output import quiet_lm_eval
from scl_hf.lm.evaluation.catalog import TASK_FILES
from scl_hf.lm.evaluation.evaluator import Evaluator
from scl_hf.lm.evaluation.options import EvaluationOptions

TASKS = [f"scl_mmlu_{subject}" for subject in ("abstract_algebra", "high_school_biology", "sociology")]
DTYPES = ["float32"] * (DEVICE.type == "cpu" or not BF16) + ["bfloat16"] * BF16  # our default comes first
BATCH_SIZES = (2, 4, 8) if DEVICE.type == "cpu" else (8, 16, 32)


class Job(NamedTuple):
    model: str
    data_dir: str
    dtype: str
    limit: int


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
    for dtype in DTYPES:
        job = Job(located(name, options.data_dir, options.scratch), str(options.data_dir), dtype, options.questions)
        mine = alone(_warmed, _ours, job)
        peers = {
            f"stock lm-eval, batch size {size}": alone(_warmed, partial(_stock, size), job) for size in BATCH_SIZES
        }
        show(
            f"{name}, {dtype}: {len(mine.answers)} questions of MMLU",
            ("side", "loading, s", "answering, s", "peak MiB", "answers unlike ours"),
            [
                (side, f"{loading:.1f}", f"{answering:.1f}", f"{peak:.0f}", len(mine.answers.items() - answers.items()))
                for side, (loading, answering, peak, answers) in ({"scl evaluate": mine} | peers).items()
            ],
        )
        fastest = min(peer.answering for peer in peers.values())
        yield Target("5-shot MMLU", "speed over stock lm-eval", least=3), fastest / mine.answering


def _warmed(side: Callable[[Job, list[str]], Timing], job: Job) -> Timing:
    side(job._replace(limit=1), TASKS[:1])
    return side(job, TASKS)


def _ours(job: Job, tasks: list[str]) -> Timing:
    """With the default batch size and an empty cache. Hashing the model and saving the results are timed too."""
    model, data_dir, dtype, limit = job
    with tempfile.TemporaryDirectory() as folder:
        start = now()
        options = EvaluationOptions(tasks=tasks, data_dir=data_dir, output_dir=folder, limit=limit, dtype=dtype)
        evaluator = Evaluator(model, options)
        loaded = now()
        answers = {(a.task, a.index): a.answer for result in evaluator.run() for a in result.answers}
        return Timing(loaded - start, now() - loaded, peak_mib(), answers)


@quiet_lm_eval()
def _stock(batch_size: int, job: Job, tasks: list[str]) -> Timing:
    """What `lm_eval --model hf` runs, less its index of other tasks and its survey of the environment."""
    model, data_dir, dtype, limit = job
    start = now()
    manager = TaskManager(include_path=TASK_FILES, include_defaults=False, metadata={"data_dir": data_dir})
    task_dict = manager.load(tasks)
    harness = HFLM(model, dtype=dtype, device=DEVICE.type, batch_size=batch_size)
    loaded = now()
    samples = lm_eval.evaluate(lm=harness, task_dict=task_dict, limit=limit, bootstrap_iters=0)["samples"]
    answers = {(task, sample["doc_id"]): sample["resps"][0][0] for task in samples for sample in samples[task]}
    return Timing(loaded - start, now() - loaded, peak_mib(), answers)
