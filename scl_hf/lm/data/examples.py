"""The forms that a row takes on its way to tokens."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

IGNORE = -100

Message = dict[str, Any]


@dataclass
class Chat:
    """Messages as chat templates take them, and the positions of the assistant turns to learn."""

    messages: list[Message]
    answers: list[int]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    learn_all: bool = False
    # Whether other speakers are learned too, from the first answer on.
    learn_between: bool = False
    # A string prompt and completion, which need not be shown to the model as turns.
    is_pair: bool = False


class Exchange(NamedTuple):
    """Rendered text: what the model is given, then what it is to write."""

    context: str
    answer: str
    learn_context: bool = False


class Document(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray


# A chat, plain text, or documents that came tokenised.
Example = Chat | str | list[Document]
