"""The language models and the examples that are timed."""

import random
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer, PreTrainedConfig

from benchmarks.measuring import DEVICE, FORK, alone
from scl_hf.data import DataOptions, as_rows, load_splits
from scl_hf.lm.data import TextOptions, choose_format, tokenize
from scl_hf.training.model import IGNORE
from scl_hf.training.shipped import find_recipe

MAX_LENGTH = 1024  # TRL's default
SHIPPED_ROWS = find_recipe("quickstart").parent / "data/quickstart.jsonl"
FILES = {
    "code": "instruct/alpaca/code_alpaca_2k.jsonl",
    "gsm8k": "instruct/alpaca/gsm8k.jsonl",
    "chats": "instruct/formats/sharegpt_toolcall.json",
}
SYSTEM_PROMPTS = {"one system prompt": 1, "ten system prompts": 10}
PROMPT_LENGTH, SHORT_LENGTH, PROMPTED_EXAMPLES = 400, 64, 32  # tokens, tokens, and examples a step
REASONING, TURNS, REASONING_CHATS = "reasoning chats", 6, 2  # answers a chat, and chats a step
# Width, MLP width, layers, heads, key heads, vocabulary, and whether the embeddings are tied.
SHAPES = {
    "llama-2-7b": (4096, 11008, 32, 32, 32, 32000, False),
    "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256, True),
    "tiny": (32, 64, 1, 2, 1, 512, True),
    "small-lfm2": (576, 1536, 12, 9, 3, 16384, True),
    "small-qwen3-moe": (576, 1536, 12, 9, 3, 16384, True),
}
_OTHER_THAN_LLAMA: dict[str, dict[str, Any]] = {
    "small-lfm2": {"model_type": "lfm2", "full_attn_idxs": [1, 4, 7, 10], "block_auto_adjust_ff_dim": False},
    "small-qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 384,
    },
}
GPU_MODELS = ["llama-3.2-1b", "llama-2-7b"]
LARGE = 4e9  # weights, beyond which one GPU cannot train them all in float32
MINIATURE_LAYERS = 2  # under LoRA the first compiles to other code than the rest

Row = dict[str, list[int]]


def shape(name: str) -> PreTrainedConfig:
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip((*keys, "vocab_size", "tie_word_embeddings"), SHAPES[name], strict=True))
    sizes |= _OTHER_THAN_LLAMA.get(name, {"model_type": "llama"})
    return AutoConfig.for_model(**sizes, max_position_embeddings=4096, bos_token_id=0, eos_token_id=0)


