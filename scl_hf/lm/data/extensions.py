"""Jinja that goes before a chat template, so that the saved template itself renders chats as training did.

Each block rewrites `messages` where the template would drop or refuse something, and leaves other chats as they are.
"""

import keyword
import re
from collections.abc import Iterator
from datetime import date
from textwrap import indent
from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data import templates
from scl_hf.lm.data.template_info import (
    CALLING,
    MARK,
    QUESTION,
    REPLY,
    RESULT,
    SYSTEM,
    THOUGHT,
    TOOL_RESULT,
    TOOLS,
    ChatTemplateInfo,
    template_info,
    tool_call,
)

_SIGNATURE = "{#- scl-hf: "
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)
_RESERVED = ("messages", "tools", "documents", "add_generation_prompt")

# A loop over the parts would make vLLM send lists of parts to a template that takes strings.
_TEXT = "(turn.content if turn.content is string else (turn.content or []) | map(attribute='text') | join)"
_HAS_CALLS = "messages | selectattr('tool_calls') | list"
_HAS_RESULTS = "messages | selectattr('role', 'equalto', 'tool') | list"


def _block(purpose: str, condition: str, body: str) -> str:
    return f"{_SIGNATURE}{purpose} #}}\n{{%- if {condition} %}}\n{indent(body.strip(), '    ')}\n{{%- endif %}}\n"


def _each_turn(purpose: str, condition: str, rewrite: str) -> str:
    """`rewrite` may set `turn` anew, and take the previous one off `scl.turns`."""
    body = f"""
{{%- set scl = namespace(turns=[], calls=[]) %}}
{{%- for turn in messages %}}
{indent(rewrite.strip().replace("TEXT", _TEXT), "    ")}
    {{%- set scl.turns = scl.turns + [turn] %}}
{{%- endfor %}}
{{%- set messages = scl.turns %}}"""
    return _block(purpose, condition, body)


def _reasoning(turns: str) -> str:
    rewrite = r"""
{%- if turn.reasoning_content TURNS%}
    {%- set text = '<think>\n' + turn.reasoning_content + '\n</think>\n\n' + TEXT %}
    {%- if turn.tool_calls %}
        {%- set turn = {'role': 'assistant', 'content': text, 'tool_calls': turn.tool_calls} %}
    {%- else %}
        {%- set turn = {'role': 'assistant', 'content': text} %}
    {%- endif %}
{%- endif %}""".replace("TURNS", turns)
    return _each_turn(
        "reasoning is written into its turn", "messages | selectattr('reasoning_content') | list", rewrite
    )


_CALLS = _each_turn(
    "tool calls and their results are written into the turns",
    f"{_HAS_CALLS} or {_HAS_RESULTS}",
    r"""
{%- if turn.tool_calls %}
    {%- set scl.calls = [] %}
    {%- for call in turn.tool_calls %}
        {%- set function = call.function or call %}
        {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
        {%- set fields = '{"name": ' + function.name | tojson + ', "arguments": ' + arguments + '}' %}
        {%- set scl.calls = scl.calls + ['<tool_call>' + fields + '</tool_call>'] %}
    {%- endfor %}
    {%- set text = ([TEXT] + scl.calls) | select | join('\n') %}
    {%- if turn.reasoning_content %}
        {%- set reasoning = turn.reasoning_content %}
        {%- set turn = {'role': 'assistant', 'content': text, 'reasoning_content': reasoning, 'thinking': reasoning} %}
    {%- else %}
        {%- set turn = {'role': 'assistant', 'content': text} %}
    {%- endif %}
{%- elif turn.role == 'tool' %}
    {%- set text = '<tool_response>' + TEXT + '</tool_response>' %}
    {%- if not loop.first and messages[loop.index0 - 1].role == 'tool' %}
        {%- set text = scl.turns[-1].content + '\n' + text %}
        {%- set scl.turns = scl.turns[:-1] %}
    {%- endif %}
    {%- set turn = {'role': 'user', 'content': text} %}
{%- endif %}""",
)

_TOOLS = _block(
    "the tools join the system prompt",
    "tools",
    r"""
{%- set scl = namespace(text='Tools:') %}
{%- for tool in tools %}
    {%- set scl.text = scl.text + '\n' + tool | tojson %}
{%- endfor %}
{%- for turn in messages[:1] if turn.role == 'system' %}
    {%- set scl.text = [TEXT, scl.text] | select | join('\n\n') %}
{%- endfor %}
{%- set messages = [{'role': 'system', 'content': scl.text}] + messages[1 if messages[0].role == 'system' else 0:] %}
{%- set tools = none %}""".replace("TEXT", _TEXT),
)


def _system(first: int) -> str:
    rewrite = r"""
{%- set is_moved = turn.role == 'system' and loop.index0 >= FIRST %}
{%- set follows_moved = turn.role == 'user' and loop.index0 > FIRST and messages[loop.index0 - 1].role == 'system' %}
{%- if (is_moved or follows_moved) and scl.turns and scl.turns[-1].role == 'user' %}
    {%- set before = scl.turns[-1].content %}
    {%- set scl.turns = scl.turns[:-1] %}
    {%- if before is not string %}
        {%- set turn = {'role': 'user', 'content': before + [{'type': 'text', 'text': '\n\n' + TEXT}]} %}
    {%- elif turn.content is not string %}
        {%- set turn = {'role': 'user', 'content': [{'type': 'text', 'text': before + '\n\n'}] + turn.content} %}
    {%- else %}
        {%- set turn = {'role': 'user', 'content': [before, turn.content] | select | join('\n\n')} %}
    {%- endif %}
{%- elif is_moved %}
    {%- set turn = {'role': 'user', 'content': TEXT} %}
{%- endif %}""".replace("FIRST", str(first))
    purpose = f"{'a later' if first else 'the'} system prompt joins the user's turn"
    return _each_turn(purpose, f"messages[{first}:] | selectattr('role', 'equalto', 'system') | list", rewrite)


