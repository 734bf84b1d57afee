import json

import datasets
import numpy as np
import pytest

from scl_hf.errors import InputError
from tests.data.writing import FORMATS, write
from tests.lm.data.reading import assistant, chat, from_file, learned, prepared, seen, user

ONE_TURN = "<s>### Instruction:\nQ\n\n### Response:\nA</s>"
WITH_INPUT = "<s>### Instruction:\nQ\n\nI\n\n### Response:\nA</s>"
CALL = {"name": "add", "arguments": {"x": 1}}
TOOL = {"name": "add", "description": "Adds."}
TOOL_CHAT = (
    '<s>### Tools:\n{"type": "function", "function": {"name": "add", "description": "Adds."}}\n\n'
    '### Instruction:\nQ\n\n### Response:\n<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call></s>\n\n'
    "### Tool result:\n2\n\n### Response:\nA</s>"
)


def share_gpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"instruction": "Q", "output": "A"}, ONE_TURN),
        ({"instruction": "Q", "input": None, "output": "A"}, ONE_TURN),
        ({"instruction": "Q", "input": float("nan"), "output": "A", "text": "rendered", "messages": None}, ONE_TURN),
        ({" Instruction ": "Q", "INPUT": "I", "Output": "A"}, WITH_INPUT),
        ({"instruction": "Q", "context": "I", "response": "A", "category": "qa"}, WITH_INPUT),
        (
            {"system": "S", "history": [["P", "B"]], "instruction": "Q", "output": "A"},
            "<s>### System:\nS\n\n### Instruction:\nP\n\n### Response:\nB</s>\n\n" + ONE_TURN[3:],
        ),
        ({"prompt": "Q: ", "completion": "A"}, "<s>Q: A</s>"),
        ({"prompt": "<s>Q: ", "completion": "A</s>\n"}, "<s>Q: A</s>"),
        ({"prompt": "Q: ", "completion": "A<|endoftext|>"}, "<s>Q: A</s>"),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, ONE_TURN),
        ({"prompt": "Q", **chat("Q", "A")}, ONE_TURN),
        ({"messages": json.dumps(chat("Q", "A")["messages"])}, ONE_TURN),
        (chat([{"type": "text", "text": "Q"}], [{"type": "text", "value": "A"}]), ONE_TURN),
        (chat("Q", "A", "unanswered"), ONE_TURN),
        ({"messages": [assistant("Hi")]}, "<s>### Response:\nHi</s>"),
        (
            {"messages": [user("Q"), assistant("A", reasoning_content="R")]},
            "<s>### Instruction:\nQ\n\n### Response:\n<think>\nR\n</think>\n\nA</s>",
        ),
        ({"conversations": share_gpt(("human", "Q"), ("gpt", "A"))}, ONE_TURN),
        (
            {
                "conversations": share_gpt(
                    ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "2"), ("gpt", "A")
                ),
                "tools": json.dumps([TOOL]),
            },
            TOOL_CHAT,
        ),
        (
            {
                "messages": [
                    user("Q"),
                    assistant(None, tool_calls=[{"id": "c", "function": {"name": "add", "arguments": '{"x": 1}'}}]),
                    {"role": "tool", "tool_call_id": "c", "content": 2},
                    assistant("A"),
                ],
                "tools": [{"type": "function", "function": TOOL}],
            },
            TOOL_CHAT,
        ),
        ({"text": "T"}, "<s>T</s>"),
        ({"text": "<s>T</s>"}, "<s>T</s>"),
    ],
)
def test_each_format_becomes_the_expected_text(tokenizer, row, text):
    assert seen(prepared([row], tokenizer), tokenizer) == [text]


def test_one_option_maps_other_columns_and_leaves_standard_rows_alone(tokenizer):
    rows = [{"Frage": "Q", "Notiz": "I", "text": "A"}, {"instruction": "Q", "output": "A"}]
    columns = {"instruction": "frage", "input": "Notiz", "output": "text"}
    assert seen(prepared(rows, tokenizer, dataset_columns=columns), tokenizer) == [WITH_INPUT, ONE_TURN]


@pytest.mark.parametrize("field", ["text", "body"])
def test_a_named_text_field_wins_over_alpaca_columns(tokenizer, field):
    rows = [{"instruction": "Q", "output": "A", field: "T"}]
    assert learned(prepared(rows, tokenizer, dataset_text_field=field), tokenizer) == ["T</s>"]


def test_json_values_that_are_not_strings_are_learned_as_typed(tokenizer, tmp_path):
    answers = ["1.50", "0", "false", '"007"']
    (tmp_path / "a.jsonl").write_text("".join(f'{{"instruction": "Q", "output": {answer}}}\n' for answer in answers))
    dataset = prepared(from_file(tmp_path / "a.jsonl"), tokenizer)
    assert learned(dataset, tokenizer) == ["1.50</s>", "0</s>", "false</s>", "007</s>"]


def test_every_file_format_gives_identical_tokens_and_labels(tokenizer, tmp_path):
    answers = ["007", "1.50", "NA", "None", "二\nζωή 🙂"]
    rows = [
        {"instruction": f"Q{index}", "input": index % 2 * "I" or None, "output": a} for index, a in enumerate(answers)
    ]
    first, *others = (prepared(from_file(write(tmp_path / f"a.{name}", rows)), tokenizer) for name in FORMATS)
    assert learned(first, tokenizer) == [f"{answer}</s>" for answer in answers]
    assert all(other.to_list() == first.to_list() for other in others)


