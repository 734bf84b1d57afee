"""Running a finished model of any task on the held-out examples of its recipe."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from peft import PeftConfig
from transformers.utils import ADAPTER_CONFIG_NAME

from scl_hf.compat.loading_report import without_loading_report
from scl_hf.data.hashing import hash_values
from scl_hf.errors import InputError
from scl_hf.report.intervals import Sample, jackknife
from scl_hf.training.adapters import load_adapter
from scl_hf.training.collation import content_key
from scl_hf.training.diagnostics import diagnose
from scl_hf.training.meter import mean_losses
from scl_hf.training.output_folder import RECIPE, RECORD
from scl_hf.training.recipe import Recipe, load_recipe
from scl_hf.training.resuming import keep_splits
from scl_hf.training.task import Setup, Task
from scl_hf.training.trained import stored_keys
from scl_hf.training.trainer import trainer_class

# The run may have been trained on other hardware, and nothing is trained here.
_FOR_INFERENCE = ("--bf16=false", "--fp16=false", "--tf32=null", "--deepspeed=null", "--fsdp=null", "--report_to=none")


@dataclass(frozen=True)
class HeldOut:
    examples: int
    examples_hash: str  # runs that share it can be paired
    scores: dict[str, Sample]  # "loss" and the task's metrics; none of them has seen a label
    curves: dict[str, dict[int, dict[str, float]]]  # from `diagnose`


def is_finished(folder: Path) -> bool:
    return bool(_record(folder).get("finished"))


def recipe_for_inference(folder: Path) -> Recipe:
    stored_keys(str(folder))  # refuses a task whose code lies in the folder
    recipe = load_recipe(str(folder / RECIPE), _FOR_INFERENCE)
    recipe.args.model_init_kwargs = None  # the folder may be someone else's: it cannot ask for remote code or pickles
    if getattr(recipe.options, "trust_remote_code", False):
        recipe.options.trust_remote_code = False
    keep_splits(recipe.options, _record(folder)["identity"])
    return recipe


def measure(folder: Path, limit: int | None = None) -> HeldOut:
    """Score the model in `folder` on the first `limit` held-out examples."""
    if not is_finished(folder):
        raise InputError("The run is not finished.")
    recipe = recipe_for_inference(folder)
    task, options, args = recipe.task, recipe.options, recipe.args
    setup = task.build(options, args)
    train, held_out, processor = setup.train_dataset, setup.eval_dataset, setup.processing_class
    if held_out is None:
        raise InputError("The recipe holds out no examples.")
    if setup.fingerprint(train) != _record(folder)["identity"].get("the hash of the data"):
        raise InputError("The data has changed since the run, so it may have trained on what is now held out.")

    model = _load_model(recipe, setup, folder)
    examples = list(islice(task.prepare(held_out, model, processor, args, "eval"), limit))
    batches = collated(task, processor, examples, args.per_device_eval_batch_size)
    curves = diagnose(model, (send_to_device(batch, model.device) for batch in batches), task.metrics)
    examples_hash = hash_values([content_key(example) for example in examples])
    return HeldOut(len(examples), examples_hash, sampled_scores(task, model, batches), curves)


def collated(task: Task, processor: Any, examples: Sequence[Any], size: int) -> list[Mapping[str, Any]]:
    collate = task.collator(processor)
    return [collate(list(examples[start : start + size])) for start in range(0, len(examples), size)]


@torch.no_grad()
def sampled_scores(task: Task, model: Any, batches: Sequence[Mapping[str, Any]]) -> dict[str, Sample]:
    """The loss and the task's metrics of a model in evaluation mode, each with a value an example."""

    def metrics(sums: dict[str, np.ndarray]) -> dict[str, float]:
        totals = {name: torch.as_tensor(value) for name, value in sums.items()}
        return {"loss": mean_losses(totals)["label_loss"], **task.metrics(totals)}

    return jackknife(metrics, _totals(task, model, batches))


def _record(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / RECORD).read_bytes())) if (folder / RECORD).exists() else {}
    except (ValueError, TypeError):
        raise InputError(f"{folder / RECORD} is damaged.") from None


def _load_model(recipe: Recipe, setup: Setup, folder: Path) -> Any:
    """The model that training began with shows how the task's models are opened."""
    with without_loading_report():  # of its new head, which is not the one that gets scored
        start: Any = setup.load_model()
    if isinstance(start, str):
        saved = str(folder)
    elif (folder / ADAPTER_CONFIG_NAME).exists():
        saved = load_adapter(start, PeftConfig.from_pretrained(str(folder)), str(folder), trainable=False)
    else:
        saved = type(start).from_pretrained(folder, use_safetensors=True)
    model, _ = recipe.task.prepare_model(saved, setup.processing_class, None, recipe.args, None)
    return model.to(recipe.args.device).eval()


def _totals(task: Task, model: Any, batches: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """One row an example. In evaluation mode a model gets no hint."""
    parts, outputs = defaultdict(list), trainer_class(task).held_out_outputs
    for batch in batches:
        for name, rows in outputs(model, send_to_device(batch, model.device))["totals"].items():
            parts[name].append(rows.cpu().double().numpy())
    return {name: np.concatenate(rows) for name, rows in parts.items()}
