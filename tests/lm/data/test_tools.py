import json

import datasets
import pytest
from transformers import AutoTokenizer

from scl_hf.errors import InputError
from scl_hf.lm.data import TextOptions, choose_format
from tests.lm.data.reading import assistant, from_file, function, learned, prepared, seen, spans, trl_template, user

TOOL = function("add", "Adds.", x="integer")
DECLARATION = TOOL["function"]


def calling(*arguments, name="add", identifier="a"):
    calls = [{"id": identifier, "type": "function", "function": {"name": name, "arguments": a}} for a in arguments]
    return assistant("", tool_calls=calls)


OPENAI = {
    "messages": [
        {"role": "system", "content": "S"},
        user("Q"),
        calling({"x": 1}) | {"reasoning_content": "R"},
        {"role": "tool", "content": '{"sum": 2}', "tool_call_id": "a"},
        assistant("A"),
    ],
    "tools": [TOOL],
}
GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
    "contents": [
        {"role": "user", "parts": [{"text": "Q"}]},
        {
            "role": "model",
            "parts": [{"text": "R", "thought": True}, {"functionCall": {"name": "add", "args": {"x": 1}}}],
        },
        {"parts": [{"functionResponse": {"name": "add", "response": {"sum": 2}}}]},
        {"role": "model", "parts": [{"text": "A"}]},
    ],
    "tools": [{"functionDeclarations": [DECLARATION]}],
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "S"}],
    "messages": [
        user([{"text": "Q"}]),
        assistant(
            [
                {"reasoningContent": {"reasoningText": {"text": "R"}}},
                {"toolUse": {"toolUseId": "a", "name": "add", "input": {"x": 1}}},
            ]
        ),
        user([{"toolResult": {"toolUseId": "a", "content": [{"json": {"sum": 2}}]}}]),
        assistant([{"text": "A"}]),
    ],
    "toolConfig": {
        "tools": [
            {"toolSpec": {"name": "add", "description": "Adds.", "inputSchema": {"json": DECLARATION["parameters"]}}}
        ]
    },
}
ANTHROPIC = {
    "system": "S",
    "messages": [
        user("Q"),
        assistant(
            [{"type": "thinking", "thinking": "R"}, {"type": "tool_use", "id": "a", "name": "add", "input": {"x": 1}}]
        ),
        user([{"type": "tool_result", "tool_use_id": "a", "content": '{"sum": 2}'}]),
        assistant("A"),
    ],
    "tools": [{"name": "add", "description": "Adds.", "input_schema": DECLARATION["parameters"]}],
}


@pytest.mark.parametrize("row", [GEMINI, BEDROCK, ANTHROPIC], ids=["Gemini", "Bedrock", "Anthropic"])
def test_other_providers_files_give_the_tokens_of_the_same_chat_in_openais_form(tokenizer, row):
    assert prepared([row], tokenizer).to_list() == prepared([OPENAI], tokenizer).to_list()


def test_nulls_that_a_table_added_are_not_learned_but_a_declared_one_is(tokenizer, tmp_path):
    tools = [function("add", "Adds.", x="integer", unit=["string", "null"]), function("say", "Says.", word="string")]
    calls = [calling({"x": 1, "unit": None}), calling({"word": "hi"}, name="say")]
    rows = [{"messages": [user("Q"), call], "tools": [tool]} for call, tool in zip(calls, tools, strict=True)]
    datasets.Dataset.from_list(rows).to_json(tmp_path / "a.jsonl")
    assert '"word":null' in (tmp_path / "a.jsonl").read_text()
    dataset = prepared(from_file(tmp_path / "a.jsonl"), tokenizer)
    assert learned(dataset, tokenizer) == [
        f"<tool_call>{json.dumps(call['tool_calls'][0]['function'])}</tool_call></s>" for call in calls
    ]
    assert all(json.dumps(tool) in text for tool, text in zip(tools, seen(dataset, tokenizer), strict=True))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "dataset", "stream"])
def test_a_null_is_learned_from_any_table_only_if_its_parameter_allows_it(tokenizer, tmp_path, kind):
    tool = function("add", "Adds.", x="integer", unit="string", note="string")
    tool["function"]["parameters"]["properties"]["unit"]["nullable"] = True
    calls = [calling({"x": 1, "unit": None}), calling({"x": 2, "unit": "m", "note": "n"})]
    table = datasets.Dataset.from_list([{"messages": [user("Q"), call], "tools": [tool]} for call in calls])
    table.to_json(tmp_path / "a.jsonl")
    table.to_parquet(tmp_path / "a.parquet")
    given = {"dataset": table, "stream": table.to_iterable_dataset()}
    source = given[kind] if kind in given else from_file(tmp_path / f"a.{kind}")
    assert learned(list(prepared(source, tokenizer)), tokenizer) == [
        f"<tool_call>{json.dumps(call['tool_calls'][0]['function'])}</tool_call></s>" for call in calls
    ]


