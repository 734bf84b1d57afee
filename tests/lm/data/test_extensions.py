import pytest

from scl_hf.errors import InputError
from scl_hf.lm.data import TextOptions, choose_format, tokenize
from tests.lm.data.reading import assistant, chat, learned, prepared, seen, served, trl_template, user

EMPTY_BLOCK = "<think>\n\n</think>\n\n"
REASONED = {"messages": [user("Q"), assistant("A", reasoning_content="R")]}


def system(content):
    return {"role": "system", "content": content}


def test_a_system_prompt_stays_when_every_token_is_learned(tokenizer):
    row = {"messages": [system("S"), user("Q"), assistant("A")]}
    dataset = prepared([row], tokenizer, chat_template_path=trl_template("mistral_7b_v0_3"), assistant_only_loss=False)
    assert learned(dataset, tokenizer) == ["[INST] S\n\nQ[/INST] A</s>"]


def test_a_second_system_turn_that_the_template_drops_joins_the_next_question(tokenizer):
    messages = [system("S"), user("P"), assistant("B"), system("T"), user("Q")]
    dataset = prepared(
        [{"messages": [*messages, assistant("A")]}], tokenizer, chat_template_path=trl_template("smollm3")
    )
    assert "<|im_start|>user\nT\n\nQ<|im_end|>" in served(tokenizer, messages)
    assert seen(dataset, tokenizer) == [served(tokenizer, messages) + "A<|im_end|>"]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant("A"), "\n</think>\n\nA"),
        (assistant("A", reasoning_content="R"), "R\n</think>\n\nA"),
        (assistant("<think>\nR\n</think>\n\nA"), "R\n</think>\n\nA"),
        (assistant("Write </think> last."), "\n</think>\n\nWrite </think> last."),
    ],
)
def test_a_thinking_block_that_the_prompt_opens_is_closed_before_the_answer(tokenizer, answer, expected):
    options = {"chat_template_path": trl_template("deepseek_r1_distill")}
    dataset = prepared([{"messages": [user("Q"), answer]}], tokenizer, **options)
    assert learned(dataset, tokenizer) == [expected + "<\uff5cend▁of▁sentence\uff5c>"]


@pytest.mark.parametrize("answer", ["A", EMPTY_BLOCK + "A"])
def test_data_without_reasoning_saves_thinking_off_as_a_default(tokenizer, answer):
    options = TextOptions(chat_template_path=trl_template("qwen3"))
    choose_format(tokenizer, [chat("Q", answer)], options)
    dataset = tokenize([chat("Q", answer)], tokenizer, options)
    choose_format(tokenizer, dataset, options)
    assert learned(dataset, tokenizer) == ["A<|im_end|>"]
    assert served(tokenizer, [user("Q")]).endswith("assistant\n" + EMPTY_BLOCK)
    assert served(tokenizer, [user("Q")], enable_thinking=True).endswith("assistant\n")


def test_reasoning_anywhere_in_the_data_turns_thinking_on_again(tokenizer):
    prepared([chat("Q", "A")], tokenizer, chat_template_path=trl_template("qwen3"))
    choose_format(tokenizer, [chat("Q", "A")] * 1_001 + [REASONED], TextOptions())
    assert served(tokenizer, [user("Q")]).endswith("assistant\n")


def test_an_evaluation_example_keeps_its_reasoning_where_thinking_is_off(tokenizer):
    prepared([chat("Q", "A")], tokenizer, chat_template_path=trl_template("qwen3"))
    dataset = tokenize([REASONED], tokenizer, TextOptions(), name="eval")
    assert seen(dataset, tokenizer)[0].endswith("assistant\n<think>\nR\n</think>\n\nA<|im_end|>")


def test_typed_reasoning_goes_where_the_template_keeps_reasoning(tokenizer):
    dataset = prepared(
        [chat("Q", "<think>\nR\n</think>\n\nA"), REASONED], tokenizer, chat_template_path=trl_template("gptoss")
    )
    assert dataset[0] == dataset[1]


def test_the_recipes_variables_are_trained_with_and_saved(tokenizer):
    kwargs = {"reasoning_effort": "low", "model_identity": 'It\'s {{ "me" }} %}\n\\é'}
    dataset = prepared(
        [chat("Q", "A")], tokenizer, chat_template_path=trl_template("gptoss"), chat_template_kwargs=kwargs
    )
    prompt = served(tokenizer, [user("Q")])
    assert ("Reasoning: low" in prompt, kwargs["model_identity"] in prompt, "2025-01-01" in prompt) == (True,) * 3
    assert seen(dataset, tokenizer)[0].startswith(prompt)


def test_a_template_may_stand_in_the_recipe(tokenizer):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    dataset = prepared([chat("Q", "A")], tokenizer, chat_template=template)
    assert seen(dataset, tokenizer) == ["<s><|user|>Q</s><|assistant|>A</s>"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "{{ messages }}"}, "Keep one"),
        ({"chat_template": "chatml", "chat_template_path": None}, "takes Jinja text"),
        ({"chat_template_kwargs": {"a %}": 1}}, "cannot set 'a %}'"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "row 1: an answer has reasoning"),
    ],
)
def test_template_keys_that_cannot_work_are_refused(tokenizer, options, message):
    with pytest.raises(InputError, match=message):
        prepared([REASONED], tokenizer, **{"chat_template_path": trl_template("qwen3"), **options})
