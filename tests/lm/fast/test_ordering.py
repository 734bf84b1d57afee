import random

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from scl_hf import SCLTrainer
from scl_hf.lm.fast import ordering
from scl_hf.lm.fast.ordering import continued_chats, grouped
from tests import tiny
from tests.lm.fast.test_balancing import distinct_tokens

# As Qwen 3's and DeepSeek's, it drops the reasoning of earlier turns.
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def example(prompt, answer):
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def under_prompts(counts):
    draw = random.Random(0)
    prompts = [[2 + number] * 40 for number, count in enumerate(counts) for _ in range(count)]
    draw.shuffle(prompts)
    return [example([*prompt, 100 + number], draw.choices(range(2, 99), k=4)) for number, prompt in enumerate(prompts)]


@given(st.integers(1, 4), st.integers(1, 4), st.data())
def test_grouping_keeps_every_sequence_and_never_runs_more_tokens(size, count, data):
    parts = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 40])), min_size=1, max_size=3)
    runs = data.draw(st.lists(parts, min_size=size * count, max_size=size * count))
    texts = [[token for token, repeats in text for _ in range(repeats)] for text in runs]
    order = grouped(list(map(np.array, texts)), size)
    assert sorted(order) == list(range(len(texts)))
    after, before = (
        sum(distinct_tokens([texts[n] for n in each[start : start + size]]) for start in range(0, len(texts), size))
        for each in (order, sorted(order))
    )
    assert after <= before


def test_ten_shuffled_system_prompts_run_once_each_in_four_micro_batches():
    texts = [np.array(row["input_ids"]) for row in under_prompts([5, 3, 4, 4, 2, 3, 3, 1, 6, 1])]
    batches = np.reshape(grouped(texts, 8), (4, 8))
    assert sum(len({texts[number][0] for number in batch}) for batch in batches) == 10


@pytest.mark.parametrize("rows_at_a_time", [2, 100])
def test_only_a_prompt_that_holds_the_last_prompt_and_answer_continues_a_chat(rows_at_a_time, monkeypatch):
    monkeypatch.setattr(ordering, "ROWS_AT_A_TIME", rows_at_a_time)
    system, think, first, second = list(range(100, 140)), [7, 8], [20, 21, 22, 23, 1], [30, 1]
    rows = [
        example([*system, 50, *think], [9, 9, *first]),
        example([*system, 50, *first, 51, *think], [9, *second]),
        example([*system, 50, *first, 51, *second, 52], first),
        example([*system, 53], second),
        example([*system, 53], first),  # another answer to one prompt
        example([*system, 53, 54], first),  # a longer question
        example([*system, 53, 54, *first, 55], second),
        example([*system, 53, 54, *first, 55, *second], []),
        example([5] * 60 + second, first),
    ]
    assert np.flatnonzero(continued_chats(Dataset.from_list(rows))).tolist() == [1, 2, 6]


def test_the_sequences_of_a_reasoning_chat_are_drawn_together_and_the_chats_anew_each_epoch(tmp_path):
    def turn(chat, number):
        answer = {"role": "assistant", "content": f"It is {chat + number}.", "reasoning_content": "Add them."}
        return [{"role": "user", "content": f"{chat} plus {number}?"}, answer]

    tokenizer = tiny.chat_tokenizer()
    tokenizer.chat_template = TEMPLATE
    chats = [{"messages": [message for n in range(1 + chat % 3) for message in turn(chat, n)]} for chat in range(9)]
    trainer = SCLTrainer(tiny.model(), tiny.arguments(tmp_path), None, chats, None, tokenizer)
    loader, orders = trainer.get_train_dataloader(), []
    for epoch in (0, 1, 0):
        loader.set_epoch(epoch)
        texts = [tokenizer.decode(ids) for batch in loader for ids in batch["input_ids"]]
        drawn = [int(text.partition(" plus")[0][-1]) for text in texts]
        orders.append(list(dict.fromkeys(drawn)))
        assert drawn == [chat for chat in orders[-1] for _ in range(1 + chat % 3)]
        assert sorted(orders[-1]) == list(range(9))
    assert orders[0] == orders[2] != orders[1]


def test_accumulated_steps_share_their_prompts_learn_as_whole_ones_and_resume(tmp_path):
    def train(folder, size, checkpoint=None):
        model, prompts = tiny.model().double(), []
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size, "max_steps": 4}
        args = tiny.arguments(tmp_path / folder, **settings, save_strategy="steps", save_steps=1)
        model.register_forward_pre_hook(lambda _, __, x: prompts.append(x["input_ids"][:, 0]), with_kwargs=True)
        SCLTrainer(model, args, None, under_prompts([10, 9]), None, tiny.tokenizer()).train(checkpoint)
        return model.state_dict(), [len(batch.unique()) for batch in prompts]

    (whole, _), (split, prompts) = train("whole", 8), train("split", 2)
    assert sum(prompts[:4]) <= 5 >= sum(prompts[4:8])
    torch.testing.assert_close(split, whole, rtol=0, atol=1e-5)
    resumed, _ = train("resumed", 2, str(tmp_path / "split" / "checkpoint-1"))
    torch.testing.assert_close(resumed, split, rtol=0, atol=0)
