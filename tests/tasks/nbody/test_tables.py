import csv

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scl_hf import NBodyConfig, SCLForNBody
from scl_hf.errors import InputError
from scl_hf.tasks.nbody.data import ParticleOptions, load_systems
from scl_hf.tasks.nbody.tables import particle_splits, read_particles
from tests import small

HEADER = "system,x,y,z,vx,vy,vz,charge,target_x,target_y,target_z"


def text(names, numbers):
    return "\n".join([HEADER, *(",".join([name, *map(str, row)]) for name, row in zip(names, numbers, strict=True))])


def read(path, content):
    path.write_text(content, encoding="utf-8")
    return read_particles(particle_splits(str(path))["train"](), targets=True)


SAVED = {
    "clean": lambda content: content,
    "european": lambda content: content.replace(",", ";").replace(".", ","),
    "typeset": lambda content: content.replace("-", "\u2212"),
    "tabs": lambda content: content.replace(",", "\t"),
    "excel": lambda content: (
        "\ufeffMy particles\r\n\r\n" + content.replace(HEADER, HEADER.upper().replace("_", " ")) + "\r\n\r\n"
    ),
}


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=9), st.integers(0, 99), st.sampled_from(list(SAVED)))
def test_rows_are_grouped_by_system_however_the_file_was_saved(tmp_path_factory, names, seed, saved):
    numbers = np.random.default_rng(seed).normal(size=(len(names), 10)).round(4)
    systems = read(tmp_path_factory.mktemp("t") / "a.csv", SAVED[saved](text(names, numbers))).systems
    expected = [numbers[np.array(names) == name] for name in dict.fromkeys(names)]
    assert systems.sizes.tolist() == list(map(len, expected))
    np.testing.assert_allclose(systems.table, np.concatenate(expected), atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text("a", [[0] * 9 + ["nan"]]), "row 2: target_z is 'nan'"),
        (text("ab", [[0] * 10, ["one"] + [0] * 9]), "row 3: x is 'one'"),
        (text("a", [[0.5, '"1,234"'] + [0] * 8]), "another decimal mark"),
        (text("a", [[0] * 10]).replace("charge", "mass"), "no column charge"),
        (text("aabb", [[0] * 10] * 4).replace("system", "run"), "the column run may tell systems apart"),
        (text("ab", [['"2,500"'] + [0] * 9, ['"-12,750"'] + [7] * 9]), "row 2: x is '2,500', which is ambiguous"),
        (text("a", [["2.500"] + [0] * 9]).replace(",", ";"), "row 2: x is '2.500', which is ambiguous"),
        (text("a", [['"2,500.5"'] + [0] * 9]), "must be a plain number"),
        (text(["a", "a", "Grand Total"], [[1] * 10, [2] * 10, [3] * 10]), "row 4 looks like a total"),
        (text([*"aab", "Summe"], [[1] * 10, [2] * 10, [4] * 10, [7] * 10]), "row 5 looks like a total"),
        (text(["Fe", "O", "Total"], np.eye(10)[:3]).replace("system", "atom"), "row 4 looks like a total"),
        (text(["Run 1", "run 1"], np.eye(10)[:2]), "the systems 'Run 1' and 'run 1' look like one"),
        (text("aA", np.eye(10)[:2]), "the systems 'a' and 'A' look like one"),
        (text(["1", "1.0"], np.eye(10)[:2]), "the systems '1' and '1.0' look like one"),
        (text("a", [[0] * 11]).replace(",vx,", ",VX,").replace("target_z", "target_z,Vx"), "could both be vx"),
        (text([" "], [[0] * 10]), "system is empty"),
        (text("a" * 1001, [[0] * 10] * 1001), "at most 1,000 particles"),
    ],
)
def test_a_bad_table_is_named_with_its_row(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv", content)


@pytest.mark.parametrize("header", [f"Z,{HEADER}", f"Z,{HEADER}".replace("Z,", "z,").replace("y,z", "y,Z")])
def test_an_exact_column_name_wins_over_one_in_another_case(tmp_path, header):
    table = read(tmp_path / "a.csv", f"{header}\n79,a,1,2,3,0,0,0,1,4,5,6\n").systems.table
    assert table[0, 2] == (3 if header[0] == "Z" else 79)


def test_commas_before_three_digits_are_decimal_where_another_number_shows_it(tmp_path):
    table = read(tmp_path / "a.csv", text("a", [['"2,500"', '"0,125"'] + [0] * 8])).systems.table
    assert table[0, :2].tolist() == [2.5, 0.125]


def test_an_accent_stored_in_two_ways_names_one_system(tmp_path):
    table = read(tmp_path / "a.csv", text(["r\u00e9el", "total energy", "re\u0301el", "total energy"], np.eye(10)[:4]))
    assert table.systems.sizes.tolist() == [2, 2]


def test_a_single_table_trains_with_whole_systems_held_out_and_has_no_test_split(tmp_path):
    names = [str(number) for number in range(20) for _ in range(1 + number % 3)]
    (tmp_path / "all.csv").write_text(text(names, np.random.default_rng(0).normal(size=(len(names), 10))))
    options = ParticleOptions(dataset_name=str(tmp_path / "all.csv"))
    train, held = load_systems(options, "train", "validation")
    assert (len(train), len(held), len({*train.table[:, 0].tolist(), *held.table[:, 0].tolist()})) == (
        18,
        2,
        len(names),
    )
    small.scl("train", small.recipe("nbody", tmp_path), "--dataset_name", tmp_path / "all.csv")
    with pytest.raises(SystemExit, match="no test split"):
        small.scl("evaluate", tmp_path / "out")
    assert (
        small.scores(tmp_path / "out", tmp_path / "s", "--eval_dataset_name", tmp_path / "all.csv")["1 step"]["mse"] > 0
    )


def test_predictions_keep_the_files_order_and_names_stay_text(tmp_path):
    model = SCLForNBody(NBodyConfig()).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()  # so that particles drift for unit time
    model.save_pretrained(tmp_path / "model")
    names, numbers = ["=1+1", "b", "=1+1", "b", "-3"], torch.randn(5, 10).numpy()
    (tmp_path / "in.csv").write_text(text(names, numbers))
    small.scl("predict", tmp_path / "model", tmp_path / "in.csv", "--output_dir", tmp_path, "--draw")
    _, *rows = csv.reader((tmp_path / "in.csv.predicted.csv").read_text().splitlines())
    assert [row[0] for row in rows] == ["'=1+1", "b", "'=1+1", "b", "-3"]
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), numbers[:, :3] + numbers[:, 3:6], atol=1e-5)
    assert (tmp_path / "in.csv.predicted.png").exists()
