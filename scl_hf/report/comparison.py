"""Scores on the same items side by side, each against the first, with a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

from scl_hf.report.intervals import Difference, Sample, paired_difference
from scl_hf.report.results import Result

COLUMNS = ("model", "score", "difference", "95% interval", "verdict")


@dataclass(frozen=True)
class Score:
    label: str
    value: float
    sample: Sample | None  # None if the score is no mean over items, as a perplexity is not


@dataclass(frozen=True)
class Comparison:
    subject: str
    metric: str
    higher_is_better: bool | None
    scores: Sequence[Score]
    description: str = ""

    @classmethod
    def of_results(cls, results: Sequence[tuple[str, Result]], metric: str) -> "Comparison":
        """`results` are labelled, and of the same questions."""
        scores = [
            Score(label, r.metrics[metric].value, r.sample(metric)) for label, r in results if metric in r.metrics
        ]
        first = results[0][1]
        return cls(
            first.benchmark, metric, first.metrics[metric].higher_is_better, scores, first.metrics[metric].description
        )

    @property
    def in_percent(self) -> bool:
        return all(score.sample is not None and score.sample.is_right_or_wrong for score in self.scores)

    def difference(self, score: Score) -> Difference | None:
        baseline = self.scores[0]
        if score is baseline or score.sample is None or baseline.sample is None:
            return None
        return paired_difference(score.sample, baseline.sample)

    def verdict(self, score: Score) -> str:
        difference = self.difference(score)
        if score is self.scores[0]:
            return "The baseline" if len(self.scores) > 1 else "Nothing to compare with"
        if difference is None:
            return "Cannot tell: no interval"
        if not difference.is_clear:
            return "No clear difference"
        if self.higher_is_better is None:
            return "Higher" if difference.value > 0 else "Lower"
        return "Better" if (difference.value > 0) == self.higher_is_better else "Worse"

    def shown(self, value: float, sign: str = "") -> str:
        if self.in_percent:
            return f"{100 * value:{sign}.2f}"
        return f"{value:{sign}.4f}" if 0.01 <= abs(self.scores[0].value) < 1e6 else f"{value:{sign}.3e}"

    def row(self, score: Score) -> tuple[str, ...]:
        """The cells under `COLUMNS`."""
        baseline, difference = self.scores[0], self.difference(score)
        return (
            score.label,
            self.shown(score.value) + ("%" if self.in_percent else ""),
            "" if score is baseline else self.shown(score.value - baseline.value, "+"),
            "" if difference is None else f"{self.shown(difference.low, '+')} to {self.shown(difference.high, '+')}",
            self.verdict(score),
        )

    def sentence(self, score: Score) -> str:
        """The evidence for a verdict."""
        _, value, difference, interval, _ = self.row(score)
        change = f"{difference}{' points' * self.in_percent}" + (f" (95% interval {interval})" if interval else "")
        return f"{self.metric} is {value} against {self.row(self.scores[0])[1]}, a difference of {change}."

    def rows(self) -> list[tuple[str, ...]]:
        return [self.row(score) for score in self.scores]
