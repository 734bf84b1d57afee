"""SCL training beside plain fine-tuning with TRL and with the stock Trainer, and the memory that the loss takes.

    python benchmarks/training.py --data ROWS.jsonl

Every side trains the same model on the same tokenised rows in the same order, with the same precision, optimiser and
rows a step, in a process of its own. The first steps of each are a warm-up and are not timed. On a CPU the
tuned peers get our allocator settings too.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from scl_hf import SCLTrainer, SCLTrainingArguments
from scl_hf.data import DataOptions, load_splits
from scl_hf.lm.compilation import compile_layers
from scl_hf.lm.data import TextOptions, choose_format, tokenize
from scl_hf.lm.loss import VocabularyProjection
from scl_hf.training.allocator import reusing_memory
from scl_hf.training.hardware import default_device, has_fast_bf16

DEVICE = default_device()
OURS, TRL_DEFAULTS = "SCL", "TRL, defaults"
NO_RECOMPUTING = {"activation_checkpointing": False}
EAGER = {"attn_implementation": "eager"}  # in bf16 on a CPU, faster than stock sdpa
# Name: library, rows a forward pass (None for the whole step), options. The fastest peer counts as the best tuning.
SIDES: dict[str, tuple[str, int | None, dict[str, Any]]] = {
    OURS: ("scl", None, {}),
    "SCL, compiled": ("scl", None, {"torch_compile": True}),
    "ours, supervised": ("scl", None, {"objective": "supervised"}),
    TRL_DEFAULTS: ("trl", None, {}),
    "TRL, one row a pass, eager": ("trl", 1, NO_RECOMPUTING | EAGER),
    "TRL, padding-free": ("trl", None, {"padding_free": True, "max_length": None, **NO_RECOMPUTING}),
    "Trainer, one row a pass": ("trainer", 1, {}),
    "Trainer, one row a pass, eager, compiled": ("compiled trainer", 1, EAGER),
    "Trainer, two rows a pass, eager, compiled": ("compiled trainer", 2, EAGER),
}


def now() -> float:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def peak_mib() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())


def train(side: str, rows: list[dict[str, list[int]]], options: argparse.Namespace) -> tuple[float, float]:
    """Real tokens a second after the warm-up, and the peak memory."""
    library, per_pass, extra = SIDES[side]
    extra = dict(extra)
    attention = extra.pop("attn_implementation", None)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, attn_implementation=attention)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "per_device_train_batch_size": per_pass or options.rows,
            "gradient_accumulation_steps": options.rows // (per_pass or options.rows),
            "num_train_epochs": 1,
            "train_sampling_strategy": "sequential",
            "learning_rate": 2e-5,
            "bf16": has_fast_bf16(DEVICE),
            "use_cpu": DEVICE.type == "cpu",
            "save_strategy": "no",
            "disable_tqdm": True,
            **extra,
        }
        shared = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer, "callbacks": [clock]}
        if library == "scl":
            trainer = SCLTrainer(model, SCLTrainingArguments(**settings), **shared)
        elif library == "trl":
            from trl import SFTConfig, SFTTrainer

            trainer = SFTTrainer(model, SFTConfig(**settings), **shared)
        else:
            if library == "compiled trainer":
                compile_layers(model.model)
            trainer = Trainer(model, TrainingArguments(**settings), DataCollatorForSeq2Seq(tokenizer), **shared)
        with nullcontext() if side == TRL_DEFAULTS else reusing_memory(DEVICE):
            trainer.train()
    tokens = sum(len(row["input_ids"]) for row in rows[options.warmup * options.rows :])
    return tokens / (clock.times[-1] - clock.times[options.warmup - 1]), peak_mib()


def loss_memory(tokens: int = 4096, width: int = 576, vocabulary: int = 49_152) -> float:
    """MiB that both terms and their backward pass add to the peak, the vocabulary matrix's gradient included."""
    projection = VocabularyProjection(width, vocabulary, bias=False, device=DEVICE)
    first, second = (torch.randn(tokens, width, device=DEVICE, requires_grad=True) for _ in range(2))
    labels = torch.randint(vocabulary, (tokens,), device=DEVICE)
    before = peak_mib()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=has_fast_bf16(DEVICE)):
        loss = projection.cross_entropy(first, labels=labels, cap=None)[0]
        loss = loss + projection.logit_mse(first, other=second, cap=None)
    loss.backward()
    return peak_mib() - before


def matrix_limit(name: str) -> float:
    """Tokens a second if a step were nothing but its six FLOP a weight and token, at this machine's best rate."""
    dtype, size = torch.bfloat16 if has_fast_bf16(DEVICE) else torch.float32, 1024 if DEVICE.type == "cpu" else 8192
    matrix, times = torch.randn(size, size, device=DEVICE, dtype=dtype), []
    for _ in range(30):
        start = now()
        matrix @ matrix
        times.append(now() - start)
    model = AutoModelForCausalLM.from_pretrained(name)
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    return 2 * size**3 / min(times) / (6 * weights)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shared = os.environ.get("SCL_DATA_DIR")
    sample = shared and str(Path(shared, "instruct/alpaca/alpaca_en_demo.jsonl"))
    parser.add_argument("--data", default=sample, required=not sample, help="default: a file in SCL_DATA_DIR")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=16, help="rows a step, an even number")
    parser.add_argument("--warmup", type=int, default=2, help="steps that are not timed, at least 1")
    parser.add_argument("--steps", type=int, default=6, help="steps that are timed")
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    options = parser.parse_args()

    count, text = options.rows * (options.warmup + options.steps), TextOptions(max_length=1024)
    raw, _ = load_splits(DataOptions(dataset_name=options.data, eval_size=0, max_train_samples=count), seed=0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    choose_format(tokenizer, raw, text)
    rows = tokenize(raw, tokenizer, text).to_list()

    results = {side: alone(train, side, rows, options) for side in dict.fromkeys([OURS, *options.sides])}
    limit, memory, ours = alone(matrix_limit, options.model), alone(loss_memory), results[OURS][0]
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"\n{hardware}, {'bf16' if has_fast_bf16(DEVICE) else 'float32'}\n")
    print("| side | tokens a second | SCL's speed over it | peak MiB |\n|---|---|---|---|")
    for side, (rate, peak) in results.items():
        print(f"| {side} | {rate:.0f} | {ours / rate:.2f} | {peak:.0f} |")
    print(f"| matrix products alone | {limit:.0f} | {ours / limit:.2f} | |")
    print(f"\nThe loss at 4,096 tokens and a vocabulary of 49,152 takes {memory:.0f} MiB.")


if __name__ == "__main__":
    main()
