import gzip
import json
import time

import datasets
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scl_hf.data import DataOptions, load_splits
from scl_hf.data.files import MAX_ROW_SIZE
from scl_hf.errors import InputError
from tests.data.writing import FORMATS, csv_text, write

ROWS = [
    {"instruction": "Say the code, please.", "input": "", "output": "007"},
    {"instruction": 'Price of "tea"?', "input": "net; in €", "output": "1.50"},
    {"instruction": "两行\nζωή", "input": "NA", "output": "None"},
    {"instruction": "When?", "input": "null", "output": " 2024-01-02"},
]
CSV = csv_text(ROWS)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def load(path):
    return list(load_splits(DataOptions(dataset_name=str(path), eval_size=0), seed=0)[0])


def read(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.values for row in load(path)]


@pytest.mark.parametrize("extension", FORMATS)
def test_every_format_gives_the_text_as_typed(tmp_path, extension):
    assert read(write(tmp_path / f"rows.{extension}", ROWS)) == ROWS


cells = st.text(st.sampled_from(list("ab1 ,;\t|\"'\n\\é中🙂\u2028[{")), max_size=12)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(cells.map("q{}".format), cells), min_size=1, max_size=5), st.sampled_from(FORMATS[:5]))
def test_any_cells_survive_any_format(tmp_path_factory, pairs, extension):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    assert read(write(tmp_path_factory.mktemp("any") / f"rows.{extension}", rows)) == rows


CSV_AS_SAVED = {
    "bom": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "crlf between rows only": csv_text(ROWS, lineterminator="\r\n"),
    "blank lines": "\n" + CSV.replace("007\n", "007\n\n,,\n") + "\n\n",
    "semicolons": csv_text(ROWS, delimiter=";"),
    "tabs": csv_text(ROWS, delimiter="\t"),
    "separator hint": "sep=;\n" + csv_text(ROWS, delimiter=";"),
    "padded header": CSV.replace("instruction,input,output", " instruction , input , output ", 1),
    "title": "My training data\n\n" + CSV,
    "title with a comma": "Training data, spring\n" + CSV,
    "padded titles": "Training data,,\nExported by,Ann,\n,,\n" + CSV,
    "title and semicolons": "Daten, Stand Mai;;\n" + csv_text(ROWS, delimiter=";"),
    "index column": pandas.DataFrame(ROWS).to_csv(),
    "empty last column": csv_text([{**row, "": ""} for row in ROWS]),
    "two files joined": csv_text(ROWS[:2]) + "\ufeff" + csv_text(ROWS[2:]),
    "space after commas": "instruction, input, output\n"
    + "\n".join(", ".join('"{}"'.format(cell.replace('"', '""')) for cell in row.values()) for row in ROWS),
}


@pytest.mark.parametrize("how", CSV_AS_SAVED)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(tmp_path, how):
    assert read(tmp_path / "rows.csv", CSV_AS_SAVED[how]) == ROWS


JSON_AS_SAVED = {
    "bom": "\ufeff" + JSONL,
    "crlf and blank lines": JSONL.replace("\n", "\r\n \r\n"),
    "an array": json.dumps(ROWS),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas after lines": JSONL.replace("\n", ",\n"),
    "two arrays joined": json.dumps(ROWS[:1]) + "\n\ufeff" + json.dumps(ROWS[1:]),
}


@pytest.mark.parametrize("how", JSON_AS_SAVED)
def test_json_as_people_save_it_reads_like_clean_json_lines(tmp_path, how):
    assert read(tmp_path / "rows.jsonl", JSON_AS_SAVED[how]) == ROWS


def test_a_carriage_return_inside_a_cell_stays_when_rows_end_without_one(tmp_path):
    assert read(tmp_path / "rows.csv", 'a,b\n1,"x\r\ny"\n') == [{"a": "1", "b": "x\r\ny"}]


@pytest.mark.parametrize("extension", ["csv", "tsv"])
def test_a_single_column_is_not_split_at_its_punctuation(tmp_path, extension):
    rows = [{"text": "One; two"}, {"text": "Three, four"}, {"text": "Five"}]
    assert read(write(tmp_path / f"rows.{extension}", rows)) == rows


