"""The ways in which data says that an answer is bad, or not for training."""

import re
from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data.cells import is_missing

_WORDS = dict.fromkeys(["true", "yes", "good", "desirable", "chosen", "accepted"], True)
_WORDS |= dict.fromkeys(["false", "no", "bad", "undesirable", "rejected"], False)
_NUMBERS = {1.0: True, 0.0: False, -1.0: False}

# For each name, the value that means "learn this".
_FLAGS = dict.fromkeys(["label", "kto_tag", "desirable", "is_good", "is_correct", "weight", "loss_weight"], True)
_FLAGS |= dict.fromkeys(["train", "training", "trainable", "learn", "loss", "loss_mask", "step_loss_mask"], True)
_FLAGS |= dict.fromkeys(["masked", "skip", "ignore", "exclude", "no_loss", "is_bad"], False)
# A number in one of these columns is more likely the index of an option.
_WORD_FLAGS = {"correct": True, "chosen": True, "accepted": True, "rejected": False}
FLAG_COLUMNS = _FLAGS | _WORD_FLAGS

_HARMLESS = {"role", "from", "content", "value", "text", "refusal", "reasoning", "reasoning_content", "thinking"}
_HARMLESS |= {"id", "index", "turn", "turn_id", "name", "tool_call_id", "eot", "ipython", "prefix", "thought"}
_SUSPICIOUS = re.compile("loss|train|mask|weight|label|score|rating|reward")


def _number(value: Any) -> float | None:
    try:
        return float(str(value))
    except ValueError:
        return None


def _truth(value: Any, numbers: bool = True) -> bool | None:
    if isinstance(value, dict | list):
        return None
    word = _WORDS.get(str(value).strip().lower())
    number = _number(value) if word is None and numbers else None
    return word if number is None else _NUMBERS.get(number)


def is_marked_bad(columns: dict[str, Any], has_answer: bool) -> bool:
    """Whether a column marks the whole example. Beside a plain text, a numeric `label` is its class."""
    is_bad = False
    for name in columns.keys() & FLAG_COLUMNS:
        value = columns[name]
        truth = _truth(value, numbers=name in _FLAGS and (has_answer or name != "label"))
        is_verdict = name == "kto_tag" or (name == "label" and has_answer and _number(value) is not None)
        if truth is None and is_verdict and not is_missing(value):
            raise InputError(
                f"{name} is {value!r:.40}, but marks a good answer by true or 1 and a bad one by false or 0. "
                f"If it means something else here, set dataset_columns: {{{name}: null}}."
            )
        is_bad |= truth is not None and truth != FLAG_COLUMNS[name]
    return is_bad


def is_learned(turn: dict[str, Any]) -> bool:
    """Whether the flags on an assistant's turn, or on a part of it, let it be learned."""
    learned = True
    for key in sorted(turn.keys() - _HARMLESS):
        if is_missing(value := turn[key]):
            continue
        truth = _truth(value)
        if key in FLAG_COLUMNS:
            if truth is None:
                raise InputError(f"the {key} is {value!r:.40}. Use true or false, or 1 or 0.")
            learned &= truth == FLAG_COLUMNS[key]
        elif truth is not None or _SUSPICIOUS.search(key):
            raise InputError(
                f"the key {key!r} is unknown, and may say whether to learn this answer. "
                "Remove it, or write weight: 1 to learn the turn and weight: 0 to skip it."
            )
    return learned
