"""Grouping the scores of runs by the items that they were measured on, since only those can be paired."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scl_hf.report.comparison import Comparison, Score
from scl_hf.report.held_out import HeldOut
from scl_hf.report.results import Result
from scl_hf.report.runs import Run
from scl_hf.report.side_by_side import Group, side_by_side

LabelledResults = Sequence[tuple[str, Result]]


class Verdict(NamedTuple):
    word: str
    subject: str
    evidence: str


@dataclass(frozen=True)
class Section:
    title: str
    facts: str
    comparisons: list[Comparison]
    first_prompt: str = ""
    answers: list[Group] = field(default_factory=list)
    prompt_formats: dict[str, str] = field(default_factory=dict)  # by model

    def verdicts(self) -> list[Verdict]:
        """Each model against the baseline, by the first metric. Others are named where they are clearly worse."""
        verdicts = []
        for first in self.comparisons[:1]:
            for score in first.scores[1:]:
                others = ((other, s) for other in self.comparisons[1:] for s in other.scores if s.label == score.label)
                worse = [other.metric for other, s in others if other.verdict(s) == "Worse"]
                evidence = first.sentence(score) + (f" It is worse in {', '.join(worse)}." if worse else "")
                subject = f"{score.label} against {first.scores[0].label}, on {self.title}"
                verdicts.append(Verdict(first.verdict(score), subject, evidence))
        return verdicts


def held_out_sections(runs: Sequence[Run]) -> list[Section]:
    groups: dict[tuple[str, str], dict[str, HeldOut]] = defaultdict(dict)
    for run in runs:
        if run.held_out is not None:
            groups[str(run.recipe.get("task")), run.held_out.examples_hash][run.label] = run.held_out
    sections = []
    for number, group in enumerate(groups.values(), 1):
        title, first = f"held-out set {number}" if len(groups) > 1 else "held-out set", next(iter(group.values()))
        comparisons = []
        for metric in first.scores:
            samples = {label: held_out.scores[metric] for label, held_out in group.items() if metric in held_out.scores}
            scores = [Score(label, sample.mean, sample) for label, sample in samples.items()]
            comparisons.append(Comparison(title, metric, False if metric == "loss" else None, scores))
        sections.append(Section(title, f"{first.examples:,} examples, predicted from their inputs alone.", comparisons))
    return sections


def result_sections(runs: Sequence[Run]) -> list[Section]:
    """A user's own test sets come before benchmarks."""
    groups: dict[tuple[bool, str, str], dict[str, tuple[str, Result]]] = defaultdict(dict)
    for run in runs:
        for name, result in sorted(run.results, key=lambda item: (item[0], item[1].provenance.denoising_steps)):
            is_benchmark = "summary" not in result.protocol  # a test set is the same under any file name
            group = groups[is_benchmark, result.benchmark if is_benchmark else "", result.questions_hash]
            shown, _ = group.setdefault(result.provenance.model_hash, (name, result))
            if shown != name:
                run.notes.append(f"On {result.benchmark}, {name} is the same model as {shown}, and is shown once.")
    sections = []
    for _, group in sorted(groups.items()):
        results = _with_distinct_labels(list(group.values()))
        first = results[0][1]
        comparisons = [Comparison.of_results(results, metric) for metric in first.metrics]
        formats = {label: r.provenance.prompt_format for label, r in results if r.provenance.prompt_format}
        answers, prompt = side_by_side(results), results[-1][1].first_prompt
        sections.append(Section(first.benchmark, _facts(first), comparisons, prompt, answers, formats))
    return sections


def _with_distinct_labels(results: LabelledResults) -> LabelledResults:
    """Add to each name the settings in which the results differ, and a hash if that is not enough."""
    mixed = len({result.provenance.dtype for _, result in results}) > 1
    labels = []
    for name, result in results:
        steps, dtype = result.provenance.denoising_steps, result.provenance.dtype
        labels.append(", ".join([name, *([f"{steps} steps"] if steps > 1 else []), *([dtype] if mixed else [])]))
    return [
        (f"{label} ({result.provenance.model_hash[:12]})" if labels.count(label) > 1 else label, result)
        for label, (_, result) in zip(labels, results, strict=True)
    ]


def _facts(result: Result) -> str:
    protocol = result.protocol
    if "summary" in protocol:
        return str(protocol["summary"])
    facts = [f"{len(result.answers):,} questions"]
    facts += [f"at most {protocol['limit']} of each task"] if protocol.get("limit") else []
    facts += [f"{protocol['shots']} shots" + (f" from {protocol['shots_from']}" if protocol.get("shots_from") else "")]
    facts += [f"options shuffled with seed {protocol['crass_seed']}"] if "crass_seed" in protocol else []
    facts += ["in each model's chat template"] if protocol.get("chat_template") else []
    return "; ".join(facts) + "."
