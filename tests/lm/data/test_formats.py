import copy
from functools import partial
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from scl_hf.errors import InputError
from scl_hf.lm.data import TextOptions, choose_format, encode_prompt
from scl_hf.lm.data.formats import think_alike
from tests.lm.data import reading
from tests.lm.data.reading import assistant, chat, learned, prepared, seen, trl_template, user

PAIR = {"prompt": "Q", "completion": "A"}
TOOL_CHAT = {
    "system": "Be brief.",
    "tools": [{"name": "add", "description": "Adds up.", "parameters": {"type": "object", "properties": {}}}],
    "messages": [
        user("Question"),
        assistant("", tool_calls=[{"function": {"name": "add", "arguments": {"x": 41}}}]),
        {"role": "tool", "content": "Result"},
        assistant("Answer", reasoning="Thought"),
    ],
}


@pytest.fixture
def chat_tokenizer(tokenizer):
    choose_format(tokenizer, [PAIR], TextOptions(chat_template_path=trl_template("qwen2_5"), eos_token="<|im_end|>"))
    return tokenizer


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("row", [chat("Q", "A"), PAIR])
def test_the_saved_tokenizer_gives_the_training_prompt_with_a_bos_only_if_it_adds_one(tmp_path, row, bos):
    tokenizer = reading.byte_pair_tokenizer(bos)
    (example,) = prepared([row], tokenizer)
    tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    prompt = saved.apply_chat_template([user("Q")], add_generation_prompt=True, return_dict=False)
    assert example["input_ids"] == [*prompt, saved.convert_tokens_to_ids("A"), saved.eos_token_id]
    assert prompt.count(saved.bos_token_id) == bos


@pytest.mark.parametrize("template", [None, "llama3", "phi3"])
def test_choosing_again_on_the_prepared_rows_changes_nothing(tokenizer, template):
    options = TextOptions(chat_template_path=template and trl_template(template))
    before = choose_format(tokenizer, [chat("Q", "A")], options), tokenizer.chat_template, len(tokenizer)
    dataset = prepared([chat("Q", "A")], tokenizer)
    assert (choose_format(tokenizer, dataset, options), tokenizer.chat_template, len(tokenizer)) == before


def test_pairs_become_turns_beside_chats_and_a_plain_model_can_go_on_to_chats(tokenizer):
    assert seen(prepared([PAIR], tokenizer), tokenizer) == ["<s>QA</s>"]
    mixed = prepared([PAIR, chat("Q", "A"), {"text": "T"}], tokenizer)
    assert seen(mixed, tokenizer) == ["<s>### Instruction:\nQ\n\n### Response:\nA</s>"] * 2 + ["<s>T</s>"]


def test_a_chat_model_wraps_a_string_prompt_unless_it_is_already_rendered(chat_tokenizer):
    rendered = chat_tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True, tokenize=False)
    rows = [PAIR, {"prompt": rendered, "completion": "A<|im_end|>\n"}, {"prompt": "Q", "completion": "A<|endoftext|>"}]
    assert seen(prepared(rows, chat_tokenizer), chat_tokenizer) == [rendered + "A<|im_end|>"] * 3


def test_a_prompt_that_only_mentions_a_special_token_is_still_a_users_turn(chat_tokenizer):
    dataset = prepared([{"prompt": "What is <|im_start|> for?", "completion": "A"}], chat_tokenizer)
    assert seen(dataset, chat_tokenizer)[0].endswith("for?<|im_end|>\n<|im_start|>assistant\nA<|im_end|>")


def test_a_prompt_rendered_with_ordinary_tokens_is_not_wrapped_twice(tokenizer):
    rows = [{"prompt": "[INST] Q [/INST]", "completion": " A"}, PAIR]
    dataset = prepared(rows, tokenizer, chat_template_path=trl_template("mistral"))
    assert [text.count("[INST]") for text in seen(dataset, tokenizer)] == [1, 1]


@pytest.mark.parametrize(
    ("template", "call_end", "answer_end"),
    [
        ("smollm2", "<|im_end|>", "<|im_end|>"),
        ("gemma", "<end_of_turn>", "<end_of_turn>"),
        ("llama3_1", "<|eot_id|>", "<|eot_id|>"),
        ("qwen3", "<|im_end|>", "<|im_end|>"),
        ("phi3", "<|end|>", "<|end|>"),
        ("mistral_7b_v0_3", "</s>", "</s>"),
        ("gptoss", "<|call|>", "<|return|>"),
        ("glm4_7", "<|observation|>", "<|user|>"),
        ("deepseek_r1_distill", *["<\uff5cend▁of▁sentence\uff5c>"] * 2),
    ],
)
def test_no_template_loses_any_part_of_a_chat_and_every_answer_ends_in_a_stop_token(
    tokenizer, template, call_end, answer_end
):
    stops = choose_format(tokenizer, [TOOL_CHAT], TextOptions(chat_template_path=trl_template(template)))
    dataset = prepared([TOOL_CHAT], tokenizer)
    call, answer = learned(dataset, tokenizer)
    assert ("41" in call, call.endswith(call_end)) == (True, True)
    assert ("Thought" in answer, answer.endswith("Answer" + answer_end)) == (True, True)
    assert set(tokenizer.convert_ids_to_tokens(stops)) - {"<|eom_id|>"} == {call_end, answer_end, "</s>"}
    for text in ("Be brief.", "Adds up.", "Question", "Result"):
        assert text in "".join(seen(dataset, tokenizer))
        assert text not in call + answer


