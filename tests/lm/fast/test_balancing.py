import json
import os
import random
from pathlib import Path

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from scl_hf.lm.fast.balancing import balance, balancer


def distinct_tokens(sequences):
    return len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})


@given(st.integers(1, 4), st.integers(2, 4), st.data())
def test_every_sequence_is_dealt_once_and_a_batch_costs_its_distinct_beginnings(size, count, data):
    tokens = st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=9)
    sequences = data.draw(st.lists(tokens, min_size=size * count, max_size=size * count))
    dealt = balance(list(range(len(sequences))), sequences, size)
    assert sorted(index for _, batch in dealt for index in batch) == list(range(len(sequences)))
    for cost, batch in dealt:
        assert (cost, len(batch)) == (distinct_tokens([sequences[index] for index in batch]), size)


@pytest.mark.parametrize("container", [list, Dataset.from_list])
def test_examples_with_the_same_long_system_prompt_stay_together(container):
    draw = random.Random(0)
    rows = [{"input_ids": [n % 4] * 300 + draw.choices(range(99), k=draw.randint(5, 40))} for n in range(32)]
    dealt = balancer(container(rows))(list(range(32)), 8)
    assert [len({index % 4 for index in batch}) for _, batch in dealt] == [1] * 4


@pytest.mark.skipif("SCL_DATA_DIR" not in os.environ, reason="needs SCL_DATA_DIR")
def test_the_fullest_of_8_ranks_with_16_alpaca_rows_is_within_3_percent_of_the_mean():
    lines = Path(os.environ["SCL_DATA_DIR"], "instruct/alpaca/stanford_alpaca_sample.jsonl").read_text().splitlines()
    rows, words, draw = [json.loads(line) for line in lines], {}, random.Random(0)
    for _ in range(5):
        texts = [
            f"Below is a task: {row['instruction']} {row['input']} {row['output']}" for row in draw.sample(rows, 128)
        ]
        sequences = [[words.setdefault(word, len(words)) for word in text.split()] for text in texts]
        loads = [
            distinct_tokens([sequences[n] for n in batch]) for _, batch in balance(list(range(128)), sequences, 16)
        ]
        assert max(loads) <= 1.03 * sum(loads) / 8
