"""What `scl evaluate` and `scl report` do with a language model."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from scl_hf.compat.hub_files import find_file
from scl_hf.data import Row
from scl_hf.data.locations import listed
from scl_hf.data.split_names import split_of
from scl_hf.drafter import FOLDER
from scl_hf.errors import InputError
from scl_hf.lm.data import TextOptions
from scl_hf.lm.data.formats import think_alike
from scl_hf.lm.evaluation.answering import Answerer, read_examples
from scl_hf.lm.evaluation.dataset_scoring import questions_hash, score
from scl_hf.lm.evaluation.options import COLUMN_KEYS, DatasetOptions, EvaluationOptions
from scl_hf.lm.evaluation.processes import join_processes
from scl_hf.lm.inference import load_for_inference
from scl_hf.report.comparison import Comparison
from scl_hf.report.held_out import recipe_for_inference
from scl_hf.report.results import Result, make_output_dir
from scl_hf.report.runs import Run
from scl_hf.text import printable, table
from scl_hf.training.checkpoints import locate
from scl_hf.training.hardware import default_device
from scl_hf.training.keys import Given, given_at, parse_options
from scl_hf.training.paths import without_home
from scl_hf.training.task import Scorer, Task
from scl_hf.training.trained import stored_keys

_MODEL_FILES = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.txt"]
_DRAFTER_FIGURES = {
    "all_results.json": "Its drafter gives {eval_tokens_per_pass:.2f} tokens a forward pass on held-out prompts, where "
    "prompt lookup gives {eval_lookup_tokens_per_pass:.2f}.",
    "speed_results.json": "In a short trial after training, it generated {tokens_per_second:.1f} tokens a second with "
    "the drafter and {plain_tokens_per_second:.1f} without.",
}


class LanguageModelScorer(Scorer):
    options: type = EvaluationOptions

    def __init__(self, held_out_examples: Callable[[Any, Any], Iterable[Row]]) -> None:
        """`held_out_examples` takes a recipe's options and training arguments."""
        self.held_out_examples = held_out_examples

    def evaluate(self, task: Task, model: str, keys: Given) -> Iterator[str]:
        options, name = parse_options(EvaluationOptions, keys), locate(model)
        processes = join_processes()
        examples = _read(name, options) if options.dataset_name else None  # its faults must not wait for benchmarks
        if options.tasks:
            scores = _run_benchmarks(name, options)
            if processes.is_main_process:
                yield scores
        output_dir = make_output_dir(name, options.output_dir)
        if examples:
            result = _score_test_set(name, options, *examples, output_dir, processes)
            if processes.is_main_process:
                result.save(output_dir)
                yield _shown(result)
        if processes.is_main_process:
            yield f"Saved in {printable(output_dir)}"
        processes.destroy_process_group()

    def base_model(self, run: Run) -> str | None:
        name = run.recipe.get("model_name_or_path")
        return name and str(path.resolve() if (path := Path(str(name)).expanduser()).is_dir() else name)

    def facts(self, run: Run) -> list[str]:
        sentences = []
        for name, sentence in _DRAFTER_FIGURES.items() if run.recipe else ():
            with suppress(OSError, ValueError, KeyError, TypeError):
                if path := find_file(str(run.model), f"{FOLDER}/{name}"):
                    sentences.append(sentence.format_map(json.loads(Path(path).read_bytes())))
        return sentences

    def score_held_out(self, model: Run, run: Run, limit: int) -> Result | None:
        recipe = recipe_for_inference(Path(str(run.model)))
        examples = list(islice(self.held_out_examples(recipe.options, recipe.args), limit))
        text = TextOptions(**{key: getattr(recipe.args, key) for key in COLUMN_KEYS})
        answerer = _answerer(model, run, DatasetOptions(), examples, text)
        return score(answerer, str(model.model), "held-out examples", _cache_dir(run), {})

    def score_again(self, model: Run, run: Run, result: Result) -> Result:
        options = parse_options(DatasetOptions, given_at(result.protocol["settings"], f"A result of {run.label}"))
        examples, text = _read(str(model.model), options)
        answerer = _answerer(model, run, options, examples, text)
        if questions_hash(answerer) != result.questions_hash:
            raise InputError(f"{options.dataset_name} has changed. Run `scl evaluate` on {run.label} again.")
        if _has_trained_on(str(model.model), options, examples):
            model.notes.append(f"It trained on {result.benchmark}, so its scores there are too good.")
        return score(answerer, str(model.model), result.benchmark, _cache_dir(run), result.protocol)


