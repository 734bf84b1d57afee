"""The language models and the rows that are timed."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer, LlamaConfig

from benchmarks.measuring import DEVICE, alone
from scl_hf.data import DataOptions, load_splits
from scl_hf.lm.data import TextOptions, choose_format, tokenize
from scl_hf.training.shipped import find_recipe

MAX_LENGTH = 1024  # TRL's default
SHIPPED_ROWS = find_recipe("quickstart").parent / "data/quickstart.jsonl"
FILES = {
    "code": "instruct/alpaca/code_alpaca_2k.jsonl",
    "gsm8k": "instruct/alpaca/gsm8k.jsonl",
    "chats": "instruct/formats/sharegpt_toolcall.json",
}
# Width, MLP width, layers, heads, key heads, vocabulary, and whether the embeddings are tied.
SHAPES = {
    "llama-2-7b": (4096, 11008, 32, 32, 32, 32000, False),
    "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256, True),
    "tiny": (32, 64, 1, 2, 1, 512, True),
}
GPU_MODELS = ["llama-3.2-1b", "llama-2-7b"]
LARGE = 4e9  # weights, beyond which one GPU cannot train them all in float32

Row = dict[str, list[int]]


def shape(name: str) -> LlamaConfig:
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip((*keys, "vocab_size", "tie_word_embeddings"), SHAPES[name], strict=True))
    return LlamaConfig(**sizes, max_position_embeddings=4096, bos_token_id=0, eos_token_id=0)


def linear_weights(model: str) -> int:
    """Each takes two FLOP a token forward, two for the input's gradient, and two more if it trains."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    return sum(module.weight.numel() for module in network.modules() if isinstance(module, torch.nn.Linear))


@cache
def located(name: str, data_dir: Path | None, scratch: Path) -> str:
    """A hub id or folder as it is. A shape becomes a folder with random weights, which needs no network."""
    if name in SHAPES:
        alone(_save_random, name, data_dir, scratch / name)
    return str(scratch / name) if name in SHAPES else name


def _save_random(name: str, data_dir: Path | None, folder: Path) -> None:
    config = shape(name)
    files = [data_dir / file for file in FILES.values()] if data_dir else [SHIPPED_ROWS]
    texts = (line for file in files for line in file.read_text(encoding="utf-8").splitlines())
    GPT2Tokenizer().train_new_from_iterator(texts, config.vocab_size, show_progress=False).save_pretrained(folder)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def steps_of(model: str, data: str, data_dir: Path | None, tokens: int, count: int) -> list[list[Row]]:
    """Steps of equally many rows and about `tokens` tokens, the largest first. Each is sorted, for the peers' sake."""
    file = data_dir / FILES[data] if data_dir else SHIPPED_ROWS
    raw, _ = load_splits(DataOptions(dataset_name=str(file), eval_size=0, max_train_samples=2000), seed=1)
    tokenizer, text = AutoTokenizer.from_pretrained(model), TextOptions(max_length=MAX_LENGTH)
    choose_format(tokenizer, raw, text)
    rows: list[Any] = tokenize(raw, tokenizer, text).select_columns(["input_ids", "labels"]).to_list()
    if data == "chats":
        rows = [row for row in rows if length([row]) >= 0.75 * MAX_LENGTH] or rows
    size = max(1, round(tokens * len(rows) / length(rows)))
    size = 4 * round(size / 4) if size > 2 else size  # so that it splits into passes
    rows *= -(-size * count // len(rows))
    steps = [sorted(rows[n * size : (n + 1) * size], key=lambda row: length([row])) for n in range(count)]
    return sorted(steps, key=length, reverse=True)


def length(rows: list[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)
