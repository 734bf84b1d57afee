"""Paired 95% confidence intervals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

UPPER_QUANTILE = 0.975


@dataclass(frozen=True)
class Sample:
    """A score as the mean of one value an item. Weights need not add up to 1."""

    values: np.ndarray
    weights: np.ndarray | None = None
    of_shares: bool = False  # an item is several right-or-wrong answers, and its value is the share of right ones

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    @property
    def is_right_or_wrong(self) -> bool:
        return self.of_shares or bool((np.isclose(self.values, 0) | np.isclose(self.values, 1)).all())


class Difference(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def paired_difference(sample: Sample, baseline: Sample) -> Difference | None:
    """`sample` minus `baseline`, on the same items. None if there are too few, a value is not finite, or the two
    weigh the items differently, as a loss per token does under two tokenizers.

    Right-or-wrong items get Bonett and Price's interval, which adds one disagreement each way: without them, a few
    disagreements that happen to point one way would look certain. Other items get Student's.
    """
    differences, count = sample.values - baseline.values, len(sample.values)
    if count < 2 or not np.isfinite(differences).all():
        return None
    if (
        sample.weights is not None
        and baseline.weights is not None
        and not np.allclose(sample.weights, baseline.weights)
    ):
        return None
    # Where both ways of averaging give one of the two scores, that sample has no weights.
    weights = next((s.weights / s.weights.mean() for s in (sample, baseline) if s.weights is not None), np.ones(count))
    value = float(np.average(differences, weights=weights))
    bound = 1.0 if sample.is_right_or_wrong and baseline.is_right_or_wrong else np.inf
    if bound == 1:
        differences, weights = np.append(differences, [1, -1]), np.append(weights, [1, 1])
        quantile = ndtri(UPPER_QUANTILE)
    else:
        quantile = stdtrit(count - 1, UPPER_QUANTILE) * np.sqrt(count / (count - 1))
    centre = np.average(differences, weights=weights)
    radius = quantile * np.linalg.norm(weights * (differences - centre)) / weights.sum()
    return Difference(value, float(max(centre - radius, -bound)), float(min(centre + radius, bound)))


def jackknife(
    metrics: Callable[[dict[str, np.ndarray]], Mapping[str, float]], totals: Mapping[str, np.ndarray]
) -> dict[str, Sample]:
    """Turn metrics of summed `totals`, such as a loss per token, into means of one pseudo-value a row.

    Each mean is the metric itself, and its standard error is the jackknife's.
    """
    sums, count = {name: rows.sum(0) for name, rows in totals.items()}, len(next(iter(totals.values())))
    whole = metrics(sums)
    if count == 1:
        return {name: Sample(np.array([value])) for name, value in whole.items()}
    without = [metrics({name: sums[name] - rows[row] for name, rows in totals.items()}) for row in range(count)]
    left_out = {name: np.array([values.get(name, value) for values in without]) for name, value in whole.items()}
    return {name: Sample(whole[name] + (count - 1) * (values.mean() - values)) for name, values in left_out.items()}
