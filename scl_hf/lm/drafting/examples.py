"""What a drafter learns from: the data's answers, and the model's own answers to the data's prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from transformers.utils.logging import tqdm

from scl_hf.data import as_rows
from scl_hf.data.cache import kept
from scl_hf.data.hashing import hash_values
from scl_hf.data.sampling import subset
from scl_hf.drafter.teacher import Example
from scl_hf.errors import InputError
from scl_hf.lm.batch_generation import context_length, generate_all
from scl_hf.lm.data import Prompt, PromptEncoder
from scl_hf.training.collation import content_key
from scl_hf.training.model import IGNORE


class Source(NamedTuple):
    """One example of the data."""

    prompt: list[int]  # before one of its answers
    sequences: list[Example]  # with all its answers learned; none for a prompt alone
    answer_length: int | None  # of the data's answer to `prompt`


def read_sources(data: Any, tokenizer: Any, args: Any, name: str, limit: int) -> list[Source]:
    """Up to `limit` examples in any format that a fine-tune takes, or prompts alone."""
    if isinstance(data, list) and data and isinstance(data[0], Source):
        return data
    encoder, longest = PromptEncoder(tokenizer, args), args.max_length or 2**31
    read = (encoder.read(row) for row in subset(as_rows(data, name), limit, args.seed_for_data))
    sources = [_source(fitting, longest) for prompts in read if (fitting := _fitting(prompts, longest))]
    if not sources:
        raise InputError(f"The {name} data has no prompt that is shorter than max_length. Raise it.")
    return sources


def _fitting(prompts: list[Prompt], longest: int) -> list[Prompt]:
    if len(prompts) == 1 and not prompts[0].messages and not prompts[0].reference_ids:  # plain text
        tokens = prompts[0].input_ids[:longest]
        start = max(1, len(tokens) // 4)
        prompts = [Prompt(tokens[:start], reference_ids=tokens[start:])]
    return [prompt for prompt in prompts if len(prompt.input_ids) < longest - 1]


def _source(prompts: list[Prompt], longest: int) -> Source:
    sequences: list[Example] = []
    for prompt in (prompt for prompt in prompts if prompt.reference_ids):
        sequence = example(prompt.input_ids, prompt.reference_ids[: longest - len(prompt.input_ids)])
        before = sequences[-1] if sequences else None
        if before and prompt.input_ids[: len(before["labels"])] == before["input_ids"]:  # the chat goes on
            sequence["labels"][: len(before["labels"])] = sequences.pop()["labels"]
        sequences.append(sequence)
    chosen = prompts[content_key(prompts[-1].input_ids) % len(prompts)]
    return Source(chosen.input_ids, sequences, len(chosen.reference_ids) or None)


def example(prompt: list[int], answer: list[int]) -> Example:
    return {"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer}


def own_answers(model: Any, sources: Sequence[Source], max_new_tokens: int, args: Any) -> list[Example]:
    """Greedy answers, which the ranks share out. They are cached, so that a resumed run need not write them again."""
    prompts = [source.prompt for source in sources if len(source.prompt) < context_length(model)]
    mine = prompts[args.process_index :: args.world_size]

    def write(folder: Path) -> None:
        quiet = args.disable_tqdm or not args.should_log
        answers = tqdm(
            generate_all(model, mine, max_new_tokens, denoising_steps=1), "Answering", len(mine), disable=quiet
        )
        (folder / "answers.json").write_text(json.dumps([answer for _, answer in sorted(answers)]))

    answers = []
    if mine:
        with torch.no_grad():  # these tell the weights apart, without hashing them all
            logits = model(input_ids=torch.tensor([mine[0][-16:]], device=model.device)).logits[0, -1].tolist()
        key = hash_values(mine, max_new_tokens, logits, model.generation_config.to_diff_dict())
        answers = json.loads((kept(f"answers-{key}", write) / "answers.json").read_bytes())
    shares = gather_object([answers])
    return [example(prompt, shares[index % len(shares)][index // len(shares)]) for index, prompt in enumerate(prompts)]