def test_arrow_nulls_do_not_enter_tool_calls(tokenizer, tmp_path):
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"x": 1}, {"y": "z"})]
    rows = [{"messages": [user("Q"), assistant("", tool_calls=[call])]} for call in calls]
    expected = [f"<tool_call>{json.dumps(call['function'])}</tool_call></s>" for call in calls]
    for source in (from_file(write(tmp_path / "a.parquet", rows)), datasets.Dataset.from_list(rows)):
        assert learned(prepared(source, tokenizer), tokenizer) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "answer": "A"}, "'question', 'answer'.*dataset_columns"),
        ({"instruction": "Q", "text": "A"}, "match no known format"),
        ({"dialog": [user("Q")]}, "dataset_columns: {messages: dialog}"),
        ({"instruction": "Q", "instances": [{"output": "A"}]}, "'instances' holds examples of its own"),
        ({"instruction": "Q", "output": "A", "Output": "B"}, "differ only in case"),
        ({"instruction": "Q", "output": ["A", "B"]}, "output is a list, not text"),
        ({"instruction": "Q", "output": "A", "history": ["P"]}, "pairs"),
        ({"instruction": "Q", "output": "cut \ud83d"}, "half of a character"),
        ({"messages": "[{'role': 'user'}]"}, "not valid JSON"),
        ({"messages": [{"role": "narrator", "content": "Q"}]}, "turn 1: the role 'narrator' is unknown"),
        ({"messages": [{"role": "user", "text": "Q"}]}, "turn 1: it needs role and content"),
        (chat([{"type": "image_url", "image_url": {}}], "A"), "type 'image_url'"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "turn 2: the weight is 0.5"),
        ({"messages": [user("Q"), assistant("", tool_calls=[{"arguments": {}}])]}, "has no name"),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}]}, "different system prompts"),
        (chat(*["x"] * 2_002), "at most 2,000 turns"),
        ({"text": "x" * 2_000_001}, "at most 2,000,000 characters"),
        ("text", "must be a dict"),
        ({"prompt": "Q", "completion": "A", "label": 2}, "dataset_columns: {label: null}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_row_is_refused_with_its_number_and_cause(tokenizer, row, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        prepared([chat("Q", "A"), row], tokenizer)


@pytest.mark.parametrize(
    ("columns", "message"), [({"question": "instruction"}, "standard name first"), ({"input": "contxt"}, "'contxt'")]
)
def test_a_reversed_or_misspelt_mapping_is_refused(tokenizer, columns, message):
    with pytest.raises(InputError, match=message):
        prepared([{"instruction": "Q", "output": "A"}], tokenizer, dataset_columns=columns)


@pytest.mark.parametrize(
    ("extras", "options", "labels"),
    [
        ({}, {}, [[-100, 6, 7, 8]]),
        ({"labels": [5, -100, 7, 8]}, {}, [[-100, -100, 7, 8]]),
        ({"attention_mask": [0, 1, 1, 0]}, {}, [[-100, 7]]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, {}, [[-100, -100, 7, -100]]),
        ({"completion_mask": [0, 0, 1, 1]}, {"completion_only_loss": False}, [[-100, 6, 7, 8]]),
        ({"position_ids": [0, 1, 0, 1]}, {}, [[-100, 6], [-100, 8]]),
        ({"seq_lengths": [2, 2]}, {}, [[-100, 6], [-100, 8]]),
        ({}, {"max_length": 3}, [[-100, 6, 7]]),
    ],
)
def test_tokenised_rows_keep_their_masks_and_sequences(tokenizer, extras, options, labels):
    assert list(prepared([{"input_ids": [5, 6, 7, 8], **extras}], tokenizer, **options)["labels"]) == labels


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 9999], "labels": [-100, 6]}, "input_ids holds 9999"),
        ({"input_ids": [5, 6], "labels": [-100, -1]}, "labels holds -1"),
        ({"input_ids": [5, 6], "labels": [6]}, "labels covers 1 tokens"),
        ({"input_ids": [5, None], "labels": [-100, 6]}, "whole numbers"),
    ],
)
def test_faulty_tokens_are_refused_even_in_a_table_that_looks_prepared(tokenizer, row, message):
    features = datasets.Features({name: datasets.List(datasets.Value("int32")) for name in row})
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        prepared(datasets.Dataset.from_list([row], features), tokenizer)


@pytest.mark.parametrize("container", [np.array, json.dumps, lambda turns: json.dumps(turns, indent=2)])
def test_a_prompt_and_completion_of_turns_may_be_arrays_or_json_text(tokenizer, container):
    row = {"prompt": container([user("Q")]), "completion": container([assistant("A")])}
    assert learned(prepared([row], tokenizer), tokenizer) == ["A</s>"]


@pytest.mark.parametrize("result", [{"price": 3}, [{"text": "tea", "price": 3}], ["a", "é"], []])
def test_a_tool_result_that_is_an_object_or_a_list_is_shown_whole(tokenizer, result):
    turns = [user("Q"), assistant("", tool_calls=[{"name": "f"}]), {"role": "tool", "content": result}, assistant("A")]
    (text,) = seen(prepared([{"messages": turns}], tokenizer), tokenizer)
    assert f"### Tool result:\n{json.dumps(result, ensure_ascii=False)}\n" in text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": str([user("Q")]), "completion": str([assistant("A")])}, "write it with json.dumps"),
        ({"instruction": {"0": "Q"}, "output": {"0": "A"}}, "orient='records'"),
        ({"conversations": ["Q", "A"]}, "turn 1: it is bare text, with no speaker"),
        ({"messages": [{1: "Q"}]}, "turn 1: it needs role and content"),
        ({"instruction": "Q"}, "Add 'output' to go with 'instruction'"),
        ({"input_ids": [5, 6, 7, 8], "labels": [-100, 7, 8, -100]}, "labels are shifted"),
    ],
)
def test_a_slip_in_exporting_is_refused_with_its_fix(tokenizer, row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        prepared([row], tokenizer)