def test_a_thinking_template_learns_the_reasoning_of_every_turn_though_it_drops_it_from_the_history(tokenizer):
    row = {"messages": [user("P"), assistant("B", reasoning="R1"), user("Q"), assistant("A", reasoning="R2")]}
    dataset = prepared([row], tokenizer, chat_template_path=trl_template("qwen3"))
    assert learned(dataset, tokenizer) == [
        f"<think>\n{r}\n</think>\n\n{a}<|im_end|>" for r, a in [("R1", "B"), ("R2", "A")]
    ]
    assert "R1" not in seen(dataset, tokenizer)[1]


def test_a_row_can_set_the_templates_variables(tokenizer):
    row = {**chat("Q", "A"), "chat_template_kwargs": {"enable_thinking": False}}
    assert learned(prepared([row], tokenizer, chat_template_path=trl_template("qwen3")), tokenizer) == ["A<|im_end|>"]


def test_a_system_prompt_that_the_template_refuses_is_folded_in_alike_in_training_and_generation(tokenizer):
    messages = [{"role": "system", "content": "S"}, user("Q")]
    dataset = prepared([{"messages": [*messages, assistant("A")]}], tokenizer, chat_template_path=trl_template("gemma"))
    prompt = "<s><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\n"
    assert tokenizer.decode(encode_prompt(tokenizer, messages)) == prompt
    assert seen(dataset, tokenizer) == [prompt + "A<end_of_turn>"]


def test_a_template_that_prints_the_date_prints_a_fixed_one(tokenizer):
    assert "01 Jan 2025" in seen(prepared([PAIR], tokenizer, chat_template_path=trl_template("llama3_2")), tokenizer)[0]


def test_a_template_with_no_end_token_is_given_the_eos(tokenizer):
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}assistant: {% endif %}"
    assert learned(prepared([chat("P", "B", "Q", "A")], tokenizer), tokenizer) == ["B</s>", "A</s>"]


def test_a_template_borrowed_from_a_tokenizer_brings_its_tokens_and_its_eos(chat_tokenizer, tmp_path):
    chat_tokenizer.save_pretrained(tmp_path)
    base = reading.byte_pair_tokenizer()
    size = len(base)
    dataset = prepared([chat("Q", "A")], base, chat_template_path=str(tmp_path))
    assert (len(base), base.eos_token) == (size + 2, "<|im_end|>")
    assert dataset[0]["labels"][-3:] == [-100, *base.convert_tokens_to_ids(["A", "<|im_end|>"])]


def test_a_template_file_saved_on_windows_gives_the_same_tokens(tmp_path):
    template = "{% for m in messages %}\n<|{{ m.role }}|>\n{{ m.content }}{{ eos_token }}\n{% endfor %}\n"
    (tmp_path / "a.jinja").write_text(
        template + "{% if add_generation_prompt %}\n<|assistant|>\n{% endif %}\n", "utf-8-sig", newline="\r\n"
    )
    tokenizer = reading.byte_pair_tokenizer()
    dataset = prepared([chat("Q", "A")], tokenizer, chat_template_path=str(tmp_path / "a.jinja"))
    assert seen(dataset, tokenizer) == ["<s><|user|>\nQ</s>\n<|assistant|>\nA</s>"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template_path": "missing.jinja"}, "missing.jinja cannot be read"),
        ({"chat_template_path": "broken.jinja"}, "broken.jinja: the chat template fails"),
        ({"chat_template_path": "plain"}, "row 1: this example is a chat"),
        ({"eos_token": "<end>"}, "not in the tokenizer's vocabulary"),
    ],
)
def test_a_format_that_cannot_work_is_refused(tokenizer, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.jinja").write_text("{% for %}")
    with pytest.raises(InputError, match=message):
        prepared([chat("Q", "A")], tokenizer, **options)


def test_a_templates_own_refusal_names_the_row(tokenizer):
    rows = [{"messages": [user("P"), user("Q"), assistant("A")]}]
    with pytest.raises(InputError, match=r"row 1: .*roles must alternate"):
        prepared(rows, tokenizer, chat_template_path=trl_template("gemma"))


def test_a_base_model_is_compared_without_thinking_if_the_run_has_none(tokenizer):
    base = copy.deepcopy(tokenizer)
    choose_format(tokenizer, [chat("Q", "A")], TextOptions(chat_template_path=trl_template("qwen3")))
    base.chat_template = Path(trl_template("qwen3")).read_text()
    render = partial(base.apply_chat_template, [user("Q")], add_generation_prompt=True, tokenize=False)
    thinking, plain = render(), render(enable_thinking=False)
    think_alike(base, tokenizer)
    assert render() == plain != thinking
