"""Grouping the scores of runs by the items that they were measured on, since only those can be paired."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from scl_hf.report.comparison import Comparison, Score
from scl_hf.report.held_out import HeldOut
from scl_hf.report.results import Answer, Result
from scl_hf.report.runs import Run

SHOWN_DISAGREEMENTS = 10

Labelled = Sequence[tuple[str, Result]]


@dataclass(frozen=True)
class Section:
    title: str
    facts: str
    comparisons: list[Comparison]
    first_prompt: str = ""
    disagreements: list[dict[str, Answer]] = field(default_factory=list)  # each model's answer to one question


def held_out_sections(runs: Sequence[Run]) -> list[Section]:
    groups: dict[tuple[str, str], dict[str, HeldOut]] = defaultdict(dict)
    for run in runs:
        if run.held_out is not None:
            groups[str(run.recipe.get("task")), run.held_out.examples_hash][run.label] = run.held_out
    sections = []
    for number, group in enumerate(groups.values(), 1):
        title, first = f"Held-out set {number}" if len(groups) > 1 else "Held-out set", next(iter(group.values()))
        comparisons = []
        for metric in first.scores:
            samples = {label: held_out.scores[metric] for label, held_out in group.items() if metric in held_out.scores}
            scores = [Score(label, sample.mean, sample) for label, sample in samples.items()]
            comparisons.append(Comparison(title, metric, False if metric == "loss" else None, scores))
        sections.append(Section(title, f"{first.examples:,} examples, predicted without a hint.", comparisons))
    return sections


def benchmark_sections(runs: Sequence[Run]) -> list[Section]:
    groups: dict[tuple[str, str], dict[str, tuple[str, Result]]] = defaultdict(dict)
    for run in runs:
        for name, result in sorted(run.results, key=lambda item: (item[0], item[1].provenance.denoising_steps)):
            group = groups[result.benchmark, result.questions_hash]
            shown, _ = group.setdefault(result.provenance.model_hash, (name, result))
            if shown != name:
                run.notes.append(f"On {result.benchmark}, {name} is the same model as {shown}, and is shown once.")
    sections = []
    for _, group in sorted(groups.items()):
        results = _told_apart(list(group.values()))
        first = results[0][1]
        comparisons = [Comparison.of_results(results, metric) for metric in first.metrics]
        sections.append(Section(first.benchmark, _facts(first), comparisons, first.first_prompt, _disputed(results)))
    return sections


def _told_apart(results: Labelled) -> Labelled:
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
    facts = [f"{len(result.answers):,} questions"]
    facts += [f"at most {protocol['limit']} of each task"] if protocol.get("limit") else []
    facts += [f"{protocol['shots']} shots" + (f" from {protocol['shots_from']}" if protocol.get("shots_from") else "")]
    facts += [f"options shuffled with seed {protocol['crass_seed']}"] if "crass_seed" in protocol else []
    return "; ".join(facts) + "."


def _disputed(results: Labelled) -> list[dict[str, Answer]]:
    """The first questions on which the models' generated answers are scored differently."""
    labels = [label for label, _ in results]
    disputed = [
        dict(zip(labels, answers, strict=True))
        for answers in zip(*(result.answers for _, result in results), strict=True)
        if isinstance(answers[0].answer, str) and any(answer.scores != answers[0].scores for answer in answers)
    ]
    return disputed[:SHOWN_DISAGREEMENTS]
