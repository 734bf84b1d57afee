"""The dataset formats: the columns of each, and how they become an example."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from scl_hf.errors import InputError
from scl_hf.lm.data.affixes import common_start
from scl_hf.lm.data.cells import as_list, as_object, as_text, first_value, is_missing, with_folded_keys
from scl_hf.lm.data.content import read_content
from scl_hf.lm.data.examples import Chat, Example, TokenSequence
from scl_hf.lm.data.flags import FLAG_COLUMNS
from scl_hf.lm.data.messages import read_chat
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.pretokenized import TOKEN_COLUMNS, read_tokens
from scl_hf.lm.data.report import REJECTED
from scl_hf.lm.data.tools import read_tools

Values = dict[str, Any]

_SYSTEM_COLUMNS = ("system", "systeminstruction", "system_instruction")
_CHAT_COLUMNS = (*_SYSTEM_COLUMNS, "tools", "functions", "toolconfig", "schemaversion", "chat_template_kwargs")
_PROMPT_COLUMNS = ("input", "context", "history", *_CHAT_COLUMNS)
_PREFERENCE_PROMPTS = ("conversations", "messages", "prompt", "instruction", "question")
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
_TURN_AS_TEXT = re.compile(r'\s*\{\s*"(role|from)"\s*:\s*"(assistant|gpt)"')
_LAST_WORD = re.compile(r"\s*\S*\Z")


def _system_prompt(values: Values) -> str:
    system = first_value(values, *_SYSTEM_COLUMNS)
    return read_content(system.get("parts", system) if isinstance(system, dict) else system, []).text


def _chat(turns: list[Any], values: Values, first_answer: int = 0) -> Chat:
    if values.keys().isdisjoint(_CHAT_COLUMNS):
        return read_chat(turns, [], first_answer)
    bedrock = as_object(values.get("toolconfig"), "toolConfig")
    tools = read_tools(values.get("tools")) + read_tools(values.get("functions")) + read_tools(bedrock.get("tools"))
    chat = read_chat(turns, tools, first_answer)
    system = {"role": "system", "content": _system_prompt(values)}
    if system["content"].strip() and chat.messages[:1] != [system]:
        if chat.messages and chat.messages[0]["role"] == "system":
            raise InputError("the system column and the first turn give different system prompts. Keep one.")
        chat.messages, chat.answers = [system, *chat.messages], [index + 1 for index in chat.answers]
    chat.template_kwargs = read_template_kwargs(values.get("chat_template_kwargs"))
    return chat


def read_template_kwargs(value: Any) -> dict[str, Any]:
    # A table gives each example the keys of all the others, as nulls.
    return {key: item for key, item in as_object(value, "chat_template_kwargs").items() if item is not None}


def _conversation(values: Values, required: tuple[str, ...], options: TextOptions) -> Chat:
    (name,) = required
    chat = _chat(as_list(values[name], name), values)
    chat.learn_all = options.assistant_only_loss is False
    return chat


def _question_turns(values: Values, name: str) -> list[Any]:
    turns = []
    for pair in as_list(values.get("history"), "history"):
        if isinstance(pair, dict):
            turns.append(pair)
        elif isinstance(pair, list | tuple) and len(pair) == 2:
            turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        else:
            raise InputError("history must be a list of [question, answer] pairs.")
    texts = (as_text(values.get(column), column) for column in (name, "input", "context"))
    return [*turns, {"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}]


def _instruction(values: Values, required: tuple[str, ...], options: TextOptions) -> Chat:
    question, answer = required
    turns = _question_turns(values, question)
    if not turns[-1]["content"]:
        return Chat([], [])
    chat = _chat([*turns, {"role": "assistant", "content": as_text(values[answer], answer)}], values)
    flags = (options.assistant_only_loss, options.completion_only_loss)
    chat.learn_all = False in flags and True not in flags
    return chat


def _is_turns(value: Any) -> bool:
    return bool(_TURNS_AS_TEXT.match(value)) if isinstance(value, str) else isinstance(value, list | np.ndarray)


def _prompt_completion(values: Values, required: tuple[str, ...], options: TextOptions) -> Chat:
    has_turns = _is_turns(values["prompt"])
    prompt = as_list(values["prompt"], "prompt") if has_turns else _question_turns(values, "prompt")
    completion = values["completion"]
    if _is_turns(completion) and (has_turns or not isinstance(completion, str)):
        completion, has_turns = as_list(completion, "completion"), True
    else:
        completion = [{"role": "assistant", "content": as_text(completion, "completion")}]
    whole = options.completion_only_loss is False
    chat = _chat(prompt + completion, values, first_answer=0 if whole else len(prompt))
    chat.learn_all = whole and not options.assistant_only_loss
    chat.learn_between = options.assistant_only_loss is False
    chat.is_pair = not has_turns and len(chat.messages) == 2 and not chat.tools
    return chat


def _turns_or_text(value: Any, name: str) -> list[Any] | str:
    if isinstance(value, dict) or (isinstance(value, str) and _TURN_AS_TEXT.match(value)):
        return [value]
    return as_list(value, name) if _is_turns(value) else as_text(value, name)


def _roles(turns: list[Any]) -> list[str]:
    return [read_chat([turn], []).messages[-1]["role"] for turn in turns]


def _split_at_difference(chosen: Any, rejected: Any) -> tuple[Any, Any]:
    """The prompt of preference data that has none is what both sides begin with."""
    shared = common_start(chosen, rejected)
    if isinstance(shared, str):
        length = len(shared) - len(_LAST_WORD.findall(shared[-200:])[0])
    else:
        length = min(len(shared), len(chosen) - 1)
    if length <= 0:
        raise InputError("the chosen answer has no prompt. Add one, or set dataset_columns: {prompt: YOUR_COLUMN}.")
    return chosen[:length], chosen[length:]


def _preference(values: Values, required: tuple[str, ...], options: TextOptions) -> Chat:
    rejected, chosen = (_turns_or_text(values[name], name) for name in required)
    if isinstance(values.get("input"), dict):  # OpenAI's files nest the whole request there
        values = with_folded_keys(values["input"], "input")
    name = next((name for name in _PREFERENCE_PROMPTS if not is_missing(values.get(name))), None)
    prompt = values[name] if name else ""
    has_prompt = name or not is_missing(values.get("input"))
    if not has_prompt or (isinstance(chosen, list) and _roles(chosen[:1]) in (["system"], ["user"])):
        prompt, chosen = _split_at_difference(chosen, rejected)
    elif name in ("conversations", "messages"):
        prompt = as_list(prompt, name)
        # A last answer there is a copy of one of the two.
        prompt = prompt[:-1] if _roles(prompt[-1:]) == ["assistant"] else prompt
    chat = _prompt_completion(values | {"prompt": prompt, "completion": chosen}, required, options)
    chat.is_pair &= name != "instruction"
    chat.events.append(REJECTED)
    return chat


def _tokens(values: Values, required: tuple[str, ...], options: TextOptions) -> list[TokenSequence]:
    return read_tokens(values, options)


def _text(values: Values, required: tuple[str, ...], options: TextOptions) -> str:
    return as_text(values["text"], "text")


@dataclass(frozen=True)
class DatasetFormat:
    name: str
    # The last of these holds what is learned.
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Values, tuple[str, ...], TextOptions], Example]

    def unused(self, values: Values) -> list[str]:
        return [c for c in values if c not in self.required and c not in self.optional and c not in FLAG_COLUMNS]


TOKENS = DatasetFormat("tokenised", ("input_ids",), TOKEN_COLUMNS, _tokens)
TEXT = DatasetFormat("plain text", ("text",), (), _text)
INSTRUCTIONS = (
    DatasetFormat("Alpaca", ("instruction", "output"), _PROMPT_COLUMNS, _instruction),
    DatasetFormat("Dolly", ("instruction", "response"), _PROMPT_COLUMNS, _instruction),
)
PREFERENCES = tuple(
    DatasetFormat("preference", columns, (*_PREFERENCE_PROMPTS, *_PROMPT_COLUMNS), _preference)
    for columns in (
        ("rejected", "chosen"),
        ("rejected_response", "chosen_response"),
        ("non_preferred_output", "preferred_output"),
    )
)
CHATS = (
    *PREFERENCES,
    DatasetFormat("messages", ("messages",), _CHAT_COLUMNS, _conversation),
    DatasetFormat("ShareGPT", ("conversations",), _CHAT_COLUMNS, _conversation),
    DatasetFormat("Gemini", ("contents",), _CHAT_COLUMNS, _conversation),
    DatasetFormat("prompt and completion", ("prompt", "completion"), _PROMPT_COLUMNS, _prompt_completion),
)
FORMATS = (TOKENS, *CHATS, *INSTRUCTIONS, TEXT)
# Mapping `question` is more likely the slip of naming one's own column first.
STANDARD_COLUMNS = frozenset(FLAG_COLUMNS).union(*(form.required + form.optional for form in FORMATS)) - {"question"}
