"""Training a drafter on tokenised examples, over a backbone that does not change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import set_seed

from scl_hf.core import fresh_keys
from scl_hf.data.options import option
from scl_hf.drafter.config import DrafterConfig
from scl_hf.drafter.initializing import draft_vocabulary, initialize
from scl_hf.drafter.loss import drafter_loss
from scl_hf.drafter.model import Drafter
from scl_hf.drafter.optimizer import Muon
from scl_hf.drafter.replay import answer_length, drafter_passes, lookup_passes
from scl_hf.drafter.teacher import Example, Teacher
from scl_hf.errors import InputError
from scl_hf.training.arguments import ObjectiveArguments
from scl_hf.training.model import IGNORE, SCLOutput
from scl_hf.training.task import Task
from scl_hf.training.trainer import ConsistencyTrainer

UNUSED_SETTINGS = ("hint_dropout", "label_passes", "start_from_noise", "head_learning_rate")


@dataclass
class BlockTrainingArguments(ObjectiveArguments):
    """The defaults that suit a drafter. Its optimiser is Muon, whatever `optim` says."""

    learning_rate: float = option(4e-3, "The peak learning rate at a hidden size of 576. It falls for wider models.")
    num_train_epochs: float = option(4.0, "How often each example is used.")
    warmup_steps: float = option(5, "Steps, or a share of all steps.")
    logging_steps: float = option(0.1, "Log every so many steps, or this share of all steps.")
    save_total_limit: int | None = option(1, "How many checkpoints are kept.")
    ddp_find_unused_parameters: bool | None = option(False, "Every weight of a drafter is used.")

    def __post_init__(self) -> None:
        if unused := [name for name in UNUSED_SETTINGS if getattr(self, name) is not None]:
            raise InputError(f"{unused[0]} has no meaning for a drafter. Remove it.")
        super().__post_init__()
        if self.deepspeed_plugin is not None or self.fsdp:
            raise InputError("A drafter trains on one device or under DDP. Launch with accelerate_configs/ddp.yaml.")


class DrafterForTraining(Drafter):
    """The teacher is no submodule, so the backbone is neither trained, nor saved, nor wrapped."""

    accepts_loss_kwargs = False  # every example counts alike, however long its answer
    teacher: Teacher

    def load_checkpoint(self, folder: Path) -> bool:
        self.load_weights(folder)
        return True

    @staticmethod
    def examples(input_ids: Tensor, labels: Tensor) -> list[Example]:
        rows = torch.stack([input_ids, labels], 1).cpu()
        return [dict(zip(("input_ids", "labels"), row[:, row[0] >= 0].tolist(), strict=True)) for row in rows]

    def forward(
        self, input_ids: Tensor, labels: Tensor, noise_keys: Tensor | None = None, loss_only: bool = False
    ) -> SCLOutput:
        """`input_ids` are padded on the right with -1. In evaluation, each must end with the backbone's own answer."""
        examples = self.examples(input_ids, labels)
        keys = fresh_keys(len(labels), labels.device) if noise_keys is None else noise_keys
        terms = drafter_loss(self, self.teacher.embed, self.teacher.lesson(examples), keys)
        ones = labels.new_ones(len(labels))
        totals = {"examples": ones, "num_labels": ones, "label_loss": terms.label.detach().flatten()}
        if not self.training:
            totals["answer_tokens"] = labels.new_tensor(list(map(answer_length, examples)))
            totals["passes"] = labels.new_tensor(drafter_passes(self, self.teacher, examples))
            totals["lookup_passes"] = labels.new_tensor(lookup_passes(examples))
        elif self.config.objective == "scl":
            totals["consistency_loss"] = terms.consistency.detach()[None]
        return SCLOutput(loss=terms.loss / len(labels), totals=totals)


class BlockTask(Task):
    arguments_class = BlockTrainingArguments

    def collator(self, processor: Any) -> Callable[[list[Any]], Any]:
        return _collate

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        if "passes" not in totals:
            return {}
        ours, lookup = (float(totals["answer_tokens"] / totals[name]) for name in ("passes", "lookup_passes"))
        return {"tokens_per_pass": ours, "lookup_tokens_per_pass": lookup}


class BlockTrainer(ConsistencyTrainer):
    """Trains a new drafter for the backbone of `teacher`. Other arguments go to `ConsistencyTrainer`."""

    def __init__(
        self,
        teacher: Teacher,
        args: BlockTrainingArguments,
        train_dataset: Sequence[Example],
        eval_dataset: Sequence[Example] | None = None,
        *,
        task: Task | None = None,
        **kwargs: Any,
    ) -> None:
        set_seed(args.seed)
        config = DrafterConfig.for_backbone(teacher.backbone.config)
        vocabulary = draft_vocabulary(train_dataset, config.mask_token_id)
        config.draft_vocab_size = len(vocabulary)
        drafter = DrafterForTraining(config).to(teacher.device)
        drafter.teacher = teacher
        initialize(drafter, teacher, vocabulary, train_dataset)
        super().__init__(drafter, args, None, train_dataset, eval_dataset, task=task or BlockTask(), **kwargs)

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().settings().items() if name not in UNUSED_SETTINGS}

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        # An update's spectral norm grows with the root of the width.
        rate = self.args.learning_rate * min(1.0, 576 / self.model.config.hidden_size) ** 0.5
        self.optimizer = self.optimizer or Muon(self.model, rate, self.args.weight_decay)
        optimizer: torch.optim.Optimizer = self.optimizer
        return optimizer


def _collate(examples: list[Example]) -> dict[str, Tensor]:
    fillers = {"input_ids": -1, "labels": IGNORE}
    return {
        key: pad_sequence([torch.tensor(e[key]) for e in examples], True, filler) for key, filler in fillers.items()
    }
