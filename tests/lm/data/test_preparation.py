import logging
import os
import pickle
import random
import tracemalloc
from itertools import chain, pairwise

import datasets
import pytest
import torch

from scl_hf.data import DataOptions, digest, load_splits
from scl_hf.errors import InputError
from scl_hf.lm.data import Collator, TextOptions, tokenize
from scl_hf.lm.data.conversion import Converter
from tests.data.writing import write
from tests.lm.data import reading
from tests.lm.data.reading import chat, learned, prepared


def pairs(count):
    draw = random.Random(0)
    return [{"prompt": f"{index}:", "completion": "x" * draw.randint(1, 40)} for index in range(count)]


def labelled_pairs(dataset):
    """Each label, with the token before it."""
    shifted = (zip(example["input_ids"], example["labels"][1:], strict=False) for example in dataset)
    return [pair for pair in chain.from_iterable(shifted) if pair[1] != -100]


class TorchRows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index % len(self.rows)]


def stream(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=2)


def transformed(rows):
    table = datasets.Dataset.from_list([{**row, "completion": "stale"} for row in rows])
    completions = {row["prompt"]: row["completion"] for row in rows}
    return table.with_transform(lambda batch: {**batch, "completion": [completions[p] for p in batch["prompt"]]})


def forbid_tokenising(monkeypatch):
    monkeypatch.setattr(Converter, "__call__", lambda *_: pytest.fail("tokenised again"))


@pytest.mark.parametrize("container", [list, TorchRows, datasets.Dataset.from_list, transformed, stream])
def test_every_kind_of_python_data_gives_the_same_rows(tokenizer, container):
    assert learned(prepared(container(pairs(5)), tokenizer), tokenizer) == [f"{r['completion']}</s>" for r in pairs(5)]


def test_cut_and_dropped_rows_are_counted_with_their_places_also_from_the_cache(tokenizer, caplog, monkeypatch):
    rows = [chat("Q", "A"), chat("Q", "x" * 99), chat("x" * 99, "A"), chat("Q", " "), chat("Q"), {"text": ""}]
    assert len(prepared(rows, tokenizer, max_length=50)) == 2
    forbid_tokenising(monkeypatch)
    prepared(rows, tokenizer, max_length=50)
    first, second = caplog.records
    assert (first.levelno, first.message) == (logging.WARNING, second.message)
    assert [line.strip() for line in first.message.splitlines()[1:]] == [
        "1 cut at max_length (the train data, row 2)",
        "2 dropped as empty (the train data, rows 4, 6)",
        "1 dropped with nothing to learn (the train data, row 5)",
        "1 dropped with nothing to learn within max_length (the train data, row 3)",
    ]


def test_clean_data_is_reported_as_information(tokenizer, caplog):
    with caplog.at_level(logging.INFO, "scl_hf"):
        prepared([{"prompt": "Q", "completion": "A", "source": "web"}], tokenizer)
    assert [(record.levelno, record.message) for record in caplog.records] == [
        (logging.INFO, "train: 1 examples (prompt and completion), 4 tokens, 2 learned\n  columns not used: 'source'")
    ]


@pytest.mark.parametrize("container", [list, stream])
def test_prompts_that_all_fill_max_length_are_an_error_that_names_the_fix(tokenizer, container):
    with pytest.raises(InputError, match=r"nothing to learn.*Raise max_length"):
        prepared(container([chat("x" * 99, "A")] * 2), tokenizer, max_length=50)


@pytest.mark.parametrize("container", [list, TorchRows, datasets.Dataset.from_list])
def test_another_rank_with_its_own_copies_hits_the_cache(container, monkeypatch):
    first = prepared(container(pairs(5)), reading.byte_pair_tokenizer())
    forbid_tokenising(monkeypatch)
    assert digest(prepared(container(pairs(5)), reading.byte_pair_tokenizer())) == digest(first)


def test_an_edit_that_keeps_the_size_and_the_time_is_seen_and_the_data_folder_stays_clean(tokenizer, tmp_path):
    path = tmp_path / "a.jsonl"
    for answer in "AB":
        write(path, [{"prompt": "Q", "completion": answer}])
        os.utime(path, (0, 0))
        rows, _ = load_splits(DataOptions(dataset_name=str(path)), 0)
        assert learned(prepared(rows, tokenizer), tokenizer) == [f"{answer}</s>"]
    assert list(tmp_path.iterdir()) == [path]


def test_another_option_template_or_vocabulary_misses_the_cache(tokenizer):
    rows = [{"prompt": "Q", "completion": "xyz"}]
    changes = [{}, {"max_length": 3}, {"completion_only_loss": False}, {"chat_template_path": "instruction"}]
    digests = [digest(prepared(rows, tokenizer, **options)) for options in changes]
    digests.append(digest(prepared(rows, tokenizer)))
    assert digests[-1] == digests[-2] != digests[0]
    tokenizer.add_tokens(["xyz"])
    assert len({*digests, digest(prepared(rows, tokenizer))}) == 5


