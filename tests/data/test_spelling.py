import pytest
from hypothesis import given
from hypothesis import strategies as st

from scl_hf.data.spelling import plain_integer


@given(st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{}.0", "{},00", "{:.18e}", "{:.9E}"]))
def test_a_whole_number_is_the_same_however_a_column_of_floats_writes_it(number, form):
    assert plain_integer(form.format(number)) == str(number)


@pytest.mark.parametrize("name", ["007", "1.10", "1.000", "1e5", "2.5E+00", "v1.0"])
def test_other_names_stay_as_they_are(name):
    assert plain_integer(name) == name
