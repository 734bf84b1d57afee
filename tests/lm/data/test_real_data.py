"""Public instruction files under real tokenizers. The expected text is read here with the standard library."""

import csv
import json

import pytest
from transformers import AutoTokenizer

from scl_hf.errors import InputError
from tests.lm.data.reading import from_file, learned, prepared

pytestmark = pytest.mark.slow


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return json.load(file) if path.suffix == ".json" else list(csv.DictReader(file))


def alpaca(row):
    return [row["output"]]


def share_gpt(row):
    for turn in row["conversations"]:
        if turn["from"] == "function_call":
            yield f"<tool_call>{json.dumps(json.loads(turn['value']), ensure_ascii=False)}</tool_call>"
        elif turn["from"] == "gpt":
            yield turn["value"]


ANSWERS = {
    "alpaca/alpaca_en_demo.jsonl": alpaca,
    "alpaca/code_alpaca_2k.jsonl": alpaca,
    "alpaca/gsm8k.jsonl": alpaca,
    "alpaca/stanford_alpaca_sample.jsonl": alpaca,
    "formats/seed_tasks.csv": alpaca,
    "formats/sharegpt_dummy_conversation.json": share_gpt,
    "formats/sharegpt_toolcall.json": share_gpt,
    "formats/prompt_completion_common_gen.jsonl": lambda row: [row["completion"].removesuffix("<|endoftext|>")],
    "formats/messages_content_parts.jsonl": lambda row: [
        turn["content"][0]["value"] for turn in row["messages"] if turn["loss_weight"]
    ],
}


@pytest.mark.parametrize(("model", "end"), [("SmolLM2-135M", "<|endoftext|>"), ("SmolLM2-135M-Instruct", "<|im_end|>")])
@pytest.mark.parametrize("name", ANSWERS)
def test_a_real_file_learns_exactly_its_answers(instruct_folder, name, model, end):
    tokenizer = AutoTokenizer.from_pretrained(f"HuggingFaceTB/{model}")
    answers = [
        answer + end for row in rows_of(instruct_folder / name) for answer in ANSWERS[name](row) if answer.strip()
    ]
    # The vocabulary lacks a few bytes, so the reference goes through the tokenizer too.
    expected = tokenizer.batch_decode(tokenizer(answers)["input_ids"])
    assert learned(prepared(from_file(instruct_folder / name), tokenizer, max_length=None), tokenizer) == expected


def test_the_nested_seed_tasks_get_a_message_that_says_what_to_change(instruct_folder, tokenizer):
    with pytest.raises(InputError, match=r"row 1: .*'instances' holds examples of its own .* Write one \w+ for each"):
        prepared(from_file(instruct_folder / "formats/self_instruct_seed_tasks.jsonl"), tokenizer)
