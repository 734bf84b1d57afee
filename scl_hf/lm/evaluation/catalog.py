"""From the names in `--tasks` to lm-eval's tasks, with their data loaded and checked."""

import difflib
import random
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lm_eval.tasks import TaskManager

from scl_hf.errors import InputError
from scl_hf.lm.evaluation.options import BENCHMARKS, EvaluationOptions

TASK_FILES = Path(__file__).parents[2] / "evaluation" / "task_files"  # users pass this path to stock lm-eval
OURS = {name: f"scl_{name}" for name in BENCHMARKS}
STOCK_PREFIX = "lm_eval:"  # reaches lm-eval's own mmlu and bbh, whose names we take
STOCK_SEED = 1234


def seed_as_stock() -> None:
    """Some tasks shuffle or sample with the global generators. These are the seeds of the `lm_eval` command."""
    random.seed(0)
    np.random.seed(STOCK_SEED)
    torch.manual_seed(STOCK_SEED)


def shown_name(task: str) -> str:
    """What a user types for a task or group of lm-eval's."""
    return STOCK_PREFIX + task if task in OURS else {ours: name for name, ours in OURS.items()}.get(task, task)


def load_tasks(options: EvaluationOptions) -> dict[str, dict[str, Any]]:
    """For each name, as lm-eval knows it, the `task_dict` that `lm_eval.evaluate` takes."""

    @cache
    def manager(with_stock: bool) -> Any:
        paths = [TASK_FILES, *([Path(options.include_path).expanduser()] if options.include_path else [])]
        metadata = {name: getattr(options, name) for name in ("data_dir", "bbh_shots", "crass_seed")}
        return TaskManager(include_path=paths, include_defaults=with_stock, metadata=metadata)

    managers = {}
    for asked in options.tasks:
        name = OURS.get(asked, asked.removeprefix(STOCK_PREFIX))
        # Indexing lm-eval's thousands of task files is slow, so it waits until a name needs it.
        managers[name] = manager(name not in (*OURS.values(), *manager(False).all_subtasks))
        if name not in (known := managers[name].all_tasks):
            close = difflib.get_close_matches(name.lower(), known, n=1)
            advice = f"Did you mean {close[0]}?" if close else "`lm_eval ls tasks` lists them."
            raise InputError(f"--tasks: there is no task {asked!r}. {advice}")
    if options.num_fewshot is not None and all(name.startswith("scl_") for name in managers):
        raise InputError("--num_fewshot is for lm-eval's own tasks. MMLU has 5 shots, CRASS 3, and BBH --bbh_shots.")
    return {name: _load(found, name, options) for name, found in managers.items()}


def _load(manager: Any, name: str, options: EvaluationOptions) -> dict[str, Any]:
    seed_as_stock()
    try:
        loaded: dict[str, Any] = manager.load([name])
    except InputError:
        raise
    except Exception as error:  # a task runs loaders and imports of its own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"lm-eval cannot load the task {name}: {type(error).__name__}: {cause}") from error
    for task in loaded["tasks"].values():
        if getattr(task, "UNSAFE_CODE", False) and not options.confirm_run_unsafe_code:
            raise InputError(f"{name} runs code that the model writes. Pass --confirm_run_unsafe_code to allow that.")
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"{name} has images or audio, and a language model reads only text. Leave it out.")
        own = task.get_config("num_fewshot")
        # As in lm-eval, a task whose file says 0 shots keeps that.
        shots = own if own == 0 or options.num_fewshot is None else options.num_fewshot
        task.set_config(key="num_fewshot", value=shots or 0)
        task.set_fewshot_seed(seed=STOCK_SEED)
    return loaded
