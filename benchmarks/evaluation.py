"""5-shot MMLU with `scl evaluate` beside stock lm-eval at its best batch size, on the same task files in float32.

    python benchmarks/evaluation.py --data_dir DATA

The exit status is 1 if any answer differs. Sharing the prefix divides the tokens of the default subjects by 5.0, and
those of all 57 by 5.2, so the default does not flatter us.
"""

import argparse
import os
import sys
import tempfile
import time
from typing import NamedTuple

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from scl_hf.evaluation.catalog import TASK_FILES
from scl_hf.evaluation.chatter import without_chatter
from scl_hf.evaluation.evaluator import Evaluator
from scl_hf.evaluation.options import EvaluationOptions
from scl_hf.evaluation.text import table
from scl_hf.training.hardware import default_device

DEVICE = default_device()
SUBJECTS = ("abstract_algebra", "high_school_biology", "sociology")


class Timing(NamedTuple):
    loading: float
    answering: float
    answers: dict[tuple[str, int], str]


def ours(tasks: list[str], limit: int, options: argparse.Namespace) -> Timing:
    """With the default batch size and an empty cache. Hashing the model and saving the results are timed too."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        evaluator = Evaluator(
            options.model,
            EvaluationOptions(tasks=tasks, data_dir=options.data_dir, output_dir=folder, limit=limit, dtype="float32"),
        )
        loaded = time.perf_counter()
        answers = {(a.task, a.index): a.answer for result in evaluator.run() for a in result.answers}
        return Timing(loaded - start, time.perf_counter() - loaded, answers)


@without_chatter()
def stock(tasks: list[str], limit: int, batch_size: int, options: argparse.Namespace) -> Timing:
    """What `lm_eval --model hf` runs, less its index of other tasks and its survey of the environment."""
    start = time.perf_counter()
    manager = TaskManager(include_path=TASK_FILES, include_defaults=False, metadata={"data_dir": options.data_dir})
    task_dict = manager.load(tasks)
    model = HFLM(options.model, dtype="float32", device=DEVICE.type, batch_size=batch_size)
    loaded = time.perf_counter()
    samples = lm_eval.evaluate(lm=model, task_dict=task_dict, limit=limit, bootstrap_iters=0)["samples"]
    answers = {(task, sample["doc_id"]): sample["resps"][0][0] for task in samples for sample in samples[task]}
    return Timing(loaded - start, time.perf_counter() - loaded, answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir", default=os.environ.get("SCL_DATA_DIR"), help="default: SCL_DATA_DIR, or the Hub")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--subjects", nargs="+", default=SUBJECTS, help="or all; default: %(default)s")
    parser.add_argument("--limit", type=int, default=20, help="questions a subject; default: %(default)s")
    sizes = [1, 2, 4, 8] if DEVICE.type == "cpu" else [4, 8, 16, 32, 64]
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=sizes, help="stock's; default: %(default)s")
    options = parser.parse_args()
    subjects = " ".join(options.subjects).replace(",", " ").split()
    tasks = ["scl_mmlu"] if subjects == ["all"] else [f"scl_mmlu_{subject}" for subject in subjects]

    warm_up = [f"scl_mmlu_{SUBJECTS[0]}"] if subjects == ["all"] else tasks[:1]
    ours(warm_up, 1, options)
    stock(warm_up, 1, 1, options)
    mine = ours(tasks, options.limit, options)
    peers = {f"stock, batch size {size}": stock(tasks, options.limit, size, options) for size in options.batch_sizes}

    def differing(timing: Timing) -> int:
        return sum(mine.answers.get(key) != timing.answers.get(key) for key in mine.answers | timing.answers)

    rows = [
        (side, f"{timing.loading:.1f}", f"{timing.answering:.1f}", differing(timing))
        for side, timing in ({"scl evaluate": mine} | peers).items()
    ]
    answering = min(peer.answering for peer in peers.values()) / mine.answering
    whole = min(peer.loading + peer.answering for peer in peers.values()) / (mine.loading + mine.answering)
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"\n{options.model}, {hardware}, float32, {len(mine.answers)} questions of {', '.join(subjects)}\n")
    print(table(("side", "loading, s", "answering, s", "answers unlike ours"), rows))
    print(f"\nSpeed over stock's best: {answering:.2f} times in answering, {whole:.2f} times with loading.")
    sys.exit(any(map(differing, peers.values())))


if __name__ == "__main__":
    main()
