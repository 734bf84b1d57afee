"""Choosing the prompt format. The tokenizer's chat template is its only record."""

import json
import os
import re
from pathlib import Path
from typing import Any

from scl_hf.data import as_rows
from scl_hf.data.files import checked, open_text
from scl_hf.errors import InputError
from scl_hf.lm.data import templates
from scl_hf.lm.data.cells import as_object
from scl_hf.lm.data.control_tokens import protect_when_served
from scl_hf.lm.data.encoding import added_bos
from scl_hf.lm.data.extensions import extended, own_template, with_default, with_fixed_date
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.recognition import Recognizer
from scl_hf.lm.data.responses import response_template
from scl_hf.lm.data.survey import HEAD_ROWS, Survey, survey
from scl_hf.lm.data.template_info import ChatTemplateInfo, template_info

_CONTROL_TOKEN = re.compile(r"<\|[^\s<>|]+\|?>|<[^\s<>|]+\|>|<\uff5c[^\s<>]+\uff5c>|<(?:start|end)_of_\w+>")


def _add_special(tokenizer: Any, tokens: list[str]) -> None:
    known = {token.content for token in tokenizer.added_tokens_decoder.values()}
    if new := [token for token in dict.fromkeys(tokens) if token not in known]:
        tokenizer.add_tokens(new, special_tokens=True)


def _info(tokenizer: Any) -> ChatTemplateInfo:
    return template_info(tokenizer, extended(tokenizer))


def _set_template(tokenizer: Any, template: str, parsing: Any = None) -> None:
    """A template that is already in place keeps the defaults that the data gave it."""
    current = tokenizer.chat_template
    if not (isinstance(current, str) and current.endswith(with_fixed_date(template))):
        tokenizer.chat_template, tokenizer.response_template = template, parsing
        tokenizer.chat_control_tokens, tokenizer.sanitize_control_tokens = None, False


def _borrow_template(tokenizer: Any, name: str) -> None:
    from transformers import AutoTokenizer

    try:
        source = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        template = own_template(source)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"it is no file, and no tokenizer with a template: {cause}") from error
    _set_template(tokenizer, template, source.response_template)
    known = tokenizer.get_added_vocab()
    used = template + _info(source).sample + source.eos_token
    tokens = source.added_tokens_decoder.values()
    tokenizer.add_tokens([t for t in tokens if t.content.strip() and t.content in used and t.content not in known])
    tokenizer.eos_token = source.eos_token


def _load_template(tokenizer: Any, name: str) -> None:
    path = os.path.expanduser(name)
    if name in templates.BUILT_IN:
        _set_template(tokenizer, templates.BUILT_IN[name])
    elif os.path.isfile(path) or Path(path).suffix in (".jinja", ".j2"):
        with open_text(path) as file:
            _set_template(tokenizer, checked(file.read(), path, 1))
    else:
        _borrow_template(tokenizer, path)


def _complete_template(tokenizer: Any) -> None:
    """Give the tokenizer the template's control tokens, and the template the tokenizer's BOS."""
    sample, bos = _info(tokenizer).sample, added_bos(tokenizer)
    _add_special(tokenizer, _CONTROL_TOKEN.findall(sample))
    if templates.is_plain(tokenizer.chat_template):
        loses_space = tokenizer.encode(bos + "a", add_special_tokens=False) != tokenizer.encode("a")
        opening = templates.BOS + (templates.SPACE if loses_space else "")
        tokenizer.chat_template = (opening if bos else "") + templates.PLAIN
    elif not sample.startswith(bos):
        tokenizer.chat_template = templates.BOS + tokenizer.chat_template


