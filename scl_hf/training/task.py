"""What the trainer and the commands need from a task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers import AutoModel, default_data_collator

from scl_hf.core import T
from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.training.config import settings_of
from scl_hf.training.diagnostics import diagnose
from scl_hf.training.model import SCLModel

if TYPE_CHECKING:
    from scl_hf.training.arguments import SCLTrainingArguments
    from scl_hf.training.trainer import SCLTrainer

Scores = dict[str, dict[str, float]]
"""A table: the name of each row, such as "5 steps", with its metrics."""


class LoggedPlot(NamedTuple):
    """A plot for `scl report`, of values in the trainer's log."""

    name: str
    title: str
    caption: str
    lines: Mapping[str, str]  # label -> the log's key; each run has a panel


@dataclass
class NoOptions:
    pass


@dataclass(kw_only=True)
class ScoringOptions:
    """The keys of `scl evaluate`, besides those of the model's recipe."""

    split: str = option("test", "test or validation.")
    limit: int | None = option(None, "Only the first so many examples.")
    denoising_steps: list[int] | None = option(None, "A row for each number of steps. Unset: the model's.")

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise InputError(f"--limit must be 1 or more, not {self.limit}.")
        _check_steps(*self.denoising_steps or [])


@dataclass(kw_only=True)
class PredictionOptions:
    """The keys of `scl predict`."""

    denoising_steps: int | None = option(None, "Unset: the model's.")

    def __post_init__(self) -> None:
        _check_steps(self.denoising_steps)


def _check_steps(*counts: int | None) -> None:
    if any(steps is not None and not 1 <= steps <= T for steps in counts):
        raise InputError(f"--denoising_steps must be from 1 to {T}.")


class Task(Protocol):
    """Subclass this and override what differs. Only `scl train` needs `load_data` and `load_model`."""

    options: type = NoOptions  # a dataclass of the task's own recipe keys
    scoring_options: type = ScoringOptions  # subclass these two to add keys
    prediction_options: type = PredictionOptions
    unit: str = "examples"  # the total whose rate is logged
    plots: Sequence[LoggedPlot] = ()

    def load_processor(self, options: Any) -> Any:
        """The tokenizer or other processor that the recipe asks for."""
        return None

    def load_data(self, options: Any, processor: Any, args: "SCLTrainingArguments") -> tuple[Any, Any]:
        """The training and evaluation sets, checked in full: this runs before the model loads."""
        raise InputError(f"{type(self).__name__} needs a load_data method to be used from a recipe.")

    def load_model(self, options: Any, args: "SCLTrainingArguments") -> nn.Module | str:
        """The model that the recipe asks for, or a name that `adopt` understands."""
        raise InputError(f"{type(self).__name__} needs a load_model method to be used from a recipe.")

    def preview(self, options: Any, args: "SCLTrainingArguments") -> str:
        """The text of `--dry_run`."""
        train, _ = self.load_data(options, self.load_processor(options), args)
        return f"The first training example:\n{next(iter(train))!r}"

    def fingerprint(self, dataset: Any) -> str | None:
        """A hash of a data set's content. A run does not resume if it has changed."""
        return None

    def adopt(
        self, model: Any, processor: Any, train: Any, args: "SCLTrainingArguments", *, adapter: bool
    ) -> tuple[Any, Any, list[str]]:
        """Turn what the trainer was given into an SCL model and a processor that fit each other and the data.

        Also name the modules that had to change, which a new `adapter` must then train and save.
        """
        return model, processor, []

    def configure(self, model: Any, args: "SCLTrainingArguments") -> None:
        """Hand the objective's settings on to the model."""
        model.config.update(settings_of(args))
        model.set_objective(model.config.objective)

    def settings(self, model: Any, args: "SCLTrainingArguments") -> dict[str, Any]:
        """The objective's settings that are in force."""
        return settings_of(model.config)

    def while_training(self, model: Any) -> AbstractContextManager[None]:
        """Changes to the model that last as long as `train` runs."""
        return nullcontext()

    def prepare(self, dataset: Any, processor: Any, args: "SCLTrainingArguments", split: str) -> Any:
        """Turn raw rows into examples for the collator. Examples pass through unchanged."""
        return dataset

    def collator(self, processor: Any) -> Callable[[list[Any]], Any]:
        collate: Callable[[list[Any]], Any] = default_data_collator
        return collate

    def outputs(self, model: Any, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The model's output, with its `totals`, for a held-out batch."""
        output: Mapping[str, Any] = model(**batch, loss_only=True)
        return output

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        """Metrics from the model's totals, summed over batches and ranks. Losses and the rate are the trainer's."""
        return {}

    def trainer_class(self) -> "type[SCLTrainer]":
        from scl_hf.training.trainer import SCLTrainer

        return SCLTrainer

    def arguments_class(self) -> "type[SCLTrainingArguments]":
        from scl_hf.training.arguments import SCLTrainingArguments

        return SCLTrainingArguments

    def open_model(self, name: str) -> tuple[Any, Any]:
        """A trained model and its processor, from a folder or a hub id."""
        return AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False), None

    def load_test_data(self, options: Any, processor: Any, args: "SCLTrainingArguments", settings: Any) -> Any:
        """The first `settings.limit` examples of `settings.split`."""
        if settings.split != "validation":
            raise InputError(f"{type(self).__name__} has no {settings.split} split. Pass --split validation.")
        _, held_out = self.load_data(options, processor, args)
        return held_out and list(islice(held_out, settings.limit))

    def score(self, trainer: "SCLTrainer", examples: Any, settings: Any) -> Scores:
        """The table of `scl evaluate`. Runs on every rank."""
        config, scores = trainer.scl_model.config, {}
        counts = settings.denoising_steps or [config.denoising_steps]
        for steps in counts if config.objective == "scl" else [1]:
            config.denoising_steps = steps
            scores[f"{steps} step{'s' * (steps > 1)}"] = trainer.scores(examples)
        return scores

    def predict_files(
        self, model: Any, processor: Any, inputs: Sequence[str], output_dir: Path, settings: Any
    ) -> Iterator[str]:
        """What `scl predict` does: check all `inputs`, write the predictions, and yield lines to print."""
        raise InputError(f"{type(self).__name__} needs a predict_files method to be used with `scl predict`.")

    def diagnose(self, model: Any, batches: Iterable[Mapping[str, Tensor]]) -> dict[str, dict[int, dict[str, float]]]:
        """Metrics for reports: under "hinted" by the time of a true hint, and under "steps" by denoising steps."""
        return diagnose(model, batches, self.metrics) if isinstance(model, SCLModel) else {}

    def showcase(self, model: Any, processor: Any, options: Any) -> Iterator[str]:
        """Text to show once a recipe has finished."""
        return iter(())

    def notices(self, model: Any) -> list[str]:
        """What the user should know before a long run."""
        return []

    def method(self, model: Any, args: "SCLTrainingArguments") -> tuple[str, str]:
        """How the model was trained, for its card: as a tag, and in words."""
        objective = self.settings(model, args)["objective"]
        return objective, "supervised consistency learning" if objective == "scl" else "plain supervised learning"

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        """The model card's metadata, and Python code that uses the model."""
        return {}, f"model = {type(model).__name__}.from_pretrained({repo_id!r})"


class PlainTask(Task):
    """For a model whose examples are ready for the default collator."""
