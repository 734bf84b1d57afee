"""Small tokenizers whose tokens merge across seams, and reading prepared rows back as text."""

from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from scl_hf.data import DataOptions, load_splits
from scl_hf.lm.data import TextOptions, choose_format, tokenize

TRL = find_spec("trl")
TRL_TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []


def _wrapped(backend, bos):
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def _model(alphabet, merges, **options):
    names = ["<s>", "</s>", *alphabet, *map("".join, merges)]
    return models.BPE({name: index for index, name in enumerate(names)}, merges, **options)


def byte_pair_tokenizer(bos=True):
    merges = [("Ċ", "Ċ"), ("Ġ", "a"), ("a", "b"), ("Ċ", "a"), ("b", "b")]
    backend = Tokenizer(_model(sorted(pre_tokenizers.ByteLevel.alphabet()), merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return _wrapped(backend, bos)


def sentence_piece_tokenizer(normalized_eos=False):
    """Puts a space before every piece of text, as Llama 2's does."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "<", "/", "s", ">"]
    backend = Tokenizer(_model(alphabet, [("▁", "a"), ("a", "b"), ("b", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = _wrapped(backend, bos=True)
    tokenizer.add_tokens([AddedToken("</s>", normalized=normalized_eos, special=True)], special_tokens=True)
    return tokenizer


def trl_template(name):
    if not TRL_TEMPLATES:
        pytest.skip("trl, which ships real chat templates, is not installed")
    return str(TRL_TEMPLATES[0].with_stem(name))


def function(name, description, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **extras):
    return {"role": "assistant", "content": content, **extras}


def chat(*texts):
    return {"messages": [(assistant if index % 2 else user)(text) for index, text in enumerate(texts)]}


def from_file(path):
    return load_splits(DataOptions(dataset_name=str(path), eval_size=0), 0)[0]


def served(tokenizer, messages, **kwargs):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **kwargs)


def prepared(rows, tokenizer, pack=False, **options):
    choose_format(tokenizer, rows, TextOptions(**options))
    return tokenize(rows, tokenizer, TextOptions(**options), pack=pack)


def spans(example):
    """The start and the ids of each run of learned tokens."""
    for is_learned, run in groupby(enumerate(example["labels"]), lambda pair: pair[1] != -100):
        positions, ids = map(list, zip(*run, strict=True))
        if is_learned:
            assert ids == [example["input_ids"][position] for position in positions]
            yield positions[0], ids


def learned(dataset, tokenizer):
    return [tokenizer.decode(ids) for example in dataset for _, ids in spans(example)]


def seen(dataset, tokenizer):
    return [tokenizer.decode(example["input_ids"]) for example in dataset]
