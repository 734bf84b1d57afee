import datasets
import pytest

from scl_hf.data import DataOptions, as_rows, digest, load_splits
from scl_hf.errors import InputError
from tests.data.writing import write


def rows(count, prefix="r"):
    return [{"text": f"{prefix}{index}"} for index in range(count)]


def names(count, prefix="r"):
    return [row["text"] for row in rows(count, prefix)]


def texts(seed=0, **options):
    splits = load_splits(DataOptions(**options), seed)
    return [None if split is None else [row.values["text"] for row in split] for split in splits]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("size", "held"), [(None, 5), (0.2, 20), (7, 7), (7.0, 7), (0.001, 1)])
def test_held_out_rows_and_training_rows_partition_the_data(tmp_path, size, held, streaming):
    path = write(tmp_path / "a.jsonl", rows(100))
    train, held_out = texts(dataset_name=path, eval_size=size, dataset_streaming=streaming)
    assert len(held_out) == held
    assert sorted(train + held_out) == sorted(names(100))


def test_the_default_held_out_set_is_capped_and_a_tiny_data_set_has_none(tmp_path):
    assert len(texts(dataset_name=write(tmp_path / "a.jsonl", rows(11_000)))[1]) == 500
    assert texts(dataset_name=write(tmp_path / "b.jsonl", rows(19))) == [names(19), None]


def test_the_held_out_rows_depend_on_the_seed_and_not_on_the_format_or_the_training_subset(tmp_path):
    json_lines, table = (write(tmp_path / name, rows(100)) for name in ("a.jsonl", "a.csv"))
    held_out = texts(dataset_name=json_lines)[1]
    assert texts(dataset_name=table, max_train_samples=9)[1] == held_out
    assert texts(seed=1, dataset_name=json_lines)[1] != held_out


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("column", ["id", "idx", "prompt_id", "Unnamed: 0"])
def test_no_copy_of_a_held_out_row_is_trained_on(tmp_path, streaming, column):
    path = write(tmp_path / "a.jsonl", [{column: index, **row} for index, row in enumerate(rows(50) * 3)])
    train, held_out = texts(dataset_name=path, eval_size=0.2, dataset_streaming=streaming)
    assert (len(train), len(held_out)) == (120, 30)
    assert not set(train) & set(held_out)


def test_subsets_are_seeded_samples_of_their_own_splits(tmp_path):
    options = {"dataset_name": write(tmp_path / "a.jsonl", rows(200)), "max_train_samples": 20, "max_eval_samples": 3}
    train, held_out = texts(**options)
    assert (len(set(train)), len(set(held_out) - set(train))) == (20, 3)
    assert max(int(name[1:]) for name in train) > 100
    assert texts(**options) == [train, held_out]


def test_a_folder_is_split_by_its_file_names_and_unmarked_files_are_trained_on(tmp_path, caplog):
    for name, prefix in [("train/0.csv", "a"), ("latest.jsonl.gz", "b"), ("dev.json", "v"), ("test-0.parquet", "t")]:
        write(tmp_path / name, rows(2, prefix))
    write(tmp_path / ".hidden" / "copy.jsonl", rows(2, "h"))
    (tmp_path / "more.xlsx").touch()
    assert texts(dataset_name=str(tmp_path)) == [["b0", "b1", "a0", "a1"], ["v0", "v1"]]
    assert texts(dataset_name=str(tmp_path), dataset_test_split="test")[1] == ["t0", "t1"]
    assert "more.xlsx" in caplog.text


