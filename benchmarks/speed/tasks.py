"""`scl train` on the graph and image tasks beside a bare PyTorch loop, which replays its batches from memory."""

import argparse
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import TrainerCallback

from benchmarks.measuring import DEVICE, Finding, Target, alone, now, peak_mib, show
from scl_hf import TCSSLTrainer
from scl_hf.cli.main import main
from scl_hf.tasks.tcssl.losses import losses
from scl_hf.training.base import TaskTrainer

CAMVID = "camvid --dataset_name={data}/segmentation/camvid --pretrained=false"
# One round with selected images. Scoring them is part of the method, and benchmarks/tcssl.py times it.
CIFAR = "tcssl-cifar10-cpu --dataset_name={data}/cifar10 --warm_rounds=0 --round_size=1000000"
CASES = {
    "N-body, 5 particles": "nbody",
    "N-body, 20 particles": "nbody --particles=20 --train_systems=500 --validation_systems=10",
    "independent set, RB": "mis-rb --train_graphs=200 --validation_graphs=1",
    "independent set, ER": "mis-er --train_graphs=20 --validation_graphs=1 --label_seconds=0.02",
    "segmentation, ResNet-18": CAMVID,
    "segmentation, ResNet-50": f"{CAMVID} --encoder=resnet50",
    "TC-SSL, small-convnet": CIFAR,
    "TC-SSL, WRN-28-2": f"{CIFAR} --model_name_or_path=wrn-28-2",
}
TURN_SECONDS = 0.5


class _Done(Exception):
    pass


def run(options: argparse.Namespace) -> Iterator[Finding]:
    cases = {name: words for name, words in CASES.items() if any(word in name for word in options.tasks)}
    if options.data_dir is None:
        print("\nThe image tasks are left out: they need --data_dir.")
        cases = {name: words for name, words in cases.items() if "{data}" not in words}
    rows = []
    for name, words in cases.items():
        given = [word.format(data=options.data_dir) for word in words.split()]
        ours, bare, lost, first, peak = alone(_time, given, now(), 3 * options.steps, options.scratch)
        rows.append((name, f"{1000 * ours:.1f}", f"{1000 * bare:.1f}", f"{lost:.0%}", f"{first:.1f}", f"{peak:.0f}"))
        yield Target(name.partition(",")[0], "share of time lost to Trainer and data", most=0.15), lost
    show("A training step", ("task", "scl train, ms", "bare loop, ms", "lost", "first step, s", "peak MiB"), rows)


def _time(words: list[str], launch: float, count: int, scratch: Path) -> tuple[float, ...]:
    batches: list[Any] = []
    turns: list[tuple[float, float]] = []
    first, start, training_step = 0.0, 0.0, TaskTrainer.training_step

    def recording_step(self: TaskTrainer, model: Any, inputs: Any, *rest: Any) -> Any:
        if not first:
            self.add_callback(Turns(self))
        batches.append(inputs)
        return training_step(self, model, inputs, *rest)

    class Turns(TrainerCallback):
        def __init__(self, trainer: TaskTrainer) -> None:
            self.trainer = trainer

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            nonlocal first, start
            first, ours = first or now() - launch, now()
            if ours - start < TURN_SECONDS:
                return
            _bare_loop(self.trainer, batches)
            turns.append(((ours - start) / len(batches), (now() - ours) / len(batches)))
            if len(turns) == 2 + count:  # two to warm up
                raise _Done
            batches.clear()
            start = now()

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    quiet = ["--max_steps=7000", "--eval_strategy=no", "--save_strategy=no", "--load_best_model_at_end=false"]
    with patch.object(TaskTrainer, "training_step", recording_step), suppress(_Done):
        main(["train", *words, *quiet, "--disable_tqdm", f"--output_dir={tempfile.mkdtemp(dir=scratch)}"])
    lost = statistics.median(1 - bare / ours for ours, bare in turns[2:])
    return *map(statistics.median, zip(*turns[2:], strict=True)), lost, first, peak_mib()


def _bare_loop(trainer: Any, batches: list[Any]) -> None:
    """The same model, optimiser, precision and clipping, without Trainer's and accelerate's wrappers."""
    model, args, optimizer = trainer.model, trainer.args, trainer.optimizer.optimizer
    weights, forward = list(model.parameters()), type(model).forward
    for batch in batches:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=args.bf16):
            if isinstance(trainer, TCSSLTrainer):
                logits = forward(model, pixel_values=batch["pixel_values"]).logits.float()
                with torch.no_grad():
                    guesses = trainer.teacher.model(pixel_values=batch["teacher_pixel_values"]).logits.float()
                loss = losses(logits, guesses, batch["labels"], batch["partners"], batch["weights"], args).total(args)
            else:
                loss = forward(model, **batch, loss_only=True).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        if isinstance(trainer, TCSSLTrainer):
            trainer.teacher.on_step_end(args, trainer.state, None)
