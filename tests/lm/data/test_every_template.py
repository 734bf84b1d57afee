"""Random chats under every template that trl ships, and ours. The reference is stock `apply_chat_template`."""

import itertools
import random
import re
from copy import deepcopy
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from scl_hf.data import Row
from scl_hf.errors import InputError
from scl_hf.lm.data import TextOptions, choose_format, encode_prompt
from scl_hf.lm.data.conversion import Converter
from tests.lm.data import reading
from tests.lm.data.reading import TRL_TEMPLATES, assistant, function, spans, user

WORD = re.compile(r"w\d+x")
FLAGS = [{"weight": 0}, {"training": False}, {"masked": True}, {"loss_mask": 0}]
QUICK = ["smollm2", "qwen3", "gemma", "mistral_7b_v0_3", "gptoss", "deepseek_r1_distill", "glm4_7"]
TEMPLATES = [
    "instruction",
    *(
        pytest.param(str(path), id=path.stem, marks=[] if path.stem in QUICK else pytest.mark.slow)
        for path in TRL_TEMPLATES
    ),
]


def draw_chat(draw, reasons, is_demanding):
    """Each part has a word of its own. Only a demanding chat has what a template may refuse."""
    numbers = itertools.count()

    def text():
        return f"w{next(numbers)}x" + draw.choice(["", "", " a", " NAME b", "\né"])

    def turn(calls=0):
        extras = draw.choice([{}, {}, {}, draw.choice(FLAGS)])
        message = assistant(text() if not calls or (is_demanding and draw.random() < 0.4) else "", **extras)
        if reasons and draw.random() < 0.7 and (is_demanding or not calls):
            message["reasoning_content"] = text()
        if calls:
            message["tool_calls"] = [
                {"id": f"call_{next(numbers):012}", "type": "function", "function": function_call()}
                for _ in range(calls)
            ]
        return message

    def function_call():
        return {"name": "find", "arguments": {"query": text().replace("\n", " ")}}  # LFM2 would not escape it

    tools = [function("find", text(), query="string")] if is_demanding or draw.random() < 0.6 else []
    messages = []
    for _ in range(draw.randint(1, 3)):
        if draw.random() < (0.25 if messages else 0.6):
            messages.append({"role": "system", "content": text()})
        messages.append(user(text()))
        for _ in range(draw.randint(0, 2) if tools else 0):
            messages.append(turn(calls=draw.randint(1, 2) if is_demanding else 1))
            for call in messages[-1]["tool_calls"]:
                messages.append({"role": "tool", "content": text(), "tool_call_id": call["id"], "name": "find"})
        messages.append(turn())
    messages[-1] = {key: value for key, value in messages[-1].items() if {key: value} not in FLAGS}
    return {"messages": messages, "tools": tools}


def named(value, name):
    if isinstance(value, dict):
        return {key: named(item, name) for key, item in value.items()}
    if isinstance(value, list):
        return [named(item, name) for item in value]
    return value.replace("NAME", name) if isinstance(value, str) else value


def words(value):
    return set(WORD.findall(str(value)))


def is_flagged(message):
    return any(flag.items() <= message.items() for flag in FLAGS)


def convert(converter, row):
    sequences, _ = converter([Row("chats", 1, deepcopy(row))])
    return [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in sequences]


def check_served_as_trained(row, sequences, saved, stops):
    answers = [(sequence["input_ids"][:start], ids) for sequence in sequences for start, ids in spans(sequence)]
    turns = [(i, m) for i, m in enumerate(row["messages"]) if m["role"] == "assistant" and not is_flagged(m)]
    for (prompt, answer), (index, message) in zip(answers, turns, strict=True):
        served = saved.apply_chat_template(
            row["messages"][:index], tools=row["tools"] or None, add_generation_prompt=True, return_dict=False
        )
        assert prompt == served
        assert [token in stops for token in answer] == [False] * (len(answer) - 1) + [True]
        text = saved.decode(answer)
        assert words(text) == words(message)
        # What the prompt and the answer leave open would make the answer part of the reasoning.
        assert not re.search(r"<think>(?!.*</think>)|<think>\s*<think>", saved.decode(prompt[-12:]) + text, re.DOTALL)
        if saved.response_template:
            parsed = saved.parse_response(answer, prefix=prompt, tools=row["tools"])
            assert words(parsed.get("tool_calls")) == words(message.get("tool_calls"))
            assert "tool_calls" in message or words(parsed["content"]) == words(message["content"])
    assert encode_prompt(saved, row["messages"][:index], row["tools"]) == served


def check_nothing_lost_and_nothing_bad_learned(row, sequences, saved, learns_all):
    seen = words([saved.decode(sequence["input_ids"]) for sequence in sequences])
    learned = words([saved.decode(ids) for sequence in sequences for _, ids in spans(sequence)])
    flagged = [message for message in row["messages"] if is_flagged(message)]
    assert seen >= words(row) - words([message.get("reasoning_content") for message in flagged])
    assert not learned & words(flagged)
    expected = [m for m in row["messages"] if m["role"] in ("assistant", "user" if learns_all else "")]
    assert learned >= words(expected) - words(flagged)


def control_tokens(sequences, saved):
    special = {index for index, token in saved.added_tokens_decoder.items() if token.special}
    return [[token for token in sequence["input_ids"] if token in special] for sequence in sequences]


@pytest.mark.parametrize("template", TEMPLATES)
def test_chats_are_served_as_trained_whole_without_bad_answers_and_as_text(template, tmp_path):
    draw = random.Random(Path(template).stem)
    make = draw.choice([reading.byte_pair_tokenizer, reading.sentence_piece_tokenizer])
    tokenizer, reasons = make(), draw.random() < 0.6
    chats = [(draw_chat(draw, reasons, is_demanding), is_demanding) for is_demanding in (False, False, True, True)]
    stops = choose_format(tokenizer, [row for row, _ in chats], TextOptions(chat_template_path=template))
    tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    answers_only, everything = (Converter(tokenizer, TextOptions(assistant_only_loss=f), None) for f in (None, False))
    for outline, is_demanding in chats:
        row = named(outline, saved.convert_ids_to_tokens(draw.choice(stops)))
        try:
            sequences = convert(answers_only, row)
        except InputError as error:
            if not (is_demanding and re.search("cannot hold|template fails", str(error))):
                raise
            continue
        check_served_as_trained(row, sequences, saved, stops)
        check_nothing_lost_and_nothing_bad_learned(row, sequences, saved, learns_all=False)
        check_nothing_lost_and_nothing_bad_learned(row, convert(everything, row), saved, learns_all=True)
        assert control_tokens(sequences, saved) == control_tokens(convert(answers_only, outline), saved)
