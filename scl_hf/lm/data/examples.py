"""The forms that an example takes on its way to tokens."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

IGNORE = -100

Message = dict[str, Any]


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})


@dataclass
class Chat:
    """Messages as chat templates take them, and the positions of the assistant turns to learn."""

    messages: list[Message]
    answers: list[int]
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    # Whether the other speakers are learned too: throughout, or from the first answer on.
    learn_all: bool = False
    learn_between: bool = False
    # A string prompt and completion, which need not be shown to the model as turns.
    is_pair: bool = False
    # What the log should say about this example.
    events: list[str] = field(default_factory=list)


class Exchange(NamedTuple):
    """Rendered text: what the model is given, then what it is to write."""

    context: str
    answer: str
    # The character of the context from which on it is learned too.
    learn_from: int | None = None
    learn_answer: bool = True


class Draft(NamedTuple):
    """The text of one sequence."""

    exchanges: list[Exchange]
    # For text that no template has seen. Written as text, a BOS would cost SentencePiece the space that follows it.
    add_bos: bool = False


class TokenSequence(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray


# A chat, plain text, or sequences that came tokenised.
Example = Chat | str | list[TokenSequence]
