"""Scoring a model on a split of its task's data."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

from scl_hf.core import check_denoising_steps
from scl_hf.data.hashing import hash_values
from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.report.results import make_output_dir, weight_files_hash
from scl_hf.text import printable, table
from scl_hf.training.arguments import ObjectiveArguments
from scl_hf.training.checkpoints import locate
from scl_hf.training.keys import Given, build, convert_keys
from scl_hf.training.paths import without_home
from scl_hf.training.task import Scorer, Task
from scl_hf.training.trained import stored_keys

FORMAT_VERSION = 1
# A recipe may be someone else's. Its other training arguments, such as push_to_hub, must not act here.
_KEPT_ARGUMENTS = {"seed", "data_seed", "per_device_eval_batch_size"}

Scores = dict[str, dict[str, float]]
"""A table: the name of each row, such as "5 steps", with its metrics."""


@dataclass(kw_only=True)
class ScoringOptions:
    """The keys of `scl evaluate`, besides those of the model's recipe."""

    split: str = option("test", "test or validation.")
    limit: int | None = option(None, "Only the first so many examples.")
    denoising_steps: list[int] | None = option(None, "A row for each number of steps. Unset: the model's.")
    batch_size: int | None = option(None, "Unset: the recipe's per_device_eval_batch_size.")
    output_dir: str | None = option(None, "Unset: MODEL/_evaluation, or runs/evaluations/MODEL for a hub id.")

    def __post_init__(self) -> None:
        for name in ("limit", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"--{name} must be 1 or more, not {value}.")
        check_denoising_steps(*self.denoising_steps or [])


class SplitScorer(Scorer):
    """Scores the recipe's held-out examples. A subclass overrides `load_examples`, `score` or both."""

    options: type = ScoringOptions

    def load_examples(self, task: Task, model: Any, processor: Any, options: Any, args: Any, settings: Any) -> Any:
        """The first `settings.limit` examples of `settings.split`. `options` and `args` are the recipe's."""
        if settings.split != "validation":
            raise InputError(f"{type(task).__name__} has no {settings.split} split. Pass --split validation.")
        held_out = task.build(options, args).eval_dataset
        return held_out and list(islice(held_out, settings.limit))

    def score(self, trainer: Any, examples: Any, settings: Any) -> Scores:
        """The table. Runs on every rank."""
        return {name: trainer.scores(examples) for name in each_number_of_steps(trainer.model.config, settings)}

    def evaluate(self, task: Task, model: str, keys: Given) -> Iterator[str]:
        from transformers import PrinterCallback

        from scl_hf.training.trainer import trainer_class  # predicting imports the tasks, and needs no Trainer

        name = locate(model)
        values, settings, options, args = self._read_keys(task, name, keys)
        network, processor = task.open_model(name)
        with args.main_process_first():
            examples = self.load_examples(task, network, processor, options, args, settings)
        if examples is None:
            raise InputError("The model's recipe holds out no examples. Name the data to score it on.")
        trainer = trainer_class(task)(network, args, processing_class=processor, task=task)
        trainer.remove_callback(PrinterCallback)
        scores, is_main = self.score(trainer, examples, settings), trainer.is_world_process_zero()
        trainer.accelerator.end_training()
        if not is_main:
            return
        facts = {"model": name, "weights": weight_files_hash(Path(name)), **asdict(settings), "data": asdict(options)}
        path = Path(args.output_dir, f"scores-{hash_values(json.dumps([facts, values], sort_keys=True))[:12]}.json")
        record = {"format_version": FORMAT_VERSION, **without_home(facts), "scores": scores}
        path.write_text(json.dumps(record, indent=2), encoding="utf-8")
        header, *rows = table_cells(scores)
        yield f"{table(header, rows)}\n\nSaved {printable(path)}"

    def _read_keys(self, task: Task, name: str, keys: Given) -> tuple[dict[str, Any], Any, Any, Any]:
        """The command's `keys` over the model's recipe: all values, and the three dataclasses that they fill."""
        kind, own = task.arguments_class, _names(self.options)
        kept = (_names(task.options) | _names(kind) - _names(ObjectiveArguments) | _KEPT_ARGUMENTS) - own
        stored = {key: value for key, value in stored_keys(name).items() if key in kept - {"trust_remote_code"}}
        advice = f"Use {', '.join(sorted(own))}, or a key of the model's recipe."
        groups = (task.options, kind, self.options)
        values = convert_keys(stored | keys, groups, Path(name), "an option for this model", advice)
        settings, options = build(self.options, values), build(task.options, values)
        arguments = {key: value for key, value in values.items() if key not in own}
        arguments |= {"per_device_eval_batch_size": settings.batch_size} if settings.batch_size else {}
        arguments["output_dir"] = str(make_output_dir(name, settings.output_dir))
        return values, settings, options, build(kind, {"bf16": False, "report_to": "none", **arguments})


def table_cells(scores: Scores) -> list[tuple[str, ...]]:
    """The header, and then the rows."""
    metrics = list(dict.fromkeys(metric for row in scores.values() for metric in row))
    rows = [(label, *(f"{row[key]:.5g}" if key in row else "" for key in metrics)) for label, row in scores.items()]
    return [("", *metrics), *rows]


def each_number_of_steps(config: Any, settings: ScoringOptions) -> Iterator[str]:
    """Set the model's `config` to each number of denoising steps in turn, and yield its row's name."""
    for steps in (settings.denoising_steps or [config.denoising_steps]) if config.objective == "scl" else [1]:
        config.denoising_steps = steps
        yield f"{steps} step{'s' * (steps > 1)}"


def _names(group: type) -> set[str]:
    return {field.name for field in fields(group)}
