"""Choosing the prompt format. The tokenizer's chat template is its only record."""

import os
import re
from pathlib import Path
from typing import Any

from scl_hf.data import as_rows
from scl_hf.data.files import checked, open_text
from scl_hf.errors import InputError
from scl_hf.lm.data import templates
from scl_hf.lm.data.dialect import Dialect
from scl_hf.lm.data.encoding import Encoder
from scl_hf.lm.data.examples import Chat, Message
from scl_hf.lm.data.messages import read_messages
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.rendering import Renderer, added_bos
from scl_hf.lm.data.shapes import Recognizer, located

HEAD_ROWS = 1_000

_CONTROL_TOKEN = re.compile(r"<\|[^\s<>|]+\|?>|<[^\s<>|]+\|>|<\uff5c[^\s<>]+\uff5c>|<(?:start|end)_of_turn>")


def _add_special(tokenizer: Any, tokens: list[str]) -> None:
    known = {token.content for token in tokenizer.added_tokens_decoder.values()}
    if new := [token for token in dict.fromkeys(tokens) if token not in known]:
        tokenizer.add_tokens(new, special_tokens=True)


def _borrow_template(tokenizer: Any, name: str) -> None:
    from transformers import AutoTokenizer

    try:
        source = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.chat_template = source.get_chat_template()
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"it is no file, and no tokenizer with a template: {cause}") from error
    known = tokenizer.get_added_vocab()
    used = tokenizer.chat_template + Dialect(source).sample + source.eos_token
    tokens = source.added_tokens_decoder.values()
    tokenizer.add_tokens([t for t in tokens if t.content.strip() and t.content in used and t.content not in known])
    tokenizer.eos_token = source.eos_token


def _load_template(tokenizer: Any, name: str) -> None:
    path = os.path.expanduser(name)
    if name in templates.BUILT_IN:
        tokenizer.chat_template = templates.BUILT_IN[name]
    elif os.path.isfile(path) or Path(path).suffix in (".jinja", ".j2"):
        with open_text(path) as file:
            tokenizer.chat_template = checked(file.read(), path, 1)
    else:
        _borrow_template(tokenizer, path)


def _complete_template(tokenizer: Any) -> None:
    """Give the tokenizer the template's control tokens, and the template the tokenizer's BOS."""
    sample = Dialect(tokenizer).sample
    _add_special(tokenizer, _CONTROL_TOKEN.findall(sample))
    if not sample.startswith(added_bos(tokenizer)):
        tokenizer.chat_template = templates.BOS + tokenizer.chat_template


def _set_eos(tokenizer: Any, token: str | None) -> None:
    if token is not None:
        if token not in tokenizer.get_vocab():
            raise InputError(f"eos_token {token!r} is not in the tokenizer's vocabulary. Name one of its tokens.")
        _add_special(tokenizer, [token])
        tokenizer.eos_token = token
    if tokenizer.eos_token is None:
        raise InputError("The tokenizer has no end token, so the model could not learn to stop. Set eos_token.")


def _has_chats(rows: Any, options: TextOptions) -> bool:
    recognizer, split = Recognizer(options), as_rows(rows)
    if all("input_ids" in row.values for row in split.head(1)):
        return False
    recognizer.check_mapping(split.head(HEAD_ROWS))
    for row in split.head(HEAD_ROWS):
        with located(row):
            example = recognizer.read(row.values)
        if isinstance(example, Chat) and not example.is_pair:
            return True
    return False


def _stop_ids(tokenizer: Any) -> list[int]:
    from tokenizers import AddedToken

    tokens = Dialect(tokenizer).stop_tokens
    for token in tokens:
        # Some tokenizers see an end token only after a space, and would spell it out after an answer.
        if tokenizer.encode("a" + token, add_special_tokens=False)[-1] != tokenizer.convert_tokens_to_ids(token):
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=True)], special_tokens=True)
    return tokenizer.convert_tokens_to_ids(list(tokens))


def choose_format(tokenizer: Any, rows: Any, options: TextOptions) -> list[int]:
    """Set the tokenizer's chat template, end token and pad token for these rows. Return the ids that end an answer."""
    has_chats = _has_chats(rows, options)
    if tokenizer.eos_token is None:
        _set_eos(tokenizer, options.eos_token)
    name = options.chat_template_path
    if not name and (not tokenizer.chat_template or (has_chats and templates.is_plain(tokenizer.chat_template))):
        name = "instruction" if has_chats else "plain"
    try:
        if name:
            _load_template(tokenizer, name)
            _complete_template(tokenizer)
    except InputError as error:
        raise InputError(f"Cannot use the template {name}: {error}") from None
    _set_eos(tokenizer, options.eos_token)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return _stop_ids(tokenizer)


def encode_prompt(tokenizer: Any, messages: list[Message]) -> list[int]:
    """The tokens that training put before the answer to these messages."""
    if not messages:
        raise InputError("A prompt needs at least one message.")
    chat = Chat(read_messages(messages)[0], [])
    if not tokenizer.chat_template:
        return tokenizer.encode("".join(message["content"] for message in chat.messages))
    renderer = Renderer(tokenizer, lambda _: False)
    if len(messages) == 1 and renderer.plain:
        text = renderer.literal(chat.messages[0]["content"])
    else:
        renderer.dialect.adapt(chat)
        text = renderer.dialect.render(chat.messages, prompt=True)
    return Encoder(tokenizer).encode([text])[0]