def test_text_files_in_a_folder_are_data_only_if_nothing_else_is(tmp_path, caplog):
    for name in ("a.txt", "README.txt", "val/b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert texts(dataset_name=str(tmp_path)) == [["a.txt"], ["val/b.txt"]]
    write(tmp_path / "rows.jsonl", rows(2))
    assert texts(dataset_name=str(tmp_path)) == [names(2), None]
    assert "not read: a.txt, b.txt" in caplog.text


@pytest.mark.parametrize("pattern", ["", "/**/*.json*"])
def test_a_run_or_model_saved_under_the_data_folder_is_not_data(tmp_path, pattern):
    write(tmp_path / "rows.jsonl", rows(2))
    for name in ("run/_run.json", "run/checkpoint-1/trainer_state.json", "copy/config.json", "copy/tokenizer.json"):
        write(tmp_path / name, rows(1, "ours"))
    (tmp_path / "copy/model.safetensors").touch()
    assert texts(dataset_name=f"{tmp_path}{pattern}") == [names(2), None]


@pytest.fixture
def train_and_test(tmp_path):
    write(tmp_path / "train.jsonl", rows(40))
    write(tmp_path / "test.jsonl", rows(3, "t"))
    return str(tmp_path)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_test_split_does_not_stand_in_for_validation(train_and_test, streaming):
    train, held_out = texts(dataset_name=train_and_test, dataset_streaming=streaming)
    assert (len(held_out), sorted(train + held_out)) == (2, sorted(names(40)))


@pytest.mark.parametrize("split", ["test", "test[:2]", "train[:1]+test"])
def test_a_test_split_that_is_named_still_selects_no_checkpoint(train_and_test, split):
    with pytest.raises(InputError, match="must not select the checkpoint"):
        load_splits(DataOptions(dataset_name=train_and_test, dataset_test_split=split), 0, selecting=True)


def test_a_test_split_is_for_validation_only_when_the_recipe_says_so(train_and_test):
    train, held_out = load_splits(DataOptions(dataset_name=train_and_test, test_as_validation=True), 0, selecting=True)
    assert (len(train), [row.values["text"] for row in held_out]) == (40, names(3, "t"))
    with pytest.raises(InputError, match="has no validation split, only test, train"):
        texts(dataset_name=f"{train_and_test}/train.jsonl", eval_dataset_name=train_and_test)


def test_a_glob_under_the_home_folder_leaves_out_the_evaluation_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for prefix in "abc":
        write(tmp_path / f"{prefix}.jsonl", rows(1, prefix))
    assert texts(dataset_name="~/*.jsonl", eval_dataset_name="~/b.jsonl") == [["a0", "c0"], ["b0"]]


def test_a_file_name_with_brackets_is_no_glob(tmp_path):
    assert texts(dataset_name=write(tmp_path / "a [1].jsonl", rows(2)))[0] == names(2)


def test_slices_of_a_split_work_on_files(tmp_path):
    path = write(tmp_path / "a.jsonl", rows(10))
    splits = texts(dataset_name=path, dataset_train_split="train[:80%]", dataset_test_split="train[-2:]")
    assert splits == [names(8), ["r8", "r9"]]


def test_a_folder_says_which_files_it_keeps_from_training(tmp_path, caplog):
    for name, prefix in [("trainset.jsonl", "a"), ("valdata.jsonl", "v"), ("TestSet.jsonl", "t")]:
        write(tmp_path / name, rows(2, prefix))
    with caplog.at_level("INFO", "scl_hf"):
        assert texts(dataset_name=str(tmp_path)) == [["a0", "a1"], ["v0", "v1"]]
    assert "the test split, going by the names, is TestSet.jsonl" in caplog.text


def test_evaluation_rows_that_are_also_trained_on_are_reported(tmp_path, caplog):
    train = write(tmp_path / "all.jsonl", rows(10))
    texts(dataset_name=train, eval_dataset_name=write(tmp_path / "new.csv", rows(2, "t")))
    assert not caplog.text
    texts(dataset_name=train, eval_dataset_name=write(tmp_path / "old.csv", rows(1, "t") + rows(2)))
    assert f"2 of the 3 evaluation examples (first: {tmp_path / 'old.csv'}, row 3)" in caplog.text


@pytest.mark.parametrize("buffer", [30, 1_000])
def test_a_training_stream_is_shuffled_by_seed_and_loses_no_row(tmp_path, monkeypatch, buffer):
    monkeypatch.setattr("scl_hf.data.rows.SHUFFLE_BUFFER", buffer)
    train, held_out = write(tmp_path / "a.jsonl", rows(100)), write(tmp_path / "b.jsonl", rows(9, "t"))
    options = {"dataset_name": train, "eval_dataset_name": held_out, "dataset_streaming": True}
    first, again, other = (texts(seed, **options) for seed in (0, 0, 1))
    assert names(100) != first[0] == again[0] != other[0]
    assert (sorted(first[0]), first[1]) == (sorted(names(100)), names(9, "t"))


def test_streams_are_interleaved_and_can_be_read_again(tmp_path):
    paths = [write(tmp_path / "a.jsonl", rows(3, "a")), write(tmp_path / "b.parquet", rows(1, "b"))]
    train, _ = load_splits(DataOptions(dataset_name=paths, dataset_streaming=True), 0)
    assert [[row.values["text"] for row in train.head(2)] for _ in range(2)] == [["a0", "b0", "a1", "a2"]] * 2


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_a_repository_is_read_by_config_and_split_with_its_text_as_typed(tmp_path, extension, streaming):
    write(tmp_path / f"one.{extension}", [{"text": "007"}, {"text": "1.50"}])
    write(tmp_path / f"two.{extension}", [{"text": "NA"}])
    (tmp_path / "README.md").write_text(
        f"---\nconfigs:\n- config_name: other\n  data_files: two.{extension}\n- config_name: codes\n  data_files:\n"
        f"  - {{split: train_sft, path: one.{extension}}}\n  - {{split: test_sft, path: two.{extension}}}\n---\n"
    )
    options = {"dataset_config": "codes", "dataset_train_split": "train_sft", "dataset_streaming": streaming}
    assert texts(dataset_name=str(tmp_path), test_as_validation=True, **options) == [["007", "1.50"], ["NA"]]


def test_a_hub_id_goes_to_datasets_and_its_failure_is_one_message(monkeypatch):
    def refuse(path, name, **_):
        raise ConnectionError(f"no {path}:{name}")

    monkeypatch.setattr(datasets, "load_dataset_builder", refuse)
    with pytest.raises(InputError, match=r"is no local file or folder.*no someone/rows:en"):
        texts(dataset_name="someone/rows", dataset_config="en")


def test_a_folder_from_save_to_disk_keeps_its_splits(tmp_path):
    splits = {"train": datasets.Dataset.from_list(rows(3)), "test": datasets.Dataset.from_list(rows(1, "t"))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert texts(dataset_name=str(tmp_path), dataset_test_split="test") == [names(3), ["t0"]]


def test_a_mixture_has_its_fractions_and_columns(tmp_path):
    first = write(tmp_path / "a.jsonl", [{**row, "extra": 1} for row in rows(30, "a")])
    second = write(tmp_path / "b.csv", rows(100, "b"))
    mixture = [
        {"path": "json", "data_files": first, "columns": ["text"], "fraction": 3},
        {"path": second, "fraction": 1},
    ]
    train, _ = load_splits(DataOptions(datasets=mixture, eval_size=0), 0)
    assert [(row.source, list(row.values)) for row in train] == [(first, ["text"])] * 30 + [(second, ["text"])] * 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_name": None}, "Set either dataset_name"),
        ({"datasets": [{"path": "a.jsonl"}]}, "Set either dataset_name"),
        ({"dataset_name": None, "datasets": [{"path": "a.jsonl", "share": 1}]}, "entry 1.*fraction"),
        ({"dataset_name": None, "datasets": [{"path": "a.jsonl", "fraction": 1}, {"path": "a.jsonl"}]}, "every entry"),
        ({"dataset_name": None, "datasets": [{"path": "a.jsonl", "columns": ["txt"]}]}, "no column 'txt'"),
        ({"dataset_name": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"dataset_name": "*.csv"}, "There is no JSON"),
        ({"dataset_test_split": "tset"}, "no split 'tset'"),
        ({"dataset_train_split": "train[5]"}, "Write a slice"),
        ({"dataset_train_split": "train[:0]"}, "has no examples"),
        ({"dataset_test_split": "train[:0]"}, "evaluation split has no examples"),
        ({"eval_size": 10}, "hold out all 10"),
        ({"eval_size": 1.5}, "whole number"),
        ({"max_train_samples": 0}, "at least 1"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", rows(10))
    with pytest.raises(InputError, match=message):
        texts(**{"dataset_name": "a.jsonl", **options})


@pytest.mark.parametrize("data", ["a.jsonl", {"train": []}, iter([])])
def test_what_is_not_one_rereadable_split_is_refused(data):
    with pytest.raises(InputError, match="Pass one split"):
        as_rows(data)


def test_the_digest_follows_the_content_and_not_how_it_is_stored():
    def dataset(*ids):
        return datasets.Dataset.from_dict({"input_ids": list(ids)})

    whole = dataset([1, 2], [3])
    assert digest(datasets.concatenate_datasets([dataset([1, 2]), dataset([3])])) == digest(whole)
    assert digest(dataset([3], [9], [1, 2]).select([2, 0])) == digest(whole)
    others = [dataset([1], [2, 3]), dataset([3], [1, 2]), dataset([1, 2], [4])]
    assert digest(whole) not in map(digest, others)
    assert digest(whole.to_iterable_dataset()) != digest(others[0].to_iterable_dataset())


def test_small_files_leave_nothing_in_the_cache_and_split_as_cached_ones_do(tmp_path, monkeypatch):
    path, cache = write(tmp_path / "a.jsonl", rows(100)), datasets.config.HF_DATASETS_CACHE
    direct = texts(dataset_name=path)
    assert not list(cache.rglob("*.npy"))
    monkeypatch.setattr("scl_hf.data.sources.SMALL_FILE", 0)
    assert texts(dataset_name=path) == direct
    assert list(cache.rglob("*.npy"))
