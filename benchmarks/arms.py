"""What the studies of the graph and image tasks share: runs that are made once, and their mean over seeds.

A study that is stopped goes on where it was. Several processes, one thread each, can share one study's folder.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from scl_hf.report.held_out import is_finished
from scl_hf.report.scoring import Scores, SplitScorer
from scl_hf.training.keys import command_line_keys
from scl_hf.training.recipe import load_recipe
from scl_hf.training.run import run_recipe
from scl_hf.training.trained import open_task

SUPERVISED = "--objective=supervised"


class Arm(NamedTuple):
    recipe: str
    words: Sequence[str] = ()
    seeds: int = 1


def study_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output_dir", type=Path, default=Path("runs", f"{name}-study"))
    parser.add_argument("--only", nargs="+", default=[], help="run these arms and stop")
    parser.add_argument("--seeds", type=int, help="at most so many seeds an arm")
    return parser


def train(
    arms: Mapping[str, Arm], options: argparse.Namespace, then: Callable[[Path], object] = id
) -> dict[str, list[Path]]:
    """Each arm's folders, a seed each, which `then` has seen. All first seeds come before any second one."""
    root: Path = options.output_dir
    arms = {name: arm._replace(seeds=min(arm.seeds, options.seeds or arm.seeds)) for name, arm in arms.items()}
    runs = [(seed, name) for name in options.only or arms for seed in range(arms[name].seeds)]
    for wait in (0,) if options.only else (0, -1):  # first what no other process is at
        for seed, name in sorted(runs, key=lambda run: run[0]):
            try:
                with FileLock(root / f".{name}-{seed}.lock", timeout=wait):
                    _train(arms[name], seed, root / f"{name}-{seed}")
                    then(root / f"{name}-{seed}")
            except Timeout:
                continue
    if options.only:
        raise SystemExit
    return {name: [root / f"{name}-{seed}" for seed in range(arm.seeds)] for name, arm in arms.items()}


def _train(arm: Arm, seed: int, folder: Path) -> None:
    if not is_finished(folder):
        start = time.process_time()
        run_recipe(load_recipe(arm.recipe, [*arm.words, f"--seed={seed}", f"--output_dir={folder}", "--disable_tqdm"]))
        (folder / "_minutes").write_text(f"{(time.process_time() - start) / 60:.1f}")


def core_minutes(folders: Iterable[Path]) -> str:
    return f"{statistics.mean(float((folder / '_minutes').read_text()) for folder in folders):.1f}"


def scores(folder: Path, name: str, *words: str) -> Scores:
    """The table of `scl evaluate FOLDER WORDS`, kept under `name`."""
    kept, task = folder / "_evaluation" / name, open_task(str(folder))
    if not any(kept.glob("scores-*.json")):
        list(
            (task.scorer or SplitScorer()).evaluate(
                task, str(folder), command_line_keys([*words, f"--output_dir={kept}"])
            )
        )
    table: Scores = json.loads(next(kept.glob("scores-*.json")).read_text())["scores"]
    return table


def spread(values: Iterable[float], digits: int, scale: float = 1) -> str:
    """The mean, and of several values the sample's standard deviation."""
    scaled = [scale * value for value in values]
    deviation = f" ± {statistics.stdev(scaled):.{digits}f}" if len(scaled) > 1 else ""
    return f"{statistics.mean(scaled):.{digits}f}{deviation}"
