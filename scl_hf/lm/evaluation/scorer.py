"""What `scl evaluate` does with a language model."""

from collections.abc import Iterator

from scl_hf.lm.evaluation.options import EvaluationOptions
from scl_hf.text import printable, table
from scl_hf.training.keys import Given, parse_options
from scl_hf.training.task import Scorer, Task


class BenchmarkScorer(Scorer):
    options: type = EvaluationOptions

    def evaluate(self, task: Task, model: str, keys: Given) -> Iterator[str]:
        options = parse_options(EvaluationOptions, keys)

        from scl_hf.lm.evaluation.evaluator import Evaluator  # needs the extra `eval`
        from scl_hf.report.comparison import Comparison

        evaluator = Evaluator(model, options)
        rows = [
            (result.benchmark, metric, score, len(result.answers), result.protocol["shots"])
            for result in evaluator.run()
            for metric in result.metrics
            for _, score, *_ in Comparison.of_results([("", result)], metric).rows()
        ]
        if evaluator.processes.is_main_process:
            yield table(("benchmark", "metric", "score", "questions", "shots"), rows)
            yield f"\nSaved in {printable(evaluator.output_dir)}"
        evaluator.processes.destroy_process_group()
