"""Time and peak memory of going from a JSON Lines file to tokens and labels, beside TRL's SFTTrainer.

    python -m benchmarks.preparation [--rows 50000] [--large_rows 500000] [--data FILE ...]

The rows are Alpaca files, repeated and written as chats. Each measurement has a process and an empty cache of its own.
Imports and loading the tokenizer are not timed; the memory that they take is shown apart.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.measuring import alone, peak_mib, show

MAX_LENGTH = 1024

Preparation = Callable[[], Any]


def write_chats(path: Path, sources: list[Path], count: int) -> None:
    rows = [json.loads(line) for source in sources for line in source.read_bytes().splitlines()]
    with path.open("w") as file:
        for number, row in enumerate(islice(cycle(row for row in rows if row["output"].strip()), count)):
            question = f"{number}. {row['instruction']}\n\n{row['input']}".strip()
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": row["output"]}]
            print(json.dumps({"messages": messages}), file=file)


def ours(path: str, tokenizer: Any) -> Preparation:
    from scl_hf.data import DataOptions, load_splits
    from scl_hf.lm.data import TextOptions, choose_format, tokenize

    def prepare() -> Any:
        rows, _ = load_splits(DataOptions(dataset_name=path, eval_size=0), seed=0)
        options = TextOptions(max_length=MAX_LENGTH)
        choose_format(tokenizer, rows, options)
        return tokenize(rows, tokenizer, options)

    return prepare


def trl(path: str, tokenizer: Any, **options: Any) -> Preparation:
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    args = SFTConfig(os.environ["HF_DATASETS_CACHE"], max_length=MAX_LENGTH, use_cpu=True, bf16=False, **options)

    def prepare() -> Any:
        rows = load_dataset("json", data_files=path, split="train")
        return SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer).train_dataset

    return prepare


def measure(set_up: Callable[[str, Any], Preparation], path: str, model: str) -> list[str]:
    import datasets  # noqa: F401
    from transformers import AutoTokenizer

    prepare = set_up(path, AutoTokenizer.from_pretrained(model))
    before, start = peak_mib(), time.perf_counter()
    dataset = prepare()
    seconds, peak = time.perf_counter() - start, peak_mib()
    tokens = sum(len(ids) for batch in dataset.iter(1000) for ids in batch["input_ids"])
    return [f"{tokens:,}", f"{seconds:.1f}", f"{len(dataset) / seconds:,.0f}", f"{before:,.0f}", f"{peak:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--large_rows", type=int, default=500_000, help="for our preparation alone; 0 skips it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, nargs="+", help="default: $SCL_DATA_DIR/instruct/alpaca/*.jsonl")
    args = parser.parse_args()
    sources = args.data or sorted(Path(os.environ.get("SCL_DATA_DIR", ""), "instruct/alpaca").glob("*.jsonl"))
    if not sources:
        parser.error("set SCL_DATA_DIR, or name Alpaca files with --data")

    runs = [
        ("scl-hf", ours, args.rows),
        ("TRL, answers only", partial(trl, assistant_only_loss=True), args.rows),
        ("TRL, no mask (its default)", trl, args.rows),
        ("scl-hf", ours, args.large_rows),
    ]
    rows = []
    for name, set_up, count in runs:
        with tempfile.TemporaryDirectory() as folder:
            if count:
                os.environ |= {"HF_DATASETS_CACHE": f"{folder}/cache", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
                write_chats(path := Path(folder, "chats.jsonl"), sources, count)
                rows.append((name, f"{count:,}", *alone(measure, set_up, str(path), args.model)))
    show("Preparing data", ("", "rows", "tokens", "seconds", "rows/s", "MiB after imports", "peak MiB"), rows)


if __name__ == "__main__":
    main()
