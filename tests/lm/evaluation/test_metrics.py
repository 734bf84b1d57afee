from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scl_hf.lm.data import Prompt
from scl_hf.lm.evaluation.metrics import Metrics, final_number, with_unmarked_calls


def message(content="", **calls):
    tool_calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls.items()]
    return {"role": "assistant", "content": content} | ({"tool_calls": tool_calls} if calls else {})


def scores(answer, reference, others=(), tools=()):
    prompts = [Prompt([0], tools=list(tools), reference=each) for each in (reference, *others)]
    return Metrics(prompts).score(prompts[0], answer)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("20-10+6 = 16 pencils left.", "16"),
        ("It costs $1,234.50.", "1234.5"),
        ("so 9-5", "5"),
        ("a loss of -$30", "-30"),
        ("x = .5", "0.5"),
        ("1,2,3", "3"),
        ("#### 72\nThat took 3 steps.", "72"),
        ("\\boxed{-4} is 1 answer", "-4"),
        ("#### Step 1\nIt is 8.", "8"),
        ("none", None),
    ],
)
def test_the_final_number_is_the_marked_one_or_else_the_last(text, number):
    assert final_number(text) == (number and Decimal(number))


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from(["{}", "{:,}"]), st.sampled_from(["", ".", " km"]))
def test_a_number_is_read_back_however_it_is_written(number, style, ending):
    assert final_number(f"3 + 4 is not {style.format(number)}{ending}") == number


@pytest.mark.parametrize(
    ("answer", "calls", "names"),
    [
        (message("Sure.", b={}, a={"y": [1.0], "x": True}), 1, 1),
        (message(a={"x": 1, "y": [1]}, b={}), 0, 1),
        (message(a={"x": True, "y": ["1"]}, b={}), 0, 1),
        (message(a={"x": True, "y": [1]}), 0, 0),
        (message('a({"x": true})'), 0, 0),
    ],
)
def test_calls_are_compared_as_json_values_in_any_order(answer, calls, names):
    assert scores(answer, message(a={"x": True, "y": [1]}, b={})) == {"tool_calls": calls, "tool_names": names}


def test_a_call_where_the_reference_has_none_is_needless():
    assert scores(message("Hi", a={}), message("Hi"), tools=[{}]) == {"exact_match": 0, "no_needless_call": 0}
    assert scores(message(" Hi\n"), message("Hi"), tools=[{}]) == {"exact_match": 1, "no_needless_call": 1}


@pytest.mark.parametrize(
    ("answer", "exact", "valid"),
    [('{ "b":2, "a":[1] }', 1, 1), ('{"a": []}', 0, 1), ('```json\n{"a": [1], "b": 2}\n```', 0, 0), ("[NaN]", 0, 0)],
)
def test_json_is_compared_by_value(answer, exact, valid):
    assert scores(message(answer), message('{"a": [1], "b": 2}')) == {"exact_match": exact, "valid_json": valid}


def test_the_references_decide_which_metrics_apply():
    story, sum_ = message("She was born in 1990 in a small town."), message("Adding 2 and 3 gives us 5")
    assert scores(message("5"), sum_).keys() == {"final_number", "exact_match", "chrf"}
    assert scores(story, story, [message("It rains a lot in that town.")]) == {"exact_match": 1, "chrf": 100}
    assert scores(message("zzz"), story)["chrf"] == 0
    assert scores(message("Yes"), message("yes")) == {"exact_match": 0}


def test_a_metric_of_a_few_answers_does_not_come_first():
    text, call = {"exact_match": 1, "nll": 1, "stopped": 1}, {"tool_calls": 1, "nll": 1, "stopped": 1}
    assert Metrics([]).ranked([text] * 3 + [call])[:3] == ["tool_calls", "exact_match", "nll"]
    assert Metrics([]).ranked([text] * 9 + [call])[:3] == ["exact_match", "tool_calls", "nll"]


def test_bare_json_counts_as_a_call_only_of_an_offered_tool():
    answer = message('Try {"name": "b", "arguments": {}} or ```{"name": "a", "arguments": {"x": 1}}``` {"name": "a"')
    read = with_unmarked_calls(answer, [{"function": {"name": "a"}}])
    assert read["tool_calls"] == message(a={"x": 1})["tool_calls"]
