import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scl_hf.lm.data import Collator, encode_prompt
from tests.lm.data import reading
from tests.lm.data.reading import assistant, chat, learned, prepared, seen, spans, trl_template, user

seeded = settings(derandomize=True, deadline=None, max_examples=12)
texts = st.lists(st.sampled_from(["a", "b", " ", "\n", "é", "中", "### Response:\n"]), max_size=6).map("".join)
said = texts.filter(str.strip)
chats = st.lists(st.lists(st.tuples(said, said, st.booleans()), min_size=1, max_size=3), min_size=1, max_size=4)
TOKENIZERS = [reading.byte_pair_tokenizer, reading.sentence_piece_tokenizer]


@pytest.mark.parametrize("make_tokenizer", TOKENIZERS)
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, lambda answer: f"{answer}</s>"),
        ("qwen2_5", lambda answer: f"{answer}<|im_end|>"),
        ("phi3", lambda answer: f"{answer}<|end|>"),
        ("llama3", lambda answer: f"{answer.strip()}<|eot_id|>"),
        ("gemma", lambda answer: f"{answer.strip()}<end_of_turn>"),
        ("qwen3", lambda answer: answer.lstrip("\n") + "<|im_end|>"),
    ],
)
@seeded
@given(conversations=chats)
def test_the_answers_and_only_they_are_learned_each_after_its_generation_prompt(
    make_tokenizer, template, expected, conversations
):
    tokenizer = make_tokenizer()
    rows, answers, histories = [], [], []
    for turns in conversations:
        messages = []
        for question, answer, has_weight in [*turns, ("last", "word", True)]:
            messages.append(user(question))
            if has_weight:
                answers.append(expected(answer))
                histories.append(list(messages))
            messages.append(assistant(answer, weight=int(has_weight)))
        rows.append({"messages": messages})
    dataset = prepared(rows, tokenizer, chat_template_path=template and trl_template(template))
    assert learned(dataset, tokenizer) == answers
    prefixes = [example["input_ids"][:start] for example in dataset for start, _ in spans(example)]
    for prefix, history in zip(prefixes, histories, strict=True):
        reference = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
        assert encode_prompt(tokenizer, history) == reference
        assert prefix.count(tokenizer.bos_token_id) == 1
        assert prefix == reference


@pytest.mark.parametrize("make_tokenizer", TOKENIZERS)
@seeded
@given(pairs=st.lists(st.tuples(said, said), min_size=1, max_size=8))
def test_a_completion_follows_the_prompts_own_tokens_even_where_they_would_merge(make_tokenizer, pairs):
    tokenizer, pairs = make_tokenizer(), [*pairs, ("b ", "a"), ("a", "b")]
    dataset = prepared([{"prompt": prompt, "completion": completion} for prompt, completion in pairs], tokenizer)
    for (prompt, completion), example in zip(pairs, dataset, strict=True):
        ((start, ids),) = spans(example)
        assert example["input_ids"][:start] == tokenizer.encode(prompt) == encode_prompt(tokenizer, [user(prompt)])
        assert tokenizer.decode(ids) == completion + "</s>"


def test_the_last_eos_keeps_its_label_when_it_is_also_the_pad_token(tokenizer):
    examples = prepared([chat("Q", "A"), chat("Q", "A longer one")], tokenizer).to_list()
    batch, end = Collator(tokenizer.pad_token_id)(examples), len(examples[0]["input_ids"])
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == batch["labels"][0, end - 1] == batch["input_ids"][0, -1]
    assert batch["labels"][0, end:].unique().tolist() == [-100]
    assert batch["attention_mask"].sum(1).tolist() == [len(example["input_ids"]) for example in examples]


def test_an_eos_that_the_tokenizer_sees_only_after_a_space_still_ends_the_answer():
    tokenizer = reading.sentence_piece_tokenizer(normalized_eos=True)
    assert tokenizer.encode("a</s>")[-1] != tokenizer.eos_token_id
    assert prepared([chat("Q", "a")], tokenizer)[0]["labels"][-1] == tokenizer.eos_token_id


TURNS = {"prompt": [user("P"), assistant("B"), user("Q")], "completion": [assistant("A")]}
WHOLE = "### Instruction:\nQ\n\n### Response:\nA</s>\n\n"


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (chat("Q", "A"), {"assistant_only_loss": False}, [WHOLE]),
        (chat("Q", "A"), {"completion_only_loss": False}, ["A</s>"]),
        ({"prompt": "Q", "completion": "A"}, {"completion_only_loss": False}, ["QA</s>"]),
        ({"prompt": "Q", "completion": "A"}, {"assistant_only_loss": False}, ["A</s>"]),
        ({"instruction": "Q", "output": "A"}, {"completion_only_loss": False}, [WHOLE]),
        ({"instruction": "Q", "output": "A"}, {"completion_only_loss": True, "assistant_only_loss": False}, ["A</s>"]),
        (TURNS, {}, ["A</s>"]),
        (TURNS, {"completion_only_loss": False, "assistant_only_loss": True}, ["B</s>", "A</s>"]),
        (
            {"prompt": [user("P")], "completion": [assistant("B"), user("Q"), assistant("A")]},
            {"assistant_only_loss": False},
            ["B</s>\n\n" + WHOLE.rstrip()],
        ),
    ],
)
def test_the_loss_options_choose_what_is_learned(tokenizer, row, options, expected):
    assert learned(prepared([row], tokenizer, **options), tokenizer) == expected


def test_a_long_chat_keeps_its_start_and_a_cut_answer_does_not_learn_to_stop(tokenizer):
    start = "### Instruction:\nQ\n\n### Response:\nA</s>\n\n### Instruction:\nQ\n\n### Response:\nxyz"
    dataset = prepared([chat("Q", "A", "Q", "xyz and more")], tokenizer, max_length=len(tokenizer.encode(start)))
    assert seen(dataset, tokenizer) == ["<s>" + start]
    assert learned(dataset, tokenizer) == ["A</s>", "xyz"]


def test_turns_past_the_cut_are_not_rendered_one_by_one(tokenizer, monkeypatch):
    from transformers.utils import chat_template_utils

    render, calls = chat_template_utils.render_jinja_template, []
    monkeypatch.setattr(
        chat_template_utils, "render_jinja_template", lambda *a, **k: calls.append(1) or render(*a, **k)
    )
    assert learned(prepared([chat(*["Q", "A"] * 1_000)], tokenizer, max_length=50), tokenizer) == ["A</s>"]
    assert len(calls) < 100
