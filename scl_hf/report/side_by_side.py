"""Choosing the questions whose answers the page shows side by side."""

from collections.abc import Sequence
from typing import NamedTuple

from scl_hf.report.results import Answer, Result

SHOWN = {"Regressions": 20, "Improvements": 20, "Unchanged": 10}


class Question(NamedTuple):
    answers: dict[str, Answer]  # by model, the baseline's first
    metric: str  # the first that applies to it
    gains: dict[str, float]  # over the baseline

    @property
    def gain(self) -> float:
        """Of the model that did worst if any did worse than the baseline, and else of the best."""
        return min(self.gains.values()) or max(self.gains.values())

    def change(self, label: str) -> str:
        return "better" if self.gains[label] > 0 else "worse" if self.gains[label] < 0 else "same"


class Group(NamedTuple):
    title: str
    total: int
    questions: list[Question]  # the largest changes first


def side_by_side(results: Sequence[tuple[str, Result]]) -> list[Group]:
    """`results` are labelled, and of the same questions. Regressions come first."""
    labels, metrics = [label for label, _ in results], results[0][1].metrics
    groups: dict[str, list[Question]] = {title: [] for title in SHOWN}
    for answers in zip(*(result.answers for _, result in results), strict=True):
        metric = next((name for name in metrics if all(name in answer.scores for answer in answers)), None)
        if metric and isinstance(answers[0].answer, str):
            sign = -1 if metrics[metric].higher_is_better is False else 1
            by_model = dict(zip(labels, answers, strict=True))
            gains = {label: sign * (a.scores[metric] - answers[0].scores[metric]) for label, a in by_model.items()}
            gain = (question := Question(by_model, metric, gains)).gain
            groups["Regressions" if gain < 0 else "Improvements" if gain > 0 else "Unchanged"].append(question)
    order = list(metrics)
    for questions in groups.values():
        # Among equals, wrong answers come before right ones.
        questions.sort(key=lambda q: (order.index(q.metric), -abs(q.gain), q.answers[labels[-1]].scores[q.metric]))
    if len(results) == 1:
        answered = groups["Unchanged"]
        return [Group("Answers", len(answered), answered[: SHOWN["Regressions"]])] if answered else []
    found = [Group(title, len(questions), questions[: SHOWN[title]]) for title, questions in groups.items()]
    return found if any(group.total for group in found) else []
