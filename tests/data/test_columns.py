import pytest

from scl_hf.data.columns import fold_name, match_column, value_in
from scl_hf.errors import InputError


@pytest.mark.parametrize("name", ["target_x", " Target X ", "TARGET-X", "\ufefftarget.x", "\uff54arget_x"])
def test_spellings_of_a_name_fold_to_one(name):
    assert fold_name(name) == "target_x"
    assert match_column(["x", name], ["target_x"], "a.csv") == name


def test_an_exact_name_wins_and_two_inexact_ones_are_refused():
    assert value_in({"Label": 1, "label": 2}, ["label"], "a.csv") == 2
    with pytest.raises(InputError, match=r"a\.csv: the columns 'Label' and 'LABEL' could both be label"):
        match_column(["Label", "LABEL"], ["label"], "a.csv")
