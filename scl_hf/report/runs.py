"""Reading what `scl train` and `scl evaluate` left in a folder, or finding a model that has none."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import yaml

from scl_hf.data.record import IN_MODEL
from scl_hf.errors import EXPECTED, InputError
from scl_hf.report.held_out import HeldOut
from scl_hf.report.results import Result, default_output_dir, results_in, weight_files_hash
from scl_hf.report.saved_scores import SavedScores, saved_scores_in
from scl_hf.training.checkpoints import last_whole_checkpoint
from scl_hf.training.output_folder import RECIPE
from scl_hf.training.paths import without_home
from scl_hf.training.trained import open_task, stored_keys

STATE = "trainer_state.json"
SHOWN_DATA_SETS = 3


@runtime_checkable
class RunDescriber(Protocol):
    def facts(self, run: "Run") -> list[str]:
        """Sentences for the top of the page."""


@runtime_checkable
class RunScorer(Protocol):
    """A task's scorer that has these methods gets its runs compared with their base model, answer by answer."""

    def base_model(self, run: "Run") -> str | None:
        """The folder or hub id of the model that `run` began with."""

    def score_held_out(self, model: "Run", run: "Run", limit: int) -> Result | None:
        """Score `model` on the first `limit` examples that `run` held out."""

    def score_again(self, model: "Run", run: "Run", result: Result) -> Result:
        """Score `model` on the test set of `result`, which is one of `run`'s."""


@dataclass
class Run:
    label: str
    folder: Path | None  # None for a hub id
    model: str | None  # a folder or hub id; None if there are only scores or checkpoints
    recipe: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    results: list[tuple[str, Result]] = field(default_factory=list)  # each with the name of its model
    saved_scores: list[SavedScores] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    held_out: HeldOut | None = None
    scorer: RunScorer | None = None
    revision: str | None = None
    is_base: bool = False  # of another run in the report

    @property
    def results_dir(self) -> Path:
        return default_output_dir(self.model) if self.model else self.folder or Path()

    def curve(self, key: str) -> dict[int, float]:
        """A logged value by step."""
        return {log["step"]: log[key] for log in self.history if isinstance(log.get(key), int | float)}

    def summary(self) -> str:
        """What was trained on what."""
        recipe = self.recipe
        start, data = recipe.get("model_name_or_path"), recipe.get("dataset_name") or recipe.get("datasets") or []
        paths = [entry.get("path") if isinstance(entry, dict) else entry for entry in _listed(data)]
        names = [_short(path) for path in paths[:SHOWN_DATA_SETS]] + ["others"] * (len(paths) > SHOWN_DATA_SETS)
        tuned = "with a new head, trained" if recipe.get("freeze_backbone") else "fine-tuned"
        subject = f"{_short(start)} {tuned}" if start else f"a model for {recipe.get('task', 'its task')}, trained"
        details = [{"scl": "SCL", "supervised": "supervised"}.get(str(recipe.get("objective")))]
        details += ["LoRA" if recipe.get("use_peft") else None]
        details += [f"{self.history[-1]['step']:,} steps" if self.history else None]
        details += [f"seed {recipe['seed']}" if "seed" in recipe else None]
        how = ", ".join(filter(None, details))
        return subject + (f" on {', '.join(names)}" if names else "") + (f" ({how})" if how else "")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _short(name: Any) -> str:
    """A hub id or a relative path whole, and an absolute path by its end."""
    return Path(str(name)).name if str(name).startswith(("/", "~")) else str(name)


def read_runs(names: Sequence[str]) -> list[Run]:
    """One run alone gets its base model before it, if its task has such a thing."""
    places = list(dict.fromkeys(map(_place, names)))
    folders = [place for place in places if isinstance(place, Path)]
    # The fewest trailing parts that tell the folders apart.
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    runs = [_read_run(p, "/".join(p.parts[-depth:]) if isinstance(p, Path) else p) for p in places]
    bases = [run.scorer.base_model(run) for run in runs if run.scorer and run.recipe]
    if len(runs) == 1 and bases and bases[0]:
        base = Run("base", None, bases[0], scorer=runs[0].scorer, revision=runs[0].recipe.get("model_revision"))
        base.label = "base" if runs[0].label != "base" else "its base"
        runs.insert(0, base)
        if not base.revision:
            _add_own_results(base)
    for run in runs:
        run.is_base = run.model in bases
    return runs


def _place(name: str) -> Path | str:
    """A folder, or a hub id. runs/typo is no hub id, since there is a folder runs."""
    path = Path(name).expanduser()
    if path.is_dir():
        return Path(os.path.abspath(path))
    if len(path.parts) != 2 or name.startswith((".", "/", "~")) or path.parent.exists():
        raise InputError(
            f"{name} is not a folder. Give a folder of `scl train` or `scl evaluate`, or an OWNER/NAME id."
        )
    return name


def _read_run(place: Path | str, label: str) -> Run:
    if isinstance(place, str):
        run = Run(label, None, place, {key: value for key, (value, _) in stored_keys(place).items()})
        scorer = open_task(place).scorer
    else:
        model = str(place.resolve()) if any(place.glob("*config.json")) else None
        results = [(Path(result.provenance.model).name, result) for result in results_in(place)]
        run, scorer = Run(label, place, model, _recipe(place / RECIPE), _history(place), results), None
        with suppress(*EXPECTED):  # the logged curves need no task, and running the model will name the cause
            scorer = open_task(model).scorer if model else None
    run.scorer = scorer if isinstance(scorer, RunScorer) else None
    run.facts = scorer.facts(run) if isinstance(scorer, RunDescriber) else []
    if not (_add_own_results(run) or run.history or run.results or run.scorer):
        raise InputError(
            f"{without_home(str(place))} has no log and no results. Give a folder of `scl train` or `scl evaluate`."
        )
    return run


def _add_own_results(run: Run) -> bool:
    """Those that `scl evaluate` saved in its default place. Say whether there are any."""
    folder = run.folder / IN_MODEL if run.folder else run.results_dir
    stored, tables = results_in(folder), saved_scores_in(folder)
    weights = weight_files_hash(Path(run.model)) if run.model else None
    current = [result for result in stored if weights in (None, result.provenance.weight_files_hash)]
    run.results += [(run.label, result) for result in current]
    run.saved_scores = [saved for saved in tables if weights in (None, saved.weights)]
    if len(current) + len(run.saved_scores) < len(stored) + len(tables):
        run.notes.append("Results of other weights are left out. Run `scl evaluate` on it again.")
    return bool(stored or tables)


def _recipe(path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(path.read_bytes())) if path.exists() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"{path} is not a recipe. Restore or remove it.") from None


def _history(folder: Path) -> list[dict[str, Any]]:
    """An unfinished run has its log in its last checkpoint."""
    path = folder / STATE if (folder / STATE).exists() else (last_whole_checkpoint(folder) or folder) / STATE
    if not path.exists():
        return []
    try:
        return [{**log, "step": int(log["step"])} for log in json.loads(path.read_bytes())["log_history"]]
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged: it holds no log_history with steps. Restore or remove it.") from None
