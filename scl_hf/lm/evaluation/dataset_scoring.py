"""Scoring a model on a user's own examples."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from scl_hf.data.hashing import hash_values
from scl_hf.errors import InputError
from scl_hf.lm.chat import as_text
from scl_hf.lm.data import Prompt
from scl_hf.lm.data.examples import Message
from scl_hf.lm.evaluation.answering import Answerer, Reply
from scl_hf.lm.evaluation.identity import provenance
from scl_hf.lm.evaluation.metrics import DESCRIPTIONS, Metrics, with_unmarked_calls
from scl_hf.report.results import Answer, Metric, Result


def questions_hash(answerer: Answerer) -> str:
    """Of the examples' content and not of their tokens, so that models with other templates can be paired."""
    content = [
        [(p.messages, p.tools, p.reference) if p.messages else _text(answerer, p) for p in turns]
        for turns in answerer.prompts
    ]
    options = answerer.options
    return hash_values(
        json.dumps([content, options.new_tokens, options.chat_template_kwargs], sort_keys=True, default=str)
    )


def _text(answerer: Answerer, prompt: Prompt) -> str:
    return str(answerer.tokenizer.decode(prompt.input_ids + prompt.reference_ids, skip_special_tokens=True))


def score(
    answerer: Answerer, model: str, name: str, cache_dir: Path, protocol: dict[str, Any], rank: int = 0, ranks: int = 1
) -> Result:
    """Each answer in an example is asked for, after the example's own earlier turns. Plain text has only an NLL."""
    found = [(index, prompt) for index, turns in enumerate(answerer.prompts) for prompt in turns]
    questions = [(index, prompt) for index, prompt in found if prompt.reference or not prompt.messages]
    if not questions:
        raise InputError(f"{name} holds no answers to compare with. To answer its prompts, use `scl predict`.")
    prompts = [prompt for _, prompt in questions]
    cache, share = answerer.cache(cache_dir, rank), prompts[rank::ranks]
    replies = iter(answerer.replies([prompt for prompt in share if prompt.reference], cache))
    outcomes = [
        (next(replies) if prompt.reference else None, likelihood)
        for prompt, likelihood in zip(share, answerer.likelihoods(share, cache), strict=True)
    ]
    shares = gather_object([outcomes]) if ranks > 1 else [outcomes]

    metrics = Metrics(prompts)
    answers = [
        _answer(answerer, metrics, name, index, prompt, *shares[number % ranks][number // ranks])
        for number, (index, prompt) in enumerate(questions)
    ]
    return Result(
        benchmark=name,
        provenance=provenance(model, answerer.model, answerer.model_hash, answerer.steps, answerer.prompt_format),
        protocol={"summary": _summary(answerer, questions, len(found) - len(questions)), **protocol},
        questions_hash=questions_hash(answerer),
        first_prompt=answerer.tokenizer.decode(prompts[0].input_ids),
        metrics={metric: _mean(metric, answers) for metric in metrics.ranked([answer.scores for answer in answers])},
        answers=answers,
    )


def _answer(
    answerer: Answerer,
    metrics: Metrics,
    name: str,
    index: int,
    prompt: Prompt,
    reply: Reply | None,
    likelihood: tuple[float, int],
) -> Answer:
    (nll, tokens), turns = likelihood, prompt.messages
    if reply and not answerer.tokenizer.response_template:  # it may never have been shown how to mark a call
        reply = reply._replace(message=with_unmarked_calls(reply.message, prompt.tools))
    scores = metrics.score(prompt, reply.message) | {"stopped": float(reply.stopped)} if reply else {}
    question = "\n\n".join(f"{turn['role']}: " * (len(turns) > 1) + _shown(turn) for turn in turns)
    return Answer(
        task=name,
        index=index,
        question=question or answerer.tokenizer.decode(prompt.input_ids),
        gold=_shown(prompt.reference) if prompt.reference else "",
        answer=reply and _shown(reply.message),
        scores=scores | ({"nll": nll / tokens} if tokens else {}),
        weights={"nll": tokens},
    )


def _shown(message: Message) -> str:
    """A call must not look like JSON that is only text."""
    return as_text(message, call_prefix="Call: ")


def _mean(metric: str, answers: Sequence[Answer]) -> Metric:
    values, weights = zip(
        *((a.scores[metric], a.weights.get(metric, 1)) for a in answers if metric in a.scores), strict=True
    )
    value = float(np.average(values, weights=weights))
    return Metric(value=value, higher_is_better=metric != "nll", by_task={}, description=DESCRIPTIONS[metric])


def _summary(answerer: Answerer, questions: Sequence[tuple[int, Prompt]], unanswered: int) -> str:
    examples, asked = len({index for index, _ in questions}), [prompt for _, prompt in questions if prompt.reference]
    facts = [f"{examples:,} examples" + f" with {len(questions):,} answers" * (len(questions) > examples)]
    facts += [f"greedy decoding of at most {answerer.options.new_tokens} tokens"] * bool(asked)
    facts += [f"{unanswered:,} prompts without a reference answer are left out"] * bool(unanswered)
    if too_long := sum(not answerer.fits(prompt) for prompt in asked):
        facts.append(f"{too_long:,} prompts exceed the model's context and count as unanswered")
    return "; ".join(facts) + "."
