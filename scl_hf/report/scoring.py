"""Scoring a model that is no language model on its task's test data."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from transformers import PrinterCallback

from scl_hf.data.hashing import hash_values
from scl_hf.errors import InputError
from scl_hf.report.identity import weight_files_hash
from scl_hf.report.results import make_output_dir
from scl_hf.training.arguments import SCLTrainingArguments
from scl_hf.training.checkpoints import locate
from scl_hf.training.paths import without_home
from scl_hf.training.recipe import Given, build, convert_keys
from scl_hf.training.task import Scores, Task
from scl_hf.training.trained import stored_keys

FORMAT_VERSION = 1
# A recipe may be someone else's. Its other training arguments, such as push_to_hub, must not act here.
_KEPT_ARGUMENTS = {"seed", "data_seed", "per_device_eval_batch_size"}


def score_model(task: Task, model: str, given: Given, output_dir: str | None) -> tuple[Scores, Path | None]:
    """Score with the `given` keys over the model's recipe. Only the main process gets the saved file's path."""
    name, kind = locate(model), task.arguments_class()
    own = _names(task.scoring_options)
    kept = (_names(task.options) | _names(kind) - _names(SCLTrainingArguments) | _KEPT_ARGUMENTS) - own
    stored = {key: value for key, value in stored_keys(name).items() if key in kept - {"trust_remote_code"}}
    advice = f"Use {', '.join(sorted(own))}, or a key of the model's recipe."
    groups = (task.options, kind, task.scoring_options)
    values = convert_keys(stored | given, groups, Path(name), "an option for this model", advice)
    settings, options = build(task.scoring_options, values), build(task.options, values)
    folder = make_output_dir(name, output_dir)
    arguments = {key: value for key, value in values.items() if key not in own}
    args = build(kind, {"bf16": False, "report_to": "none", **arguments, "output_dir": str(folder)})

    network, processor = task.open_model(name)
    with args.main_process_first():
        examples = task.load_test_data(options, processor, args, settings)
    if examples is None:
        raise InputError("The model's recipe holds out no examples. Name the data to score it on.")
    trainer = task.trainer_class()(network, args, processing_class=processor, task=task)
    trainer.remove_callback(PrinterCallback)
    scores, path = task.score(trainer, examples, settings), None
    if trainer.is_world_process_zero():
        facts = {"model": name, "weights": weight_files_hash(Path(name)), **asdict(settings), "data": asdict(options)}
        path = folder / f"scores-{hash_values(json.dumps([facts, values], sort_keys=True))[:12]}.json"
        record: dict[str, Any] = {"format_version": FORMAT_VERSION, **without_home(facts), "scores": scores}
        path.write_text(json.dumps(record, indent=2), encoding="utf-8")
    trainer.accelerator.end_training()
    return scores, path


def _names(group: type) -> set[str]:
    return {field.name for field in fields(group)}
