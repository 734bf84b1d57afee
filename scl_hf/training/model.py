"""The base classes of SCL models."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from scl_hf.core import ALL_TIMES, Hint, Noise, Terms, fresh_keys, multistep
from scl_hf.training.config import SCLModelConfig

IGNORE = -100  # a label that counts in no loss

Totals = dict[str, Tensor]
"""Sums that the trainer adds up over batches and ranks. In evaluation each has one row an example."""

Prediction = Any
"""What `denoise` returns: a tensor or, if the model overrides every method that takes one, an object with `logits`."""


@dataclass
class SCLOutput(ModelOutput):
    """`loss` is the SCL objective in training mode and the hint-free label loss otherwise. `logits` see no label."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    totals: Totals | None = None


class DiagnosticCase(NamedTuple):
    """A batch, or a part of one, that is encoded and ready to be denoised in several ways."""

    predict: Callable[[int], Prediction]  # in so many steps, with no label
    predict_hinted: Callable[[int], Prediction]  # from the true label, noised to this time
    totals: Callable[[Prediction], Totals]


def mean_loss(total: Tensor, num_labels: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """Divide by the labels of the whole optimiser step where the trainer counted them, else by this batch's."""
    count = num_labels.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
    return total / count.to(total.device).clamp(min=1)


def term_totals(terms: Terms) -> Totals:
    return {"label_loss": terms.label.detach()[None], "consistency_loss": terms.consistency.detach()[None]}


class StoredModel(PreTrainedModel):
    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing, for the reason given in `StoredConfig`."""


class SCLPreTrainedModel(StoredModel):
    """What `SCLTrainer` asks of a model, besides a `forward` that returns `loss` and `totals`."""

    config: SCLModelConfig
    accepts_loss_kwargs = True
    task: ClassVar[str | None] = None  # its name in the task registry

    def set_objective(self, objective: str) -> None:
        """Get ready to train with `scl` or `supervised`."""
        self.config.objective = objective

    def new_modules(self) -> list[str]:
        """Modules added to a pretrained network. They have their own learning rate, and train whole under PEFT."""
        return []

    def new_modules_learning_rate(self) -> float | None:
        """The default of `head_learning_rate`."""
        return None

    def while_training(self) -> AbstractContextManager[None]:
        """Changes to the model that last as long as `SCLTrainer.train` runs."""
        return nullcontext()

    def for_checkpoint(self, trained: nn.Module, folder: Path) -> nn.Module | None:
        """What to train in place of `trained`, this model or its adapter, if an older checkpoint has other weights."""
        return None

    def load_checkpoint(self, folder: Path) -> bool:
        """Load a checkpoint's weights and return True, or leave that to Trainer."""
        return False

    def diagnostic_cases(self, batch: Mapping[str, Tensor], number: int) -> Iterator[DiagnosticCase]:
        """What `scl report` draws its curves from, for the held-out batch with this `number`."""
        return iter(())

    def compile_regions(self, **options: Any) -> None:
        """What `torch_compile` does."""
        self.compile(**options)


class SCLModel(SCLPreTrainedModel):
    """A model f(x, y_t, t) with one label tensor an example. Subclasses supply the first six methods."""

    def noise(self) -> Noise:
        """The process that makes hints from labels."""
        raise NotImplementedError

    def encode(self, **inputs: Any) -> Any:
        """Compute all that does not depend on the hint. Runs once for both hints and for all steps."""
        raise NotImplementedError

    def empty_labels(self, features: Any) -> Tensor:
        """Any tensor with the shape and type that this batch's labels have."""
        raise NotImplementedError

    def denoise(self, features: Any, hint: Hint | None) -> Prediction:
        """Predict the labels. The hint is None with `objective: supervised`."""
        raise NotImplementedError

    def label_loss(self, prediction: Prediction, labels: Tensor) -> Tensor:
        """d(f, y) for each element of the labels, zero where the label is -100."""
        raise NotImplementedError

    def choose(self, prediction: Prediction) -> Tensor:
        """Turn a prediction into the labels that the next step is hinted with."""
        raise NotImplementedError

    def consistency_loss(self, first: Prediction, second: Prediction, labels: Tensor) -> Tensor:
        """d(f1, f2) for each element of the labels: the squared error, averaged over classes (axis 1) if any."""
        error = nn.functional.mse_loss(first, second, reduction="none")
        return error.mean(1) if error.ndim > labels.ndim else error

    def scores(self, prediction: Prediction, labels: Tensor) -> Totals:
        """More evaluation totals, one row an example, for `Task.metrics`."""
        return {}

    def scl_terms(self, labels: Tensor, keys: Tensor, **functions: Any) -> Terms:
        """The objective of a batch. `functions` are the `denoise` and the two losses that `Objective` takes."""
        return self.config.scl_objective()(labels, keys, noise=self.noise(), **functions)

    def hint_span(self) -> Sequence[int]:
        """The times between which the hints of prediction fall, after the first."""
        return ALL_TIMES

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Evaluation mode without gradients. Training leaves a model in the mode in which BatchNorm would change."""
        training = self.training
        try:
            with torch.no_grad():
                self.eval()
                yield
        finally:
            self.train(training)

    def predict_steps(self, features: Any, steps: int, keys: Tensor | None = None) -> Iterator[Prediction]:
        """Yield the prediction of each denoising step. Without `keys` the noise is fixed, so results repeat."""
        if self.config.objective == "supervised":
            return iter([self.denoise(features, None)])
        like, noise, denoise = self.empty_labels(features), self.noise(), partial(self.denoise, features)
        keys = torch.zeros(len(like), dtype=torch.long, device=like.device) if keys is None else keys
        first = denoise(noise.start(like, keys, from_noise=self.config.start_from_noise))
        return multistep(first, keys, steps, noise=noise, denoise=denoise, choose=self.choose, span=self.hint_span())

    def diagnostic_cases(self, batch: Mapping[str, Tensor], number: int) -> Iterator[DiagnosticCase]:
        labels = batch["labels"]
        features = self.encode(**{name: value for name, value in batch.items() if name != "labels"})
        keys = torch.arange(len(labels), device=labels.device) + (number << 32)

        def totals(prediction: Prediction) -> Totals:
            losses = {"label_loss": self.label_loss(prediction, labels), "num_labels": labels != IGNORE}
            sums = {name: value.reshape(len(labels), -1).sum(1) for name, value in losses.items()}
            return sums | self.scores(prediction, labels)

        yield DiagnosticCase(
            lambda steps: list(self.predict_steps(features, steps))[-1],
            lambda t: self.denoise(features, self.noise().hint_at(labels, t, keys)),
            totals,
        )

    def forward(
        self,
        labels: Tensor | None = None,
        noise_keys: Tensor | None = None,
        denoising_steps: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        loss_only: bool = False,
        **inputs: Any,
    ) -> SCLOutput:
        """Predict from `inputs`, and with `labels` also give the loss. `loss_only` leaves `logits` out in training."""
        features = self.encode(**inputs)
        hinted = self.training and labels is not None and self.config.objective == "scl"
        logits = None
        if not (hinted and loss_only):
            first, *later = self.predict_steps(features, denoising_steps or self.config.denoising_steps)
            logits = later[-1] if later else first
        if labels is None:
            return SCLOutput(logits=getattr(logits, "logits", logits))

        labelled = labels != IGNORE
        totals = {
            "num_labels": labelled.reshape(len(labels), -1).sum(1),
            "examples": labels.new_ones(len(labels)).long(),
        }
        if hinted:
            terms = self.scl_terms(
                labels,
                fresh_keys(len(labels), labels.device) if noise_keys is None else noise_keys,
                denoise=partial(self.denoise, features),
                label_loss=lambda prediction: self.label_loss(prediction, labels).sum(),
                consistency_loss=lambda first, second: (self.consistency_loss(first, second, labels) * labelled).sum(),
            )
            total = terms.loss
            totals |= term_totals(terms)
        else:
            losses = self.label_loss(first, labels).reshape(len(labels), -1).sum(1)
            total = losses.sum()
            totals["label_loss"] = losses.detach()
            if not self.training and logits is not None:
                totals |= self.scores(logits, labels)
        loss = mean_loss(total, totals["num_labels"], num_items_in_batch)
        return SCLOutput(loss=loss, logits=getattr(logits, "logits", logits), totals=totals)