def _run_benchmarks(name: str, options: EvaluationOptions) -> str:
    from scl_hf.lm.evaluation.evaluator import Evaluator  # needs the extra `eval`

    rows = [
        (result.benchmark, metric, _value(result, metric), len(result.answers), result.protocol["shots"])
        for result in Evaluator(name, options).run()
        for metric in result.metrics
    ]
    return table(("benchmark", "metric", "score", "questions", "shots"), rows) + "\n"


def _value(result: Result, metric: str) -> str:
    return Comparison.of_results([("", result)], metric).rows()[0][1]


def _read(model: str, options: DatasetOptions) -> tuple[list[Row], TextOptions]:
    examples, text = read_examples(str(options.dataset_name), model, options, options.dataset_config, options.split)
    return examples[: options.limit], text


def _score_test_set(
    name: str, options: EvaluationOptions, examples: list[Row], text: TextOptions, output_dir: Path, processes: Any
) -> Result:
    model, tokenizer = load_for_inference(name, options.dtype_on(processes.device), processes.device)
    answerer = Answerer(model, tokenizer, options, examples, text)
    source = os.path.expanduser(str(options.dataset_name))
    is_local = os.path.exists(source) or any(character in source for character in "*?[")
    # What a report needs to score another model alike, from any folder. Each model denoises as its own config says.
    settings = {field.name: getattr(options, field.name) for field in fields(DatasetOptions)}
    settings |= {key: getattr(text, key) for key in COLUMN_KEYS}
    settings |= {"dataset_name": os.path.abspath(source) if is_local else source, "denoising_steps": None}
    protocol = {"settings": without_home({key: value for key, value in settings.items() if value is not None})}
    label = Path(source).name if is_local else source
    result = score(
        answerer, name, label, output_dir / "cache", protocol, processes.process_index, processes.num_processes
    )
    if _has_trained_on(name, options, examples):
        summary = f"{result.protocol['summary']} The model trained on this data, so its scores are too good."
        return replace(result, protocol=result.protocol | {"summary": summary})
    return result


def _has_trained_on(model: str, options: DatasetOptions, examples: Sequence[Row]) -> bool:
    """Whether they come from a file that its recipe names, or from the training split of the very folder."""
    names = listed(stored_keys(model).get("dataset_name", (None,))[0])
    trained = {Path(str(name)).expanduser().resolve() for name in names}
    tested, files = Path(str(options.dataset_name)).expanduser(), {Path(row.source) for row in examples}
    inside = [file.relative_to(tested) for file in files if tested in file.parents and tested.resolve() in trained]
    return "train" in map(split_of, inside) or any(file.resolve() in trained for file in files)


def _shown(result: Result) -> str:
    rows = [
        (name, _value(result, name), sum(name in answer.scores for answer in result.answers), metric.description)
        for name, metric in result.metrics.items()
    ]
    heading = f"{result.benchmark}: {result.protocol['summary']} Prompted {result.provenance.prompt_format}."
    return f"{printable(heading)}\n{table(('metric', 'score', 'answers', 'meaning'), rows)}\n"


def _answerer(model: Run, run: Run, options: DatasetOptions, examples: Sequence[Row], text: TextOptions) -> Answerer:
    name, device = str(model.model), default_device()
    if model.revision and not Path(name).is_dir():
        name = snapshot_download(name, revision=str(model.revision), allow_patterns=_MODEL_FILES)
    network, tokenizer = load_for_inference(name, options.dtype_on(device), device)
    template = None
    if run.model and run.model != model.model:
        theirs = AutoTokenizer.from_pretrained(run.model, trust_remote_code=False)
        if tokenizer.chat_template and theirs.chat_template:
            think_alike(tokenizer, theirs)
        elif theirs.chat_template:
            template = run.label, theirs.chat_template
    return Answerer(network, tokenizer, options, examples, text, template)


def _cache_dir(run: Run) -> Path:
    return run.results_dir / "cache"