def _each_call(purpose: str, identifier: str, arguments: str) -> str:
    rewrite = f"""
{{%- if turn.tool_calls %}}
    {{%- set scl.calls = [] %}}
    {{%- for call in turn.tool_calls %}}
        {{%- set id, arguments = call.id or '', call.function.arguments %}}
        {{%- set function = {{'name': call.function.name, 'arguments': {arguments}}} %}}
        {{%- set scl.calls = scl.calls + [{{'id': {identifier}, 'type': 'function', 'function': function}}] %}}
    {{%- endfor %}}
    {{%- set turn = dict(turn, tool_calls=scl.calls) %}}
{{%- elif turn.tool_call_id %}}
    {{%- set id = turn.tool_call_id %}}
    {{%- set turn = dict(turn, tool_call_id={identifier}) %}}
{{%- endif %}}"""
    return _each_turn(purpose, _HAS_CALLS, rewrite)


_SHORT_IDS = _each_call(
    "call ids have nine characters", "('000000000' + id | replace('_', '') | replace('-', ''))[-9:]", "arguments"
)
_TEXT_ARGUMENTS = _each_call(
    "arguments are JSON text", "id", "arguments if arguments is string else arguments | tojson"
)

_PARTS = _each_turn(
    "content is a list of parts",
    "true",
    """
{%- if turn.content is string %}
    {%- set turn = dict(turn, content=[{'type': 'text', 'text': turn.content}]) %}
{%- endif %}""",
)


def _holds_calls(info: ChatTemplateInfo, arguments: Any, identifier: str = "call00001") -> bool:
    calling = {**CALLING, "tool_calls": [tool_call(arguments, identifier=identifier)]}
    turns = [QUESTION, calling, {**TOOL_RESULT, "tool_call_id": identifier}]
    answered = info.probe(*turns, tools=TOOLS, prompt=True)
    # DeepSeek's older templates garble every call but the first.
    first, second = (
        info.probe(*earlier, {"role": "user", "content": THOUGHT}, calling, tools=TOOLS).partition(THOUGHT)[2]
        for earlier in ([], [*turns, REPLY])
    )
    return MARK in first and first == second and MARK in answered and RESULT in answered


def _blocks(info: ChatTemplateInfo) -> Iterator[str]:
    native_calls = _holds_calls(info, {"word": MARK})
    text_arguments = not native_calls and _holds_calls(info, f'{{"word": "{MARK}"}}')
    if not native_calls and not text_arguments:
        yield _CALLS
    elif text_arguments:
        yield _TEXT_ARGUMENTS
    elif not _holds_calls(info, {"word": MARK}, "call_with_a_long_id"):
        yield _SHORT_IDS

    if THOUGHT not in info.reasoned_reply and not info.strips_reasoning:
        reasoned_call = info.probe(QUESTION, {**CALLING, "reasoning_content": THOUGHT}, tools=TOOLS, **info.thinking_on)
        yield _reasoning("and not turn.tool_calls " if THOUGHT in reasoned_call else "")

    if "Looks up." not in info.probe(QUESTION, tools=TOOLS, prompt=True):
        yield _TOOLS

    system = {"role": "system", "content": THOUGHT}
    later = ([system, SYSTEM, QUESTION], [system, QUESTION, REPLY, SYSTEM, QUESTION])
    if THOUGHT not in info.probe(system, QUESTION, prompt=True):
        yield _system(first=0)
    elif not all(text in info.probe(*chat, prompt=True) for chat in later for text in (THOUGHT, SYSTEM["content"])):
        yield _system(first=1)


def with_fixed_date(template: str) -> str:
    """Today's date would give other tokens each day, so that a run could not resume, nor a server match it."""
    return _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), template)


def own_template(tokenizer: Any) -> str:
    """The tokenizer's template. Where it has a second one for tools, both in one."""
    if not tokenizer.chat_template:
        raise InputError("The tokenizer has no chat template, so the prompt format is unknown.")
    plain, with_tools = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=TOOLS)
    if plain == with_tools:
        return str(plain)
    # Jinja drops the last newline of a template, but not of a branch.
    first, second = (template.removesuffix("\n") for template in (with_tools, plain))
    return f"{{% if tools %}}\n{first}{{% else %}}\n{second}{{% endif %}}"


def extended(tokenizer: Any) -> str:
    """The tokenizer's template, with the blocks that it needs."""
    template = with_fixed_date(own_template(tokenizer))
    if _SIGNATURE in template or templates.is_plain(template):
        return template
    info = template_info(tokenizer, template)
    in_parts = {"role": "user", "content": [{"type": "text", "text": MARK}]}
    if MARK not in info.probe({"role": "user", "content": MARK}) and MARK in info.probe(in_parts):
        template = _PARTS + template
        info = template_info(tokenizer, template)
    return "".join(_blocks(info)) + template


def with_default(template: str, name: str, value: Any) -> str:
    """Give a variable a default, which an argument to `apply_chat_template` still overrides."""
    if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name in _RESERVED:
        raise InputError(f"chat_template_kwargs cannot set {name!r}. Name a variable of the template.")
    start = f"{{%- if {name} is not defined %}}{{%- set {name} = "
    line = f"{start}{value!r} %}}{{%- endif %}}\n"
    return template if line in template else line + re.sub(f"{re.escape(start)}.*%}}{{%- endif %}}\n", "", template)
