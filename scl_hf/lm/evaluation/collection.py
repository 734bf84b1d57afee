"""From what `lm_eval.evaluate` returns to our results."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from scl_hf.data.hashing import hash_values
from scl_hf.lm.evaluation.catalog import shown_name
from scl_hf.lm.evaluation.options import EvaluationOptions
from scl_hf.report.results import Answer, Metric, Provenance, Result


def collect(
    name: str, tasks: Mapping[str, Any], output: Mapping[str, Any], provenance: Provenance, options: EvaluationOptions
) -> Iterator[Result]:
    """One result for `name`, or one for each of its tasks if it is a tag or a group with no score of its own."""
    for unit, members in ({name: sorted(tasks)} if _values(output, name) else {task: [task] for task in tasks}).items():
        # Ranks return their questions in turn, and a question comes once for each of its task's filters.
        questions: dict[tuple[str, int], list[Any]] = {}
        for task in members:
            for sample in sorted(output["samples"][task], key=lambda sample: sample["doc_id"]):
                questions.setdefault((task, sample["doc_id"]), []).append(sample)
        first = next(iter(questions.values()))[0]
        shots = first["doc"].get("scl_protocol") or {"shots": output["n-shot"].get(members[0])}
        protocol = shots | {"limit": options.limit}
        asked = [(key, samples[0]["arguments"], str(samples[0]["target"])) for key, samples in questions.items()]
        if options.apply_chat_template:  # models with different templates can still be paired
            protocol["chat_template"] = True
            asked = [(key, samples[0]["doc_hash"], str(protocol)) for key, samples in questions.items()]
        yield Result(
            benchmark=shown_name(unit),
            provenance=provenance,
            protocol=protocol,
            questions_hash=hash_values(asked),
            first_prompt=str(first["arguments"][0][0]),
            metrics=_metrics(output, unit, members),
            answers=[_answer(task, tasks[task], samples) for (task, _), samples in questions.items()],
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)


def _values(output: Mapping[str, Any], name: str) -> dict[str, float]:
    """lm-eval's keys are "metric,filter"."""
    values = output["results"].get(name, {})
    keys = (key for key in values if "," in key and "_stderr," not in key and _is_number(values[key]))
    return {key.removesuffix(",none"): float(values[key]) for key in keys}


def _metrics(output: Mapping[str, Any], unit: str, members: list[str]) -> dict[str, Metric]:
    by_task = {task: _values(output, task) for task in members}
    return {
        metric: Metric(
            value=value,
            higher_is_better=output["higher_is_better"].get(unit, {}).get(metric.partition(",")[0]),
            by_task={task: values[metric] for task, values in by_task.items() if metric in values},
        )
        for metric, value in _values(output, unit).items()
    }


def _answer(name: str, task: Any, samples: list[Any]) -> Answer:
    first = samples[0]
    replies = [repeats[0] for repeats in first["resps"]]
    return Answer(
        task=name,
        index=first["doc_id"],
        question=str(task.doc_to_text(first["doc"])),
        gold=str(first["target"]),
        answer=replies[0] if len(replies) == 1 else replies,
        scores={
            f"{metric},{sample['filter']}".removesuffix(",none"): float(sample[metric])
            for sample in samples
            for metric in sample["metrics"]
            if _is_number(sample[metric])
        },
    )
