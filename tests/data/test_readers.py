import gzip
import json

import datasets
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scl_hf.data import DataOptions, load_splits
from scl_hf.data.csv_reader import read_csv
from scl_hf.data.files import MAX_ROW_SIZE
from scl_hf.errors import InputError
from tests.data.writing import FORMATS, csv_text, write

ROWS = [
    {"instruction": "Say the code, please.", "input": "", "output": "007"},
    {"instruction": 'Price of "tea"?', "input": "net; in €", "output": "1.50"},
    {"instruction": "两行\nζωή", "input": "NA", "output": "None"},
    {"instruction": "When?", "input": "null", "output": " 2024-01-02"},
]
WANTED = [("instruction", "output"), ("prompt", "completion"), ("text",), ("a", "b")]
CSV = csv_text(ROWS)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def load(path):
    return list(load_splits(DataOptions(dataset_name=str(path), eval_size=0), 0, WANTED)[0])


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
    "export details as wide as the table": "Author,Date,Tool\nAnn,May,Excel\n" + CSV,
    "a title that names a column": "Output\n" + CSV,
    "in a code fence": f"```csv\n{CSV}```\n",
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


@pytest.mark.parametrize(
    ("content", "cell"),
    [
        ('"a","b"\n1,"x\ny, z"\n', "x\ny, z"),
        ('a,b\n1,"x\ny, z"\n2,"one\ntwo"\n', "x\ny, z"),
        ('a\tb\n1\t"if x:\n\ty"\n', "if x:\n\ty"),
    ],
    ids=["a quoted header", "another cell of several lines", "indented code"],
)
def test_lines_in_quotes_are_one_cell_where_the_file_shows_that_it_quotes(tmp_path, content, cell):
    assert read(tmp_path / "rows.csv", content)[0] == {"a": "1", "b": cell}


def test_a_text_file_is_one_document_with_its_line_breaks(tmp_path):
    content = '\ufeff\r\n  Roses, "red"\r\nViolets\tblue\r\n\r\nThe end\r\n'
    assert read(tmp_path / "poem.TXT", content) == [{"text": '  Roses, "red"\nViolets\tblue\n\nThe end'}]


@pytest.mark.parametrize("gap", ["\n\n", "\n"], ids=["paragraphs", "lines"])
def test_a_long_text_file_is_cut_between_paragraphs_and_loses_nothing(tmp_path, gap):
    book = gap.join(f"Paragraph {number}.\n" + "word " * 99 + "end." for number in range(5_000))
    (tmp_path / "book.txt").write_text(book)
    rows, lines = load(tmp_path / "book.txt"), book.split("\n")
    assert len(book) > MAX_ROW_SIZE
    assert gap.join(row.values["text"] for row in rows) == book
    assert all(row.values["text"].startswith(lines[row.number - 1] + "\n") for row in rows[:-1])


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
        ("rows.tsv", 'a\tb\n1\tx\n2\t"Well\n3\ty\n4\t9"\n', "row 3: a quotation mark here joins lines"),
        ("rows.csv", 'a,b\n"1,x\n2",y\n', "row 2: a quotation mark here joins lines"),
        ("rows.csv", "text\nYes, please\nNo, thanks\n", r"row 2: the header \('text'\).*holds ','"),
        ("rows.txt", "Prompt\tCompletion\nq\ta\n", "begins like a table"),
        ("rows.txt", JSONL, "begins like JSON"),
        ("rows.txt", " \n\n", "has no rows"),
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
def test_a_row_past_the_size_limit_is_refused(tmp_path, name, start, piece):
    (tmp_path / name).write_text(start + piece * (10 * MAX_ROW_SIZE // len(piece)))
    with pytest.raises(InputError, match="at most 2,000,000 characters"):
        load(tmp_path / name)


def test_a_large_object_that_wraps_the_rows_is_refused_with_the_fix(tmp_path):
    with pytest.raises(InputError, match="If it wraps all the rows, save them as an array"):
        read(tmp_path / "rows.json", json.dumps({"data": [{"text": "x" * 1_000}] * 2_100}))


def test_a_title_above_unknown_columns_is_not_blamed_on_quotation_marks(tmp_path):
    (tmp_path / "rows.csv").write_text("My data;\nQuestion;Answer\na;b\n")
    with pytest.raises(InputError, match="such as prompt, completion"):
        list(read_csv(str(tmp_path / "rows.csv"), [("prompt", "completion")]))