def _choose_template(tokenizer: Any, options: TextOptions, found: Survey) -> None:
    name, inline = options.chat_template_path, options.chat_template
    if name and inline:
        raise InputError("Both chat_template and chat_template_path are set. Keep one.")
    if inline and "{%" not in inline and "{{" not in inline:
        raise InputError(f"chat_template takes Jinja text. For {inline!r:.60}, set chat_template_path instead.")
    if not name and (not tokenizer.chat_template or templates.is_plain(tokenizer.chat_template)):
        name = "instruction" if found.has_chats else "plain"
    try:
        if inline:
            _set_template(tokenizer, inline)
        elif name:
            _load_template(tokenizer, name)
        if inline or name:
            _complete_template(tokenizer)
    except InputError as error:
        raise InputError(f"Cannot use the template {'in chat_template' if inline else name}: {error}") from None


def _set_eos(tokenizer: Any, token: str | None) -> None:
    if token is not None:
        if token not in tokenizer.get_vocab():
            raise InputError(f"eos_token {token!r} is not in the tokenizer's vocabulary. Name one of its tokens.")
        _add_special(tokenizer, [token])
        tokenizer.eos_token = token
    if tokenizer.eos_token is None:
        raise InputError("The tokenizer has no end token, so the model could not learn to stop. Set eos_token.")


def _survey(rows: Any, options: TextOptions) -> Survey:
    split = as_rows(rows)
    if all("input_ids" in row.values for row in split.head(1)):
        return Survey()
    Recognizer(options).check_mapping(split.head(HEAD_ROWS))
    return survey(split, options)


def _extend_template(tokenizer: Any, options: TextOptions, found: Survey) -> None:
    """Write into the template all that training adds to it, and each setting that training assumes."""
    info = _info(tokenizer)
    # Through JSON, every value is one that Jinja can spell.
    defaults = json.loads(json.dumps(as_object(options.chat_template_kwargs, "chat_template_kwargs"), default=str))
    if found.has_answers and info.thinking_switch and info.thinks_by_default != found.has_reasoning:
        defaults.setdefault(info.thinking_switch, found.has_reasoning)
    template = info.template
    for name, value in defaults.items():
        template = with_default(template, name, value)
    if isinstance(tokenizer.chat_template, dict):
        others = {name: text for name, text in tokenizer.chat_template.items() if name not in ("default", "tool_use")}
        tokenizer.chat_template = {"default": template, **others} if others else template
    else:
        tokenizer.chat_template = template


def think_alike(tokenizer: Any, other: Any) -> None:
    """Have `tokenizer` think by default only if `other` does, where both of their templates can switch that."""
    ours, theirs = _info(tokenizer), _info(other)
    if ours.thinking_switch and theirs.thinking_switch and ours.thinks_by_default != theirs.thinks_by_default:
        tokenizer.chat_template = with_default(ours.template, ours.thinking_switch, theirs.thinks_by_default)


def _stop_ids(tokenizer: Any) -> list[int]:
    from tokenizers import AddedToken

    tokens = _info(tokenizer).stop_tokens
    for token in tokens:
        # Some tokenizers see an end token only after a space, and would spell it out after an answer.
        if tokenizer.encode("a" + token, add_special_tokens=False)[-1] != tokenizer.convert_tokens_to_ids(token):
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=True)], special_tokens=True)
    return tokenizer.convert_tokens_to_ids(list(tokens))


def choose_format(tokenizer: Any, rows: Any, options: TextOptions) -> list[int]:
    """Make the tokenizer render and encode chats as training will. Return the ids that end an answer."""
    found = _survey(rows, options)
    if tokenizer.eos_token is None:
        _set_eos(tokenizer, options.eos_token)
    _choose_template(tokenizer, options, found)
    _set_eos(tokenizer, options.eos_token)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not templates.is_plain(tokenizer.chat_template):
        _extend_template(tokenizer, options, found)
        protect_when_served(tokenizer, _info(tokenizer))
        if tokenizer.response_template is None and (found.has_calls or found.has_reasoning):
            tokenizer.response_template = response_template(tokenizer, _info(tokenizer))
    return _stop_ids(tokenizer)
