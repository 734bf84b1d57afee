"""The ways to fine-tune that are compared. Each runs in a process of its own, a step at a time."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch._dynamo.utils import calculate_time_spent
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from benchmarks.measuring import BF16, DEVICE, FORK, now, peak_mib
from benchmarks.speed.inputs import Row
from scl_hf import SCLTrainer, SCLTrainingArguments
from scl_hf.cli.main import main
from scl_hf.training.allocator import reusing_memory


class Side(NamedTuple):
    library: str  # command, scl, trainer, trl or trl defaults
    passes: int = 1  # micro-batches a step
    attention: str | None = None
    compiled: bool = False
    options: tuple[tuple[str, Any], ...] = ()
    padding: int | None = None  # to a multiple of this
    padding_free: bool = False


class Job(NamedTuple):
    model: str
    steps: list[list[Row]]
    lora: bool
    pure_bf16: bool  # trained weights too, where float32 ones would not fit


class Step(NamedTuple):
    seconds: float  # less those spent compiling, since a new shape can ask for that in any step
    peak_mib: float
    processor_seconds: float


class Runner:
    """A side's process. `steps` ends early if it fails, as for want of memory."""

    def __init__(self, side: Side, job: Job, scratch: Path) -> None:
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=_work, args=(side, job, theirs, scratch), daemon=True)
        self.steps: list[Step] = []
        self.process.start()
        theirs.close()
        self.failed = False
        self._receive()

    def step(self) -> None:
        with suppress(ConnectionError):
            self.pipe.send(None)
        self._receive()

    def _receive(self) -> None:
        try:
            self.steps.append(Step(*self.pipe.recv()))
        except (EOFError, ConnectionError):
            self.failed = True

    def close(self) -> None:
        self.process.terminate()
        self.process.join()


def _work(side: Side, job: Job, pipe: Connection, scratch: Path) -> None:
    def wait_for_turn(step: Step) -> None:
        pipe.send(tuple(step))
        pipe.recv()

    train(side, job, scratch, wait_for_turn)


def _clocks() -> tuple[float, float]:
    return now() - calculate_time_spent()["total_wall_time"], time.process_time()


def train(side: Side, job: Job, scratch: Path, after_step: Callable[[Step], None]) -> None:
    """For a process of its own, which this silences."""

    class Pace(TrainerCallback):
        def on_train_begin(self, *args: Any, model: Any, optimizer: Any, **kwargs: Any) -> None:
            # With the optimiser's state in place, the step that warms up takes all the memory that later ones need.
            for weight in model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
            optimizer.step()
            model.zero_grad()
            self.start = _clocks()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            seconds, processor_seconds = (end - start for start, end in zip(self.start, _clocks(), strict=True))
            after_step(Step(seconds, peak_mib(), processor_seconds))
            self.start = _clocks()

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    size, rows = len(job.steps[0]), [row for step in job.steps for row in step]
    passes = min(side.passes, size)
    settings = {
        "output_dir": tempfile.mkdtemp(dir=scratch),
        "per_device_train_batch_size": size // passes,
        "gradient_accumulation_steps": passes,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "learning_rate": 2e-5,
        "bf16": BF16,
        "use_cpu": DEVICE.type == "cpu",
        "save_strategy": "no",
        "disable_tqdm": True,
        **dict(side.options),
    }
    with patch.object(transformers.trainer, "DEFAULT_CALLBACKS", [*transformers.trainer.DEFAULT_CALLBACKS, Pace]):
        {"command": _command, "scl": _ours}.get(side.library, _peer)(side, job, rows, settings)


def _adapter(job: Job) -> LoraConfig | None:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if job.lora else None


def _command(side: Side, job: Job, rows: list[Row], settings: dict[str, Any]) -> None:
    data, recipe = (Path(f"{settings['output_dir']}.{ending}") for ending in ("jsonl", "yaml"))
    data.write_text("\n".join(map(json.dumps, rows)))
    settings |= {"model_name_or_path": job.model, "dataset_name": str(data), "eval_size": 0}
    settings |= {"use_peft": job.lora, "lora_dropout": 0} | ({"dtype": "bfloat16"} if job.pure_bf16 else {})
    recipe.write_text(json.dumps(settings))
    main(["train", str(recipe)])


def _ours(side: Side, job: Job, rows: list[Row], settings: dict[str, Any]) -> None:
    loading = {"dtype": torch.bfloat16} if job.pure_bf16 else None
    args = SCLTrainingArguments(**settings, torch_compile=side.compiled, model_init_kwargs=loading)
    SCLTrainer(job.model, args, train_dataset=Dataset.from_list(rows), peft_config=_adapter(job)).train()


def _peer(side: Side, job: Job, rows: list[Row], settings: dict[str, Any]) -> None:
    """A tuned one has no activation checkpointing, holds frozen weights in bf16, and gets our allocator settings."""
    tuned = side.library != "trl defaults"
    dtype = torch.bfloat16 if job.pure_bf16 or (tuned and job.lora and BF16) else torch.float32
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, attn_implementation=side.attention)
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if side.compiled:  # the layers share their code, so each is not compiled anew
        torch.compiler.config.recompile_limit = 64  # past it, a layer would silently run uncompiled
        model.loss_function = torch.compile(model.loss_function, dynamic=True)
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    shared = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    if side.library == "trainer":
        model = get_peft_model(model, _adapter(job)) if job.lora else model
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=side.padding)
        collator = transformers.DataCollatorWithFlattening() if side.padding_free else collator
        trainer = Trainer(model, TrainingArguments(**settings), collator, **shared)
    else:
        from trl import SFTConfig, SFTTrainer

        settings |= {"activation_checkpointing": False} if tuned else {}
        settings |= {"padding_free": True, "max_length": None} if side.padding_free else {}
        trainer = SFTTrainer(model, SFTConfig(**settings), peft_config=_adapter(job), **shared)
    with reusing_memory(DEVICE) if tuned else nullcontext():
        trainer.train()
