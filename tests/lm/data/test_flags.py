import json

import pytest

from scl_hf.errors import InputError
from tests.data.writing import write
from tests.lm.data.reading import assistant, chat, from_file, learned, prepared, seen, user

FORMATS = {
    "messages": lambda answer: chat("Q", answer),
    "ShareGPT": lambda answer: {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": answer}]},
    "pair": lambda answer: {"prompt": "Q", "completion": answer},
    "Alpaca": lambda answer: {"instruction": "Q", "output": answer},
}
HISTORY = [user("P"), assistant("earlier"), user("Q")]


@pytest.mark.parametrize("example", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_an_example_marked_bad_is_left_out_and_counted(tokenizer, tmp_path, caplog, example, suffix):
    spellings = [("label", True, False), ("Label", 1, 0), ("label", "1.0", "0.0"), ("kto_tag", "TRUE", " False")]
    spellings += [("label", "good", "bad"), ("weight", 1, 0), ("skip", False, True), ("label", None, -1)]
    for number, (column, good, bad) in enumerate(spellings):
        rows = [{**example("right"), column: good}, {**example("wrong"), column: bad}]
        if suffix == "csv":
            rows = [{key: json.dumps(v) if isinstance(v, list) else v for key, v in row.items()} for row in rows]
        dataset = prepared(from_file(write(tmp_path / f"{number}.{suffix}", rows)), tokenizer)
        assert learned(dataset, tokenizer) == ["right</s>"]
        assert "1 left out, because the data marks them as bad" in caplog.messages[-1]


def test_a_label_that_is_a_class_drops_nothing(tokenizer):
    assert len(prepared([{"text": "T", "label": 0}, {**chat("Q", "A"), "label": "sports"}], tokenizer)) == 2
    rows = [{"instruction": "Q", "output": "A", "label": label} for label in range(3)]
    assert len(prepared(rows, tokenizer, dataset_columns={"label": None})) == 3


def test_another_column_can_be_the_label(tokenizer):
    rows = [{**chat("Q", "right"), "thumbs up": 1}, {**chat("Q", "wrong"), "thumbs up": 0}]
    assert learned(prepared(rows, tokenizer, dataset_columns={"label": "thumbs up"}), tokenizer) == ["right</s>"]


@pytest.mark.parametrize("assistant_only_loss", [None, False])
def test_a_flagged_turn_is_seen_but_not_learned(tokenizer, caplog, assistant_only_loss):
    flags = [{"weight": 0}, {"loss_weight": 0.0}, {"training": False}, {"masked": True}, {"Loss Mask": "0"}]
    turns = [assistant("wrong", **flag) for flag in flags] + [assistant([{"text": "wrong", "train": False}])]
    rows = [{"messages": [user("Q"), turn, user("P"), assistant("right", masked=False)]} for turn in turns]
    with caplog.at_level("INFO", "scl_hf"):
        dataset = prepared(rows, tokenizer, assistant_only_loss=assistant_only_loss)
    text = "".join(learned(dataset, tokenizer))
    assert (text.count("right"), text.count("wrong"), "".join(seen(dataset, tokenizer)).count("wrong")) == (6, 0, 6)
    assert "6 with flagged answers" in caplog.text


@pytest.mark.parametrize("key", [{"keep": False}, {"mask": 1}, {"approved": "no"}, {"train_detail": []}, {"score": 7}])
def test_an_unknown_key_that_could_be_a_flag_is_refused_by_name(tokenizer, key):
    with pytest.raises(InputError, match=f"turn 2: the key '{min(key)}' is unknown"):
        prepared([{"messages": [user("Q"), assistant("A", **key)]}], tokenizer)


def test_keys_that_are_no_flags_are_passed_over(tokenizer):
    turn = assistant("A", id=0, eot=True, model="m", created=1700000000, annotations=[], keep=None)
    assert learned(prepared([{"messages": [user("Q"), turn]}], tokenizer), tokenizer) == ["A</s>"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "right", "rejected": "wrong"},
        {"system": "S", "question": "Q", "chosen": "right", "rejected": "wrong"},
        {"instruction": "Q", "input": "", "chosen_response": "right", "rejected_response": "wrong"},
        {"prompt": HISTORY, "chosen": [assistant("right")], "rejected": [assistant("wrong")]},
        {"chosen": [*HISTORY, assistant("right")], "rejected": [*HISTORY, assistant("wrong")]},
        {"prompt": "Q", "chosen": chat("Q", "right")["messages"], "rejected": chat("Q", "wrong")["messages"]},
        {**chat("Q", "wrong"), "chosen": "right", "rejected": "wrong"},
        {
            "conversations": [{"from": ["human", "gpt"][i % 2], "value": text} for i, text in enumerate("PBQ")],
            "chosen": {"from": "gpt", "value": "right"},
            "rejected": {"from": "gpt", "value": "wrong"},
        },
        {
            "input": {"messages": [user("Q")]},
            "preferred_output": [assistant("right")],
            "non_preferred_output": [assistant("wrong")],
        },
    ],
)
def test_preference_data_learns_chosen_and_never_sees_rejected(tokenizer, caplog, row):
    with caplog.at_level("INFO", "scl_hf"):
        dataset = prepared([row], tokenizer)
    assert learned(dataset, tokenizer) == ["right</s>"]
    (text,) = seen(dataset, tokenizer)
    assert (text.count("Q"), "wrong" in text) == (1, False)
    assert "1 with a rejected answer" in caplog.text


def test_two_texts_with_no_prompt_part_at_the_first_word_that_differs(tokenizer):
    row = {"chosen": "Human: Q Assistant: right", "rejected": "Human: Q Assistant: ridiculous"}
    assert learned(prepared([row], tokenizer), tokenizer) == [" right</s>"]