def test_an_interrupted_preparation_leaves_nothing_that_a_later_one_would_trust(tokenizer, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Converter, "__call__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            prepared(pairs(3), tokenizer)
    assert len(prepared(pairs(3), tokenizer)) == 3


def test_a_malformed_last_row_is_found_before_any_tokenising(tokenizer, monkeypatch):
    forbid_tokenising(monkeypatch)
    with pytest.raises(InputError, match="row 1501"):
        prepared([*pairs(1_500), {"prompt": "Q"}], tokenizer)


@pytest.mark.parametrize("container", [list, stream])
@pytest.mark.parametrize("pack", [False, True])
def test_prepared_rows_come_back_untouched(tokenizer, container, pack):
    dataset = prepared(container(pairs(20)), tokenizer, pack=pack, max_length=64)
    assert tokenize(dataset, tokenizer, TextOptions(max_length=64), pack=pack) is dataset
    assert tokenize(dataset, tokenizer, TextOptions(max_length=64), name="eval") is dataset


@pytest.mark.parametrize("container", [list, stream])
def test_packing_fills_packs_with_every_sequence_whole(tokenizer, container):
    sequences = [(row["input_ids"], row["labels"]) for row in prepared(pairs(200), tokenizer)]
    bins = list(prepared(container(pairs(200)), tokenizer, pack=True, max_length=64))
    found = []
    for row in bins:
        starts = [index for index, position in enumerate(row["position_ids"]) if position == 0]
        for start, end in zip(starts, [*starts[1:], len(row["input_ids"])], strict=True):
            assert row["position_ids"][start:end] == list(range(end - start))
            found.append((row["input_ids"][start:end], row["labels"][start:end]))
    assert sorted(found) == sorted(sequences)
    assert max(len(row["input_ids"]) for row in bins) <= 64
    assert sum(len(ids) for ids, _ in sequences) > 0.95 * 64 * len(bins)


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("max_length", [2, 3, 16])
def test_every_token_of_a_long_text_is_learned_once_after_the_token_before_it(bos, max_length):
    tokenizer = reading.byte_pair_tokenizer(bos)
    texts = ["".join(random.Random(size).choices("xyz", k=size)) for size in (14, 15, 16, 29, 100)]
    dataset = prepared([{"text": text} for text in texts], tokenizer, max_length=max_length)
    assert labelled_pairs(dataset) == [pair for text in texts for pair in pairwise(tokenizer.encode(text + "</s>"))]
    assert max(map(len, dataset["input_ids"])) == max_length
    if bos and max_length > 2:
        assert {ids[0] for ids in dataset["input_ids"]} == {tokenizer.bos_token_id}


@pytest.mark.parametrize("container", [list, stream])
def test_wrapped_packing_fills_each_pack_and_loses_no_label(tokenizer, container):
    whole = prepared(pairs(50), tokenizer)
    packs = list(prepared(container(pairs(50)), tokenizer, pack=True, max_length=24, packing_strategy="wrapped"))
    assert labelled_pairs(packs) == labelled_pairs(whole)
    assert {len(pack["input_ids"]) for pack in packs[:-1]} <= {23, 24}
    for pack in packs:
        starts = [label for label, position in zip(pack["labels"], pack["position_ids"], strict=True) if not position]
        assert (pack["position_ids"][0], set(starts)) == (0, {-100})


def test_first_fit_packs_as_best_fit_and_an_unknown_strategy_is_refused(tokenizer):
    best, first = (prepared(pairs(9), tokenizer, pack=True, max_length=64, packing_strategy=s) for s in ("bfd", "ffd"))
    assert best.to_list() == first.to_list()
    with pytest.raises(InputError, match="packing_strategy is 'tight'"):
        prepared(pairs(1), tokenizer, packing_strategy="tight")


def test_packing_needs_a_max_length(tokenizer):
    with pytest.raises(InputError, match="max_length cannot be null"):
        prepared(pairs(1), tokenizer, pack=True, max_length=None)


def test_several_processes_give_the_same_rows_as_one(tokenizer, tmp_path, monkeypatch):
    alone = prepared(pairs(1_200), tokenizer, pack=True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    assert prepared(pairs(1_200), tokenizer, pack=True, dataset_num_proc=2).to_list() == alone.to_list()


def test_a_stream_loses_no_row_to_data_loader_workers(tokenizer):
    dataset = pickle.loads(pickle.dumps(prepared(stream(pairs(6)), tokenizer)))
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2)
    assert learned(loader, tokenizer) == [f"{row['completion']}</s>" for row in pairs(6)]


def test_the_collator_pads_on_the_right_and_survives_pickling():
    examples = [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, -100], "position_ids": [0, 1, 0]},
        {"input_ids": [8], "labels": [-100], "position_ids": [0]},
    ]
    batch = pickle.loads(pickle.dumps(Collator(9)))(examples)
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[5, 6, 7], [8, 9, 9]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "labels": [[-100, 6, -100], [-100, -100, -100]],
        "position_ids": [[0, 1, 0], [0, 0, 0]],
    }


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(tokenizer, tmp_path):
    def peak(count):
        path = write(tmp_path / f"{count}.json", [{"text": f"{index} " + "xy " * 700} for index in range(count)])
        tracemalloc.start()
        try:
            prepared(load_splits(DataOptions(dataset_name=path), 0)[0], tokenizer, max_length=256)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(2_500)
    assert peak(7_500) < 1.3 * small
