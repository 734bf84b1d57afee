"""Where answers part from stock `generate`'s, and whether the task's score moves. Run it in bf16."""

import re
from collections.abc import Iterator
from functools import partial
from statistics import mean, median, stdev
from typing import Any

import torch

from benchmarks.drafter.cases import Case
from benchmarks.measuring import DEVICE, Finding, show
from scl_hf.lm.data import Prompt, PromptEncoder
from scl_hf.lm.inference import load_for_inference


def score(kind: str, answer: dict[str, Any], reference: dict[str, Any]) -> float:
    """GSM8K: the last equation's result. Tools: the exact calls. Otherwise the F1 of the two sets of words."""
    if kind == "tools":
        made, wanted = ([call["function"] for call in each.get("tool_calls", [])] for each in (answer, reference))
        return made == wanted
    texts = [message["content"].replace(",", "").lower() for message in (answer, reference)]
    if kind == "gsm8k":
        ours, right = (re.findall(r"\d+(?:\.\d+)?", text.rpartition("=")[2])[:1] for text in texts)
        return bool(right) and ours == right
    words, expected = (set(text.split()) for text in texts)
    return 2 * len(words & expected) / max(1, len(words) + len(expected))


@torch.no_grad()
def gap(exact: Any, prompt: Prompt, first: list[int], second: list[int]) -> float:
    """The distance in float32 between the logits of the two tokens at which the answers part."""
    shared = next(at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    logits = exact(input_ids=torch.tensor([prompt.input_ids + first[:shared]], device=DEVICE)).logits[0, -1]
    return float((logits[first[shared]] - logits[second[shared]]).abs())


def run(case: Case) -> Iterator[Finding]:
    prompts, encoder = case.test_prompts()[: case.options.agreement_prompts], PromptEncoder(case.loaded[1])
    sides: dict[str, dict[str, Any]] = {"stock generate": {}, "with the drafter": {"drafter": case.drafter}}
    if not case.options.no_agreement_lookup:
        sides["prompt lookup"] = {"prompt_lookup_num_tokens": 5}

    def answer(prompt: Prompt) -> dict[str, list[int]]:
        return {side: case.generate([prompt.input_ids], **keys)[0] for side, keys in sides.items()}

    answers = [case.stored(f"agreement-{case.dtype}-{n}", partial(answer, prompt)) for n, prompt in enumerate(prompts)]
    exact, rows, stock_scores = load_for_inference(case.model_folder, "float32")[0], [], list[float]()
    for side in sides:
        triples = [(prompt, each[side], each["stock generate"]) for prompt, each in zip(prompts, answers, strict=True)]
        gaps = [gap(exact, *triple) for triple in triples if triple[1] != triple[2]]
        scores = [score(case.kind, encoder.parse(prompt, tokens), prompt.reference) for prompt, tokens, _ in triples]
        stock_scores = stock_scores or scores
        changes = [ours - stock for ours, stock in zip(scores, stock_scores, strict=True)]
        rows.append(
            (
                side,
                len(prompts) - len(gaps),
                *(f"{x:.3f}" for x in (median(gaps or [0]), max(gaps or [0]), mean(scores))),
                sum(map(bool, changes)),
                f"{mean(changes):+.3f} ± {1.96 * stdev(changes) / len(changes) ** 0.5:.3f}",
            )
        )
    header = (
        "side",
        "equal to stock's",
        "median gap of the logits where they part",
        "largest gap",
        "task score",
        "scores that differ",
        "change, with its 95% interval",
    )
    show(f"{case}, {case.dtype}: {len(prompts)} greedy answers", header, rows)
    yield from ()