def test_nulls_in_a_column_of_json_text_are_the_users(tokenizer):
    result = {"role": "tool", "content": {"sum": None}}
    row = {"messages": [user("Q"), calling({"x": 1}), result, assistant("A")]}
    table = datasets.Dataset.from_list([row], datasets.Features({"messages": datasets.List(datasets.Json())}))
    assert '{"sum": null}' in seen(prepared(table, tokenizer), tokenizer)[0]


def test_arguments_that_were_encoded_twice_are_refused_with_that_cause(tokenizer):
    with pytest.raises(InputError, match="turn 2: the argument list of add is encoded as JSON twice"):
        prepared([{"messages": [user("Q"), calling(json.dumps(json.dumps({"x": 1})))]}], tokenizer)


def test_a_call_id_of_another_form_trains_under_a_template_that_wants_nine_characters(tokenizer):
    row = {"messages": [user("Q"), calling('{"x": 1}', identifier="call_Zk3mP0qLw8Yt")], "tools": [TOOL]}
    assert learned(prepared([row], tokenizer, chat_template_path=trl_template("mistral_7b_v0_3")), tokenizer) == [
        '[TOOL_CALLS] [{"name": "add", "arguments": {"x": 1}, "id": "mP0qLw8Yt"}]</s>'
    ]


@pytest.mark.parametrize(
    ("template", "turn", "part"),
    [
        ("gptoss", calling({"x": 1}, {"x": 2}), "call 2 of 2"),
        ("llama3_1", calling({"x": 1}) | {"content": "One moment."}, "text beside a tool call"),
        ("mistral_7b_v0_3", calling({"x": 1}) | {"reasoning_content": "R"}, "its reasoning"),
    ],
)
def test_a_part_that_the_template_would_drop_is_refused_by_name(tokenizer, template, turn, part):
    with pytest.raises(InputError, match=f"row 1: turn 2: the chat template cannot hold {part}"):
        prepared([{"messages": [user("Q"), turn]}], tokenizer, chat_template_path=trl_template(template))


def test_a_call_under_built_in_tools_ends_in_one_token_which_stops_generation(tokenizer):
    row = {"messages": [user("Q"), calling({"x": 1})], "chat_template_kwargs": {"builtin_tools": ["brave_search"]}}
    stops = choose_format(tokenizer, [row], TextOptions(chat_template_path=trl_template("llama3_1")))
    assert learned(prepared([row], tokenizer), tokenizer) == ['{"name": "add", "parameters": {"x": 1}}<|eom_id|>']
    assert tokenizer.convert_tokens_to_ids("<|eom_id|>") in stops


@pytest.mark.parametrize(
    "template", [None, "smollm2", "qwen3", "qwen3_coder", "llama3_1", "mistral_7b_v0_3", "glm4_7", "gptoss"]
)
def test_the_saved_tokenizer_parses_the_answers_that_were_learned(tokenizer, tmp_path, template):
    tool = function("add", "Adds.", x="integer", note="string")
    call = calling({"x": 1, "note": "a } b"})
    answers = [call, assistant("Two.", reasoning_content="Count."), assistant("Two.")]
    rows = [{"messages": [user("Q"), answer], "tools": [tool]} for answer in answers]
    dataset = prepared(rows, tokenizer, chat_template_path=template and trl_template(template))
    tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    parsed = [
        saved.parse_response(ids, prefix=example["input_ids"][:start], tools=[tool])
        for example in dataset
        for start, ids in spans(example)
    ]
    expected_call = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": call["tool_calls"][0]["function"]}],
    }
    assert parsed == [expected_call, *answers[1:]]


def test_a_second_template_for_tools_is_the_one_that_is_trained(tokenizer):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    turns += "{% if add_generation_prompt %}assistant: {% endif %}\n"
    tokenizer.chat_template = {"default": turns, "tool_use": "{{ tools | tojson }}" + turns}
    expected = [
        tokenizer.apply_chat_template([user("Q")], tools=tools, add_generation_prompt=True, tokenize=False) + "A</s>"
        for tools in ([TOOL], None)
    ]
    rows = [{"messages": [user("Q"), assistant("A")], "tools": tools} for tools in ([TOOL], None)]
    assert seen(prepared(rows, tokenizer), tokenizer) == expected
