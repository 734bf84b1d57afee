"""Tiny models, a tokenizer and rows that need no download."""

import json
import random
import subprocess
import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from scl_hf import SCLForCausalLM, SCLTrainingArguments

VOCABULARY = 258
# The dense decoders, whose layers the tests of the fast path look into.
DENSE = "cohere gemma gemma2 gemma3_text granite llama mistral olmo2 phi3 qwen2 qwen3 smollm3".split()  # noqa: SIM905
QUIRKS = {
    "cohere": {"logit_scale": 0.3},
    "gemma2": {"sliding_window": 5, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.5},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "mistral": {"sliding_window": 5},
    "phi3": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
}


def tokenizer():
    """One token a byte, and a BOS in front, as Llama has."""
    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def chat_tokenizer(*more):
    """With a template whose two tokens come after the vocabulary."""
    extended = tokenizer()
    extended.add_special_tokens({"extra_special_tokens": ["<|end|>", "<|start|>", *more]})
    extended.chat_template = (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    return extended


def settings(architecture, **overrides):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    rest = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "initializer_range": 0.2}
    return sizes | heads | rest | QUIRKS.get(architecture, {}) | overrides


def backbone(architecture="llama", **overrides):
    config = AutoConfig.for_model(architecture, **settings(architecture, **overrides))
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def model(architecture="llama", **overrides):
    """A wrapped backbone whose head does something."""
    wrapped = SCLForCausalLM.from_backbone(backbone(architecture, **overrides))
    torch.nn.init.normal_(wrapped.scl_head.down, std=0.5)
    return wrapped


def save_backbone(folder, architecture="llama", **overrides):
    backbone(architecture, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def batch(lengths=(12, 7, 9), prompt=3, seed=0):
    """Right-padded rows whose first tokens are not learned."""
    ids = torch.randint(2, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    columns = torch.arange(max(lengths))
    mask = columns < torch.tensor(lengths)[:, None]
    return {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask | (columns < prompt), -100),
    }


def rows(count, seed=0):
    """Alpaca rows of uneven length."""
    draw = random.Random(seed)
    words = [draw.choice(["red", "green", "blue", "black"]) for _ in range(count)]
    return [
        {"instruction": f"Say {word} ({index})", "input": "", "output": " ".join([word] * draw.randint(1, 9))}
        for index, word in enumerate(words)
    ]


def write_rows(path, content):
    path.write_text("".join(json.dumps(row) + "\n" for row in content))
    return str(path)


def arguments(folder, **overrides):
    quiet = {"disable_tqdm": True, "logging_steps": 1, "save_strategy": "no", "bf16": False}
    steps = {"max_steps": 3, "learning_rate": 1e-2, "head_learning_rate": 1e-2, "per_device_train_batch_size": 4}
    return SCLTrainingArguments(str(folder), **quiet | steps | overrides)


def logits(of):
    with torch.no_grad():
        return of.eval()(input_ids=batch()["input_ids"].to(of.device)).logits.cpu()


def logged(history, key):
    return [entry[key] for entry in history if key in entry]


def python(*words, **options):
    """Run another Python process, which must succeed, and return what it printed."""
    result = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr.split("[rank1]: Traceback")[0][-5000:]
    return result.stdout
