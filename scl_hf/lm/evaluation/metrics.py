"""Scores of generated answers against the references of a test set. The references alone decide which apply."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from statistics import median
from typing import Any

from sacrebleu.metrics import CHRF

from scl_hf.lm.data import Prompt
from scl_hf.lm.data.examples import Message

DESCRIPTIONS = {
    "tool_calls": "the right tools, with the right arguments",
    "tool_names": "the right tools, whatever the arguments",
    "final_number": "the answer's final number is the reference's",
    "exact_match": "the same text, or the same JSON value",
    "valid_json": "the whole answer is JSON",
    "chrf": "overlap of character n-grams, from 0 to 100",
    "no_needless_call": "no tool is called where the reference calls none",
    "nll": "of the references, per token; lower is better",
    "stopped": "the answer ends before max_new_tokens",
}
SHORT_ANSWER = 5  # words. Longer answers can be right in many ways, so their exact match says little.
NUMERIC_SHARE = 0.9  # of the references that end in a number, where numbers are what a test set asks for
RARE_SHARE = 0.2  # of the answers; a metric that applies to fewer gives no verdict

_NUMBER = re.compile(r"(?:(?<![\w)\]%])[-−]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
_MARKED = re.compile(r"(?<!#)####[ \t]*(?=[-−$€£\d.])|\\boxed\{")

Metric = Callable[[Message, Message], float]


def final_number(text: str) -> Decimal | None:
    """The number after the last `####` or `\\boxed{`, and otherwise the last one."""
    *marked, tail = _MARKED.split(text)
    numbers = _NUMBER.findall(tail)
    if not numbers:
        return None
    return Decimal(re.sub("[,$]", "", numbers[0 if marked else -1]).replace("−", "-"))


def _frozen(value: Any) -> Any:
    """Equal for equal JSON values, to which 1 is 1.0 but is not true."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return (bool, value) if isinstance(value, bool) else value


def _not_json(constant: str) -> None:
    raise ValueError(constant)


def _json(message: Message) -> Any:
    """None unless the text is an object or an array."""
    try:
        value = json.loads(_text(message), parse_constant=_not_json)
        return _frozen(value) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def _text(message: Message) -> str:
    return str(message.get("content") or "").strip()


def _calls(message: Message, *parts: str) -> Counter[Any]:
    """Calls in one turn run side by side, so their order does not count."""
    return Counter(_frozen([call["function"][part] for part in parts]) for call in message.get("tool_calls") or [])


def with_unmarked_calls(answer: Message, tools: Sequence[dict[str, Any]]) -> Message:
    """Read as a call each JSON object in the text that has the name of an offered tool, and arguments."""
    names, text, calls = [tool["function"].get("name") for tool in tools], _text(answer), []
    for opening in re.finditer(r'\{\s*"(?:name|arguments)"', text):
        with suppress(ValueError, RecursionError):
            value, _ = json.JSONDecoder().raw_decode(text, opening.start())
            if value.get("name") in names and isinstance(value.get("arguments"), dict):
                calls.append({"function": value})
    return answer | {"tool_calls": calls} if calls and not answer.get("tool_calls") else answer


def _same(read: Callable[[Message], Any]) -> Metric:
    return lambda answer, reference: float(read(answer) == read(reference))


def _exact_form(message: Message) -> Any:
    value = _json(message)
    return _text(message).split() if value is None else value, bool(message.get("tool_calls"))


def _ends_in_number(reference: Message) -> bool:
    return final_number(_text(reference).rpartition("\n")[2]) is not None


class Metrics:
    def __init__(self, prompts: Sequence[Prompt]) -> None:
        references = [prompt.reference for prompt in prompts if prompt.reference]
        prose = [r for r in references if not r.get("tool_calls") and _json(r) is None]
        self._is_numeric = sum(map(_ends_in_number, prose)) >= NUMERIC_SHARE * len(prose)
        self._is_long = bool(prose) and median(len(_text(r).split()) for r in prose) > SHORT_ANSWER
        self._is_long |= bool(prose) and median(len(_text(r)) for r in prose) > 10 * SHORT_ANSWER  # no spaces
        self._chrf = CHRF()

    def ranked(self, scores: Sequence[dict[str, float]]) -> list[str]:
        """The metrics that occur in `scores`, the most telling first."""
        counts, names = Counter(name for each in scores for name in each), list(DESCRIPTIONS)
        if counts["chrf"] > counts["valid_json"]:
            names.insert(names.index("chrf"), names.pop(names.index("exact_match")))
        names.sort(key=lambda name: (name in ("nll", "stopped"), counts[name] < RARE_SHARE * counts["stopped"]))
        return [name for name in names if counts[name]]

    def score(self, prompt: Prompt, answer: Message) -> dict[str, float]:
        reference = prompt.reference
        return {name: metric(answer, reference) for name, metric in self._applying(prompt).items()} if reference else {}

    def _applying(self, prompt: Prompt) -> dict[str, Metric]:
        reference = prompt.reference or {}
        if reference.get("tool_calls"):
            return {
                "tool_calls": _same(lambda message: _calls(message, "name", "arguments")),
                "tool_names": _same(lambda message: _calls(message, "name")),
            }
        metrics = {"exact_match": _same(_exact_form)}
        if prompt.tools:
            metrics["no_needless_call"] = _same(lambda message: _calls(message, "name"))
        if _json(reference) is not None:
            return metrics | {"valid_json": _same(lambda message: _json(message) is None)}
        if self._is_numeric and _ends_in_number(reference):
            metrics["final_number"] = _same(lambda message: final_number(_text(message)))
        if self._is_long:
            metrics["chrf"] = lambda answer, gold: self._chrf.sentence_score(_text(answer), [_text(gold)]).score
        return metrics