def test_a_json_number_prints_as_it_was_typed(tmp_path):
    (row,) = read(tmp_path / "rows.jsonl", '{"a": 1.50, "b": 1e3, "c": 12345678901234567890123}')
    assert list(map(str, row.values())) == ["1.50", "1e3", "12345678901234567890123"]
    assert json.dumps(row["a"]) == "1.5"


def test_parquet_from_datasets_gives_back_values_of_mixed_type(tmp_path):
    rows = [{"turns": [{"content": "hi"}, {"content": [{"text": "yes"}], "weight": 0}]}]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == rows


def test_an_array_larger_than_the_read_window_is_read_whole(tmp_path):
    rows = [{"text": f"{index} " + "x" * 70_000} for index in range(100)]
    assert read(write(tmp_path / "rows.json", rows)) == rows


@pytest.mark.parametrize(
    ("name", "content", "numbers"),
    [
        ("rows.jsonl", '{"a": 1}\n\n{"a": 2}\n', [1, 3]),
        ("rows.json", '[\n{"a":\n1},\n{"a": 2}]', [1, 2]),
        ("rows.csv", 'Title\na,b\n1,"x\ny"\n\n2,z\n', [3, 5]),
    ],
)
def test_rows_are_numbered_as_an_editor_or_spreadsheet_shows_them(tmp_path, name, content, numbers):
    (tmp_path / name).write_text(content)
    assert [row.number for row in load(tmp_path / name)] == numbers


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", "a,b\n1,2\n3,café\n".encode("cp1252"), r"line 3: this is not UTF-8 text \(the byte 0xe9\)"),
        ("rows.jsonl", JSONL.encode("utf-16"), "line 1: this is not UTF-8"),
        ("rows.jsonl", JSONL.encode("utf-16-le"), "as in UTF-16"),
        ("rows.csv", "a,b\n1,2\n3,4,5\n", "row 3: the header .* has 2 cells and this row 3"),
        ("rows.csv", "a,b,c\n1,2,3\n4,5\n", "row 3: the header .* has 3 cells and this row 2"),
        ("rows.csv", 'a,b\n1,2\n3,"open\n5,6\n', "row 3: a quotation mark is out of place"),
        ("rows.csv", "a,b,a\n1,2,3\n", "two columns are named 'a'"),
        ("rows.csv", "a,b\n", "has no rows"),
        ("rows.jsonl", "", "has no rows"),
        ("rows.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: the row that starts here is not valid JSON"),
        ("rows.jsonl", '{"a": 1, "b": 2, "a": 3}', "the key 'a' appears twice"),
        ("rows.jsonl", '{"a": ' + "[" * 100_000, "line 1: .*recursion"),
        ("rows.json", '["text"]', "a row must be a JSON object"),
        ("rows.json", '[{"a": 1},', "incomplete"),
        ("rows.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "cannot be read"),
        ("rows.parquet", "not parquet", "cannot be read as Parquet"),
        ("rows.xlsx", "PK", "Convert it"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [("a.jsonl", '{"text": "', "x"), ("a.csv", "text\n", "x"), ("a.csv", 'text\n"', "x" * 99 + "\n")],
    ids=["json", "one line", "many lines"],
)
def test_a_row_past_the_size_limit_is_refused_quickly(tmp_path, name, start, piece):
    (tmp_path / name).write_text(start + piece * (10 * MAX_ROW_SIZE // len(piece)))
    began = time.process_time()
    with pytest.raises(InputError, match="at most 2,000,000 characters"):
        load(tmp_path / name)
    assert time.process_time() - began < 2


def test_a_large_object_that_wraps_the_rows_is_refused_with_the_fix(tmp_path):
    with pytest.raises(InputError, match="If it wraps all the rows, save them as an array"):
        read(tmp_path / "rows.json", json.dumps({"data": [{"text": "x" * 1_000}] * 2_100}))
