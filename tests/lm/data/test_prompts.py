import pytest

from scl_hf.data import Row
from scl_hf.errors import InputError
from scl_hf.lm.data import PromptEncoder
from tests.lm.data import reading
from tests.lm.data.reading import assistant, chat, prepared, spans, trl_template, user
from tests.lm.data.test_tools import GEMINI, OPENAI


@pytest.mark.parametrize("template", [None, "smollm2", "qwen3"])
def test_prompts_and_references_have_the_tokens_of_training(tokenizer, template):
    rows = [
        GEMINI,
        chat("P", "B", "Q </s>", "A"),
        {"instruction": "Q", "output": "A"},
        {"prompt": "Q", "completion": "A"},
    ]
    dataset = prepared(rows, tokenizer, chat_template_path=template and trl_template(template))
    expected = [(example["input_ids"][:start], ids) for example in dataset for start, ids in spans(example)]
    encoder = PromptEncoder(tokenizer)
    for examples in (rows, dataset):
        assert [(p.input_ids, p.reference_ids) for row in examples for p in encoder.read(row)] == expected


def test_an_example_with_no_good_answer_is_a_prompt_alone(tokenizer):
    prepared([chat("Q", "A")], tokenizer)
    expected = tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True, return_dict=False)
    flagged = {"messages": [user("Q"), assistant("A", weight=0)]}
    for row in ({"prompt": "Q"}, {"Instruction": "Q"}, chat("Q"), {**chat("Q", "A"), "label": False}, flagged):
        (prompt,) = PromptEncoder(tokenizer).read(row)
        assert (prompt.input_ids, prompt.messages, prompt.reference) == (expected, [user("Q")], None)


def test_the_last_question_is_asked_although_only_an_earlier_one_has_a_good_answer(tokenizer):
    prepared([chat("Q", "A")], tokenizer)
    turns = [user("P"), assistant("B"), user("Q")]
    flagged = {"messages": [*turns, assistant("A", weight=0)]}
    for row in ({"instruction": "Q", "history": [["P", "B"]]}, chat("P", "B", "Q", ""), flagged):
        earlier, last = PromptEncoder(tokenizer).read(row)
        assert (earlier.reference, last.messages, last.reference) == (assistant("B"), turns, None)


def test_a_model_that_we_did_not_save_sees_the_tools_and_has_its_calls_parsed(tokenizer):
    prepared([OPENAI], tokenizer, chat_template_path=trl_template("smollm2"))
    base = reading.byte_pair_tokenizer()
    base.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    with open(trl_template("smollm2")) as file:
        base.chat_template = template = "<s>" + file.read()
    encoder = PromptEncoder(base)
    prompt, _ = encoder.read(OPENAI)
    assert prompt.input_ids == PromptEncoder(tokenizer).read(OPENAI)[0].input_ids
    parsed = encoder.parse(prompt, prompt.reference_ids)
    assert [call["function"] for call in parsed["tool_calls"]] == [{"name": "add", "arguments": {"x": 1}}]
    broken = "<tool_call>{oops</tool_call>"
    assert encoder.parse(prompt, base.encode(broken, add_special_tokens=False)) == assistant(broken)
    assert (base.chat_template, base.response_template) == (template, None)


def test_a_model_without_a_template_continues_the_text(tokenizer):
    (prompt,) = PromptEncoder(tokenizer).read({"prompt": "Q", "completion": "A"})
    assert (prompt.input_ids, tokenizer.decode(prompt.reference_ids)) == (tokenizer.encode("Q"), "A</s>")


def test_a_faulty_prompt_is_refused_with_its_place(tokenizer):
    with pytest.raises(InputError, match=r"a\.csv, row 3: .*no known format"):
        PromptEncoder(tokenizer).read(Row("a.csv", 3, {"query": "Q"}))
