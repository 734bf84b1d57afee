"""What the trainer and the commands need from a task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers import AutoModel, default_data_collator

from scl_hf.core import check_denoising_steps
from scl_hf.data.options import option
from scl_hf.data.outputs import Predictions
from scl_hf.errors import InputError
from scl_hf.training.arguments import BaseTrainingArguments, ObjectiveArguments
from scl_hf.training.config import settings_of
from scl_hf.training.dealing import Balance
from scl_hf.training.hardware import default_device
from scl_hf.training.keys import Given


@dataclass(kw_only=True)
class Setup:
    """What a recipe trains.

    Args:
        load_model: called once the data and `output_dir` have passed their checks.
        fingerprint: hashes a data set's content, so that a run does not resume on other data.
        after_training: a last stage, which gets the trainer on every rank once the model is saved and before it is
            pushed. The text that it yields is printed.
    """

    load_model: Callable[[], nn.Module | str]
    train_dataset: Any
    eval_dataset: Any = None
    processing_class: Any = None
    fingerprint: Callable[[Any], str | None] = lambda dataset: None
    after_training: Callable[[Any], Iterable[str]] = lambda trainer: ()


class Scorer(Protocol):
    """The work of `scl evaluate`. `options` is a dataclass of its keys."""

    options: type

    def evaluate(self, task: "Task", model: str, keys: Given) -> Iterator[str]:
        """Score the folder or hub id `model`, save the scores, and yield the text to print."""


@dataclass(kw_only=True)
class NoOptions:
    pass


@dataclass(kw_only=True)
class PredictionOptions:
    denoising_steps: int | None = option(None, "Unset: the model's.")

    def __post_init__(self) -> None:
        check_denoising_steps(self.denoising_steps)


class Predictor(Protocol):
    """The work of `scl predict`. `options` is a dataclass of its keys, and `settings` is an instance of it."""

    options: type = PredictionOptions

    def open_model(self, task: "Task", name: str, settings: Any) -> tuple[Any, Any]:
        """The model, ready to run, and its processor."""
        model, processor = task.open_model(name)
        return model.to(default_device()).eval(), processor

    def predict_files(
        self, model: Any, processor: Any, inputs: Sequence[str], output_dir: Predictions, settings: Any
    ) -> Iterator[str]:
        """Check all `inputs`, write the predictions to `output_dir / name`, and yield the text to print."""


class LoggedPlot(NamedTuple):
    """A plot for `scl report`, of values in the trainer's log."""

    name: str
    title: str
    caption: str
    lines: Mapping[str, str]  # label -> the log's key; each run has a panel


class Task:
    """Subclass this and override what differs. A task keeps no state: each method gets all that it needs."""

    options: type = NoOptions  # a dataclass of the task's own recipe keys
    arguments_class: type[BaseTrainingArguments] = ObjectiveArguments
    trainer_class: type | None = None  # in place of SCLTrainer
    scorer: Scorer | None = None  # in place of scoring the recipe's held-out examples
    predictor: Predictor | None = None
    unit = "examples"  # the total whose rate is logged
    plots: Sequence[LoggedPlot] = ()

    def translate_keys(self, given: Given) -> tuple[Given, list[str]]:
        """Rewrite the keys of another tool's recipe as this task's. Also list those that cannot be honoured."""
        return given, []

    def build(self, options: Any, args: Any) -> Setup:
        """Read and check all the data of a recipe, and say how to load its model."""
        raise InputError(f"{type(self).__name__} needs a build method to be used from a recipe.")

    def preview(self, options: Any, args: Any) -> str:
        """The text of `--dry_run`."""
        return f"The first training example:\n{next(iter(self.build(options, args).train_dataset))!r}"

    def prepare_model(self, model: Any, processor: Any, train: Any, args: Any, peft_config: Any) -> tuple[Any, Any]:
        """Turn what the trainer was given into the model to train and its processor. `train` may be None."""
        from scl_hf.training.adapters import with_adapter

        model.config.update(settings_of(args))
        model.set_objective(model.config.objective)
        return with_adapter(model, peft_config), processor

    def prepare(self, dataset: Any, model: Any, processor: Any, args: Any, split: str) -> Any:
        """Turn raw examples into those that the collator takes. Prepared ones pass through unchanged."""
        return dataset

    def collator(self, processor: Any) -> Callable[[list[Any]], Any]:
        collate: Callable[[list[Any]], Any] = default_data_collator
        return collate

    def layout(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """More arguments for the model, worked out from a collated batch while that is still on the CPU."""
        return {}

    def balancer(self, dataset: Any) -> Balance | None:
        """If the prepared examples differ in cost, how to split a step's into micro-batches that do not."""
        return None

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        """Metrics from the model's totals, summed over batches and ranks. Losses and the rate are the trainer's."""
        return {}

    def open_model(self, name: str) -> tuple[Any, Any]:
        """A trained model and its processor, from a folder or a hub id."""
        return AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False), None

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        """The model card's metadata, and Python code that uses the model."""
        return {}, f"model = {type(model).__name__}.from_pretrained({repo_id!r})"
