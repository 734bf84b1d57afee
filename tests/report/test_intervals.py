import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from scl_hf.report.comparison import Comparison, Score
from scl_hf.report.intervals import Sample, jackknife, paired_difference

marks = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=60)


def samples(pairs):
    return [Sample(column) for column in np.array(pairs, dtype=float).T]


def compared(won, lost, count, higher_is_better=True):
    ours, baseline = samples([(1, 0)] * won + [(0, 1)] * lost + [(1, 1)] * (count - won - lost))
    comparison = Comparison("", "", higher_is_better, [Score("", s.mean, s) for s in (baseline, ours)])
    return comparison.verdict(comparison.scores[1])


@given(marks)
def test_right_or_wrong_items_get_bonett_and_prices_interval(pairs):
    count = len(pairs) + 2
    won, lost = ((pairs.count(kind) + 1) / count for kind in [(True, False), (False, True)])
    spread = np.sqrt((won + lost - (won - lost) ** 2) / count)
    assert paired_difference(*samples(pairs))[1:] == pytest.approx(
        np.clip(stats.norm.interval(0.95, won - lost, spread), -1, 1)
    )


@given(st.integers(0, 999), st.integers(2, 40))
def test_other_items_get_the_interval_of_the_paired_t_test(seed, count):
    first, second = np.random.default_rng(seed).normal(size=(2, count))
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert paired_difference(Sample(first), Sample(second))[1:] == pytest.approx(tuple(expected))


@given(marks)
def test_swapping_the_models_mirrors_the_interval_which_holds_the_difference(pairs):
    first, second = samples(pairs)
    value, low, high = paired_difference(first, second)
    assert low <= value == pytest.approx(first.mean - second.mean)
    assert paired_difference(second, first) == pytest.approx((-value, -high, -low))


@given(st.integers(0, 999), st.integers(1, 30))
def test_the_jackknife_of_a_mean_gives_back_the_values(seed, count):
    values = np.random.default_rng(seed).normal(size=count)
    found = jackknife(lambda sums: {"mean": sums["x"] / sums["n"]}, {"x": values, "n": np.ones(count)})
    assert found["mean"].values == pytest.approx(values)


def test_intervals_of_a_loss_per_token_cover_the_truth_19_times_in_20():
    draw, covered = np.random.default_rng(0), 0
    for _ in range(400):
        tokens, difficulty = draw.integers(1, 200, 50), draw.gamma(4, 0.5, 50)
        first, second = (
            jackknife(lambda sums: {"": sums["loss"] / sums["tokens"]}, {"loss": tokens * loss, "tokens": tokens})[""]
            for loss in (difficulty + draw.normal(0.1, 0.2, 50), difficulty)
        )
        assert second.mean == pytest.approx(np.average(difficulty, weights=tokens))
        _, low, high = paired_difference(first, second)
        covered += low <= 0.1 <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_intervals_of_a_mean_over_uneven_tasks_cover_the_truth_19_times_in_20():
    draw, sizes = np.random.default_rng(0), [30, 300]
    weights, chances = np.repeat(np.reciprocal(sizes, dtype=float), sizes), np.repeat([0.7, 0.5], sizes)
    found = [
        paired_difference(*(Sample((draw.random(330) < chance).astype(float), weights) for chance in (chances, 0.5)))
        for _ in range(500)
    ]
    assert 0.92 <= np.mean([low <= 0.1 <= high for _, low, high in found]) <= 0.98


@pytest.mark.parametrize(("won", "lost"), [(0, 0), (3, 0), (5, 0), (6, 0), (20, 17), (30, 10), (10, 30)])
def test_the_verdict_on_274_questions_agrees_with_mcnemars_exact_test(won, lost):
    clear = won + lost > 0 and stats.binomtest(won, won + lost).pvalue < 0.05
    assert compared(won, lost, 274) == (("Better" if won > lost else "Worse") if clear else "No clear difference")


def test_the_verdict_follows_the_metrics_direction():
    assert [compared(30, 0, 50, direction) for direction in (True, False, None)] == ["Better", "Worse", "Higher"]


def test_one_item_or_a_value_that_is_not_finite_gives_no_interval():
    assert paired_difference(*samples([(1, 0)])) is None
    assert paired_difference(*samples([(1, 0), (np.nan, 2)])) is None


def test_a_difference_of_shares_stays_within_a_hundred_points():
    assert paired_difference(Sample(np.ones(4)), Sample(np.zeros(4))).high == 1


def test_means_over_other_tokens_get_no_interval():
    values = np.array([1.5, 2.5, 4.0])
    assert paired_difference(Sample(values, np.array([1, 2, 3])), Sample(values + 1, np.array([2, 2, 3]))) is None
