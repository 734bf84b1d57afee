"""5-shot MMLU with `scl evaluate` beside stock lm-eval, on the same task files: at its defaults, and tuned.

Sharing the prefix divides the tokens of the default subjects by 5.0, and those of all 57 by 5.2.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks.measuring import DEVICE, FORK, Finding, Target, alone, now, peak_mib, show
from benchmarks.speed.inputs import located
from scl_hf.compat.lm_eval_output import quiet_lm_eval
from scl_hf.lm.evaluation.catalog import TASK_FILES
from scl_hf.lm.evaluation.evaluator import Evaluator
from scl_hf.lm.evaluation.options import EvaluationOptions

OURS, DEFAULTS = "scl evaluate", "stock lm-eval, defaults"


class Job(NamedTuple):
    model: str
    data_dir: str
    limit: int
    tasks: list[str]


class Timing(NamedTuple):
    dtype: str
    loading: float
    answering: float
    peak_mib: float
    answers: dict[tuple[str, int], str]

    @property
    def per_question(self) -> float:
        return self.answering / len(self.answers)


def run(options: argparse.Namespace) -> Iterator[Finding]:
    if options.data_dir is None:
        print("\nMMLU is left out: it needs --data_dir.")
        return
    name = options.models[0]
    tasks = [f"scl_mmlu_{subject}" for subject in options.subjects]
    job = Job(located(name, options.data_dir, options.scratch), str(options.data_dir), options.questions, tasks)
    ours = alone(_warmed, _ours, job, context=FORK)
    tuned = {f"stock lm-eval, batch size {size}": partial(_stock, ours.dtype, size) for size in options.batch_sizes}
    results = {OURS: ours} | {side: alone(_warmed, stock, job, context=FORK) for side, stock in tuned.items()}
    fewer = job._replace(limit=options.default_questions or options.questions)
    results[DEFAULTS] = alone(_warmed, partial(_stock, "auto", 1), fewer, context=FORK)
    leads = {side: each.per_question / ours.per_question for side, each in results.items()}
    show(
        f"{name}: MMLU",
        (
            "side",
            "dtype",
            "questions",
            "loading, s",
            "s per question",
            "our speed over it",
            "peak MiB",
            "other answers",
        ),
        [
            (
                *(side, each.dtype, len(each.answers), f"{each.loading:.1f}", f"{each.per_question:.3f}"),
                *(f"{leads[side]:.2f}", f"{each.peak_mib:.0f}", len(each.answers.items() - ours.answers.items())),
            )
            for side, each in results.items()
        ],
    )
    yield Target("5-shot MMLU", "speed over stock lm-eval's defaults", least=3), leads[DEFAULTS]
    yield Target("5-shot MMLU", "the same in our dtype, at its best batch size", least=3), min(map(leads.get, tuned))


def _warmed(side: Callable[[Job], Timing], job: Job) -> Timing:
    side(job._replace(limit=1, tasks=job.tasks[:1]))
    return side(job)


def _ours(job: Job) -> Timing:
    """With the defaults and an empty cache. Hashing the model and saving the results are timed too."""
    model, data_dir, limit, tasks = job
    with tempfile.TemporaryDirectory() as folder:
        start = now()
        options = EvaluationOptions(tasks=tasks, data_dir=data_dir, output_dir=folder, limit=limit)
        evaluator = Evaluator(model, options)
        loaded = now()
        answers = {(a.task, a.index): a.answer for result in evaluator.run() for a in result.answers}
        return Timing(evaluator.provenance.dtype, loaded - start, now() - loaded, peak_mib(), answers)


@quiet_lm_eval()
def _stock(dtype: str, batch_size: int, job: Job) -> Timing:
    """What `lm_eval --model hf` runs, less its index of other tasks and its survey of the environment."""
    model, data_dir, limit, tasks = job
    start = now()
    manager = TaskManager(include_path=TASK_FILES, include_defaults=False, metadata={"data_dir": data_dir})
    task_dict = manager.load(tasks)
    harness = HFLM(model, dtype=dtype, device=DEVICE.type, batch_size=batch_size)
    loaded = now()
    samples = lm_eval.evaluate(lm=harness, task_dict=task_dict, limit=limit, bootstrap_iters=0)["samples"]
    answers = {(task, sample["doc_id"]): sample["resps"][0][0] for task in samples for sample in samples[task]}
    dtype = str(harness.model.dtype).removeprefix("torch.")
    return Timing(dtype, loaded - start, now() - loaded, peak_mib(), answers)