def linear_weights(model: str) -> int:
    """Each takes two FLOP a token forward, two for the input's gradient, and two more if it trains."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    return sum(module.weight.numel() for module in network.modules() if isinstance(module, torch.nn.Linear))


@cache
def located(name: str, data_dir: Path | None, scratch: Path) -> str:
    """A hub id or folder as it is. A shape becomes a folder with random weights, which needs no network."""
    if name not in SHAPES:
        return name
    texts = [data_dir / file for file in FILES.values()] if data_dir else [SHIPPED_ROWS]
    alone(_save_random, shape(name), texts, scratch / name, context=FORK)
    return str(scratch / name)


@cache
def miniature(model: str, scratch: Path) -> str:
    """Two layers like those of `model`, with random weights. The vocabulary shrinks alike, and so keeps its share."""
    config, folder = AutoConfig.from_pretrained(model), scratch / "miniature" / model.strip("/")
    layers = min(MINIATURE_LAYERS, config.num_hidden_layers)
    config.vocab_size = config.vocab_size * layers // config.num_hidden_layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    config.num_hidden_layers, config.bos_token_id, config.eos_token_id, config.pad_token_id = layers, 0, 0, None
    alone(_save_random, config, [SHIPPED_ROWS], folder, context=FORK)
    return str(folder)


def _save_random(config: PreTrainedConfig, texts: list[Path], folder: Path) -> None:
    lines = (line for file in texts for line in file.read_text(encoding="utf-8").splitlines())
    GPT2Tokenizer().train_new_from_iterator(lines, config.vocab_size, show_progress=False).save_pretrained(folder)
    torch.manual_seed(0)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def steps_of(model: str, data: str, data_dir: Path | None, tokens: int, count: int) -> list[list[Row]]:
    """Steps of equally many sequences, the largest first. Each is sorted, for the peers' sake.

    A step has about `tokens` tokens, unless `data` fixes its size.
    """
    tokenizer, source = AutoTokenizer.from_pretrained(model), {REASONING: "gsm8k"}.get(data, data)
    file = data_dir / FILES.get(source, FILES["code"]) if data_dir else SHIPPED_ROWS
    raw, _ = load_splits(DataOptions(dataset_name=str(file), eval_size=0, max_train_samples=2000), seed=1)
    if data == REASONING:
        size = TURNS * REASONING_CHATS
        rows = _reasoning_chats([row.values for row in raw.head(size * count)], tokenizer)
    else:
        rows = _tokenized(raw, tokenizer, TextOptions(max_length=MAX_LENGTH))
        if data == "chats":
            rows = [row for row in rows if length([row]) >= 0.75 * MAX_LENGTH] or rows
        size = max(1, round(tokens * len(rows) / length(rows)))
        size = 4 * round(size / 4) if size > 2 else size  # so that it splits into micro-batches
    if data in SYSTEM_PROMPTS:
        rows, size = _under_system_prompts(rows, SYSTEM_PROMPTS[data]), PROMPTED_EXAMPLES
    rows *= -(-size * count // len(rows))
    steps = [sorted(rows[n * size : (n + 1) * size], key=lambda row: length([row])) for n in range(count)]
    return within_vocabulary(sorted(steps, key=length, reverse=True), model)


def _tokenized(raw: Any, tokenizer: Any, text: TextOptions) -> list[Row]:
    choose_format(tokenizer, raw, text)
    rows: list[Row] = tokenize(raw, tokenizer, text, log=False).select_columns(["input_ids", "labels"]).to_list()
    return rows


def _under_system_prompts(rows: list[Row], count: int) -> list[Row]:
    """The short examples, each after one of `count` stretches of other text, drawn at random and not learned."""
    text, draw = [token for row in reversed(rows) for token in row["input_ids"]], random.Random(0)
    prompts = [text[n * PROMPT_LENGTH : (n + 1) * PROMPT_LENGTH] for n in range(count)]
    return [
        {"input_ids": draw.choice(prompts) + row["input_ids"], "labels": [IGNORE] * PROMPT_LENGTH + row["labels"]}
        for row in [row for row in rows if length([row]) <= SHORT_LENGTH] or rows
    ]


def _reasoning_chats(examples: list[Any], tokenizer: Any) -> list[Row]:
    """A worked solution is the reasoning, and its last line the answer. Qwen 3's template drops earlier reasoning."""
    turns = [
        turn
        for example in examples
        for solution in [example["output"].strip()]
        for turn in (
            {"role": "user", "content": example["instruction"]},
            {"role": "assistant", "reasoning_content": solution, "content": solution.splitlines()[-1]},
        )
    ]
    chats = [{"messages": turns[start : start + 2 * TURNS]} for start in range(0, len(turns), 2 * TURNS)]
    template = str(files("trl") / "chat_templates/qwen3.jinja")
    return _tokenized(as_rows(chats), tokenizer, TextOptions(max_length=None, chat_template_path=template))


def within_vocabulary(steps: list[list[Row]], model: str) -> list[list[Row]]:
    """A miniature has no embedding for most tokens, nor has a shape for those that a template adds."""
    size = AutoConfig.from_pretrained(model).vocab_size
    return [
        [{key: [x if x == IGNORE else x % size for x in values] for key, values in row.items()} for row in rows]
        for rows in steps
    ]


def length(rows: list[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)
