"""Full fine-tuning under ZeRO-3 on all GPUs. As a script, this is one rank."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from datasets import Dataset

from benchmarks.gpu_check.testing import MISSING
from benchmarks.launching import launcher, rank_environment
from benchmarks.measuring import BF16, DEVICE, peak_mib
from benchmarks.speed.inputs import LARGE, linear_weights, located, steps_of
from scl_hf import SCLTrainer, SCLTrainingArguments
from scl_hf.text import table

LIMIT = 0.05
BYTES_A_WEIGHT = 24  # 16 for the weight, its gradient and AdamW, and room for a batch


def run(options: argparse.Namespace) -> tuple[str, bool]:
    if options.ranks < 2:
        return "Not run: it needs several GPUs.", True
    if not find_spec("deepspeed"):
        return MISSING.format("deepspeed"), False
    rows, passed = [], True
    for name in options.models:
        model = located(name, None, options.scratch)
        weights = linear_weights(model)
        if options.gib and BYTES_A_WEIGHT * weights > options.ranks * options.gib * 2**30:
            rows.append([name, "does not fit", "", "", ""])
            continue
        steps = steps_of(model, "", None, options.tokens * options.ranks, options.warmup + options.steps)
        job = {"model": model, "steps": steps, "ranks": options.ranks, "folder": str(options.scratch)}
        history, mib = _train(job, launcher("zero3", options.ranks))
        errors = []
        if weights <= LARGE:
            expected, _ = _train(job, [])
            pairs = list(zip(history, expected, strict=True))
            errors = [max(abs(ours[key] / one[key] - 1) for ours, one in pairs) for key in ("loss", "grad_norm")]
        passed &= all(error <= LIMIT for error in errors)
        rate = statistics.median(entry["tokens_per_second"] for entry in history[options.warmup :])
        rows.append([name, f"{rate:,.0f}", f"{mib / 2**10:.1f}", *([f"{error:.1e}" for error in errors] or ["", ""])])
    text = (
        f"All weights train on {options.ranks} ranks, with activation checkpointing. Where they fit on one GPU, "
        f"the last columns give the largest relative difference from that run in any step. The limit is {LIMIT}."
    )
    return f"{text}\n\n{table(('shape', 'tokens/s', 'peak GiB of a rank', 'loss', 'gradient norm'), rows)}", passed


def _train(job: dict, launch: list[str]) -> tuple[list[dict[str, float]], float]:
    file = Path(job["folder"], "job.json")
    file.write_text(json.dumps(job))
    subprocess.run([sys.executable, *launch, "-m", __name__, file], env=rank_environment(), check=True, timeout=900)
    return json.loads(file.with_name("result.json").read_text())


def _rank(model: str, steps: list, ranks: int, folder: str) -> None:
    if DEVICE.type == "cpu":
        import_module("tests.distributed.on_cpus")
    size = max(1, len(steps[0]) // ranks)
    args = SCLTrainingArguments(
        folder,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=ranks // int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=len(steps),
        dataloader_drop_last=True,
        activation_checkpointing=True,
        bf16=BF16,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = SCLTrainer(model, args, train_dataset=Dataset.from_list([row for step in steps for row in step]))
    trainer.train()
    if trainer.is_world_process_zero():
        history = [entry for entry in trainer.state.log_history if "loss" in entry]
        Path(folder, "result.json").write_text(json.dumps([history, peak_mib()]))
    trainer.accelerator.wait_for_everyone()
    os._exit(0)  # DeepSpeed's threads can abort a process while Python shuts down


if __name__ == "__main__":
    _rank(**json.loads(Path(sys.argv[1]).read_text()))
