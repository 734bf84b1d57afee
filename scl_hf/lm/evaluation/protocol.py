"""The functions that the task files name. Their keyword arguments come from lm-eval's `--metadata`."""

from collections.abc import Mapping, Sequence
from typing import Any

from datasets import Dataset

from scl_hf.lm.evaluation import questions


def mmlu(subject: str, data_dir: str | None = None, **_: Any) -> dict[str, Dataset]:
    return _splits(questions.mmlu(subject, data_dir))


def bbh(subject: str, data_dir: str | None = None, bbh_shots: int = 0, **_: Any) -> dict[str, Dataset]:
    return _splits(questions.bbh(subject, data_dir, bbh_shots))


def crass(data_dir: str | None = None, crass_seed: int = 0, **_: Any) -> dict[str, Dataset]:
    return _splits(questions.crass(data_dir, crass_seed), crass_seed=crass_seed)


def score(doc: Mapping[str, Any], replies: Sequence[str]) -> dict[str, float]:
    return {"acc": float(replies[0].strip().startswith(doc["gold"]))}


def _splits(task: questions.TaskQuestions, **facts: int) -> dict[str, Dataset]:
    """Each document carries the facts of the protocol, so that they also show in stock lm-eval's samples."""
    protocol = {"shots": len(task.shots), "shots_from": task.shots_from, **facts}
    shared = {"preamble": task.preamble, "scl_protocol": protocol}
    return {"test": Dataset.from_list([question._asdict() | shared for question in task.questions])}
