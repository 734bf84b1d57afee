"""One model's result on one benchmark or test set, and how it is stored."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from scl_hf.data.hashing import hash_file, hash_values
from scl_hf.data.record import IN_MODEL
from scl_hf.errors import InputError
from scl_hf.report.intervals import Sample

FORMAT_VERSION = 2  # only adds fields, whose defaults suit format 1
SUMMARY, ANSWERS = "results.json", "answers.jsonl"


@dataclass(frozen=True, kw_only=True)
class Answer:
    task: str
    index: int  # of the example, which may hold several questions
    question: str
    gold: str
    answer: Any  # generated text, or log-likelihoods
    scores: dict[str, float]  # of the metrics that apply to this question
    weights: dict[str, float] = field(default_factory=dict)  # where a metric's is not 1, such as a count of tokens


@dataclass(frozen=True, kw_only=True)
class Metric:
    value: float
    higher_is_better: bool | None
    by_task: dict[str, float]
    description: str = ""


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Which model answered, and how."""

    model: str
    model_hash: str
    weight_files_hash: str | None
    denoising_steps: int
    dtype: str
    prompt_format: str = ""


@dataclass(frozen=True, kw_only=True)
class Result:
    benchmark: str
    provenance: Provenance
    protocol: dict[str, Any]  # a user's test set has a `summary`, and the `settings` that score a model on it
    questions_hash: str  # of every prompt and gold answer: results that share it can be paired
    first_prompt: str
    metrics: dict[str, Metric]  # the most telling first
    answers: list[Answer]

    @property
    def folder_name(self) -> str:
        """Differs with the model and with the questions, so that no result replaces another."""
        name = "".join(character if character.isalnum() else "_" for character in self.benchmark)
        return f"{name}-{self.provenance.model_hash[:12]}-{self.questions_hash[:8]}"

    def sample(self, metric: str) -> Sample | None:
        """The metric's value for each example, if it is their mean over questions or over tasks."""
        examples = defaultdict(list)  # the questions of one example are not independent, so they count as one item
        for answer in self.answers:
            if metric in answer.scores:
                examples[answer.task, answer.index].append((answer.scores[metric], answer.weights.get(metric, 1)))
        if not examples:
            return None
        weights = np.array([sum(weight for _, weight in scores) for scores in examples.values()], dtype=float)
        values = np.array([sum(value * weight for value, weight in scores) for scores in examples.values()]) / weights
        of_shares = all(value in (0, 1) for scores in examples.values() for value, _ in scores)
        sizes = Counter(task for task, _ in examples)
        by_task = np.array([1 / sizes[task] for task, _ in examples])
        samples = Sample(values, None if (weights == 1).all() else weights, of_shares), Sample(values, by_task)
        return next((s for s in samples if np.isclose(s.mean, self.metrics[metric].value, 1e-9, 1e-12)), None)

    def save(self, output_dir: Path) -> Path:
        folder = output_dir / self.folder_name
        folder.mkdir(parents=True, exist_ok=True)
        summary = {"format_version": FORMAT_VERSION, **asdict(replace(self, answers=[])), "answers": len(self.answers)}
        lines = (json.dumps(asdict(answer), default=str) + "\n" for answer in self.answers)
        for name, text in {ANSWERS: "".join(lines), SUMMARY: json.dumps(summary, indent=2)}.items():
            (folder / f"{name}.part").write_text(text, encoding="utf-8")
            (folder / f"{name}.part").replace(folder / name)
        return folder

    @classmethod
    def load(cls, folder: Path) -> "Result":
        try:
            summary = json.loads((folder / SUMMARY).read_bytes())
            if summary.pop("format_version") > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a newer scl-hf. Upgrade scl-hf.")
            answers = [Answer(**json.loads(line)) for line in (folder / ANSWERS).read_bytes().splitlines()]
            if len(answers) != summary["answers"]:
                raise ValueError(f"{ANSWERS} has {len(answers)} of {summary['answers']} answers")
            metrics = {name: Metric(**values) for name, values in summary["metrics"].items()}
            provenance = Provenance(**summary["provenance"])
            return cls(**summary | {"provenance": provenance, "metrics": metrics, "answers": answers})
        except InputError:
            raise
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{folder} holds a damaged result ({error}). Run `scl evaluate` again.") from error


def weight_files_hash(folder: Path) -> str | None:
    """Shows, without loading a model, whether its folder has been trained again."""
    files = sorted(folder.glob("*.safetensors"))
    return hash_values([hash_file(str(path)) for path in files]) if files else None


def default_output_dir(model: str) -> Path:
    return Path(model, IN_MODEL) if Path(model).is_dir() else Path("runs/evaluations", model.replace("/", "--"))


def make_output_dir(model: str, asked: str | None) -> Path:
    folder = Path(asked or default_output_dir(model)).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Pass --output_dir.") from error
    return folder


def results_in(folder: Path) -> list[Result]:
    """The results in an output folder, or the one that `folder` is."""
    found = [path.parent for pattern in (ANSWERS, f"*/{ANSWERS}") for path in sorted(folder.glob(pattern))]
    return [Result.load(path) for path in found if (path / SUMMARY).exists()]
