"""What SCL is worth beside supervised fine-tuning at equal tokens, on general-purpose Alpaca rows.

    python -m benchmarks.study --data_dir DATA [--only PART ...] [--max_jobs N]

The control's learning rate and SCL's consistency weight are chosen by shorter runs on a validation split. Every
reported figure comes from a separate test split and from other seeds. Each finished job is stored, so the same command
goes on where it stopped.
"""

import argparse
import json
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from transformers import AutoTokenizer

from benchmarks.arms import spread
from scl_hf.data import as_rows
from scl_hf.data.hashing import hash_values
from scl_hf.data.json_reader import read_json
from scl_hf.errors import DivergenceError, InputError
from scl_hf.lm.data import TextOptions, choose_format, tokenize
from scl_hf.lm.evaluation.evaluator import Evaluator
from scl_hf.lm.evaluation.options import EvaluationOptions
from scl_hf.report.comparison import COLUMNS, Comparison, Score
from scl_hf.report.held_out import collated, sampled_scores
from scl_hf.report.intervals import Sample
from scl_hf.report.results import Result
from scl_hf.text import table
from scl_hf.training.checkpoints import locate
from scl_hf.training.hardware import default_device, has_fast_bf16
from scl_hf.training.recipe import load_recipe
from scl_hf.training.run import run_recipe

FORMAT_VERSION = 1
DEVICE = default_device()
BF16 = has_fast_bf16(DEVICE)
FILES = ("instruct/alpaca/stanford_alpaca_sample.jsonl", "instruct/alpaca/alpaca_en_demo.jsonl")
TUNING_SEED, SEEDS = 0, (1, 2, 3)
COMMON = {
    "max_length": 512,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.05,
    "save_strategy": "no",
    "disable_tqdm": True,
}
# SCL trains at the control's best rate, so that no difference comes from the grid.
LEARNING_RATES, CONSISTENCY_WEIGHTS = (3e-5, 5e-5, 1e-4), (0.1, 1.0, 32.0)
PARTS = ("pair", "ablations", "epochs", "benchmarks")
# The paper gives no value for the consistency weight, so these keep the chosen one.
PAPER = {"hint_dropout": 0.0, "label_passes": 2, "start_from_noise": True, "denoising_steps": 5}
QUESTIONS = {"crass": None, "mmlu": 20, "bbh": 20}  # of each subject or task

Settings = dict[str, Any]
Record = dict[str, Any]


class Paused(Exception):
    """This piece has done its jobs."""


def distinct_rows(data_dir: str) -> list[dict[str, str]]:
    """The files overlap, and a prompt on both sides of a split would leak."""
    rows = {}
    for name in FILES:
        for _, row in read_json(str(Path(data_dir, name))):
            if row["output"].strip():
                rows.setdefault(" ".join(f"{row['instruction']} {row['input']}".lower().split()), row)
    return random.Random(0).sample(list(rows.values()), len(rows))


def make_splits(options: argparse.Namespace) -> dict[str, list[dict[str, str]]]:
    """Disjoint test, validation and training rows. The other splits are beginnings of the training rows."""
    tokenizer, text = AutoTokenizer.from_pretrained(options.model), TextOptions(max_length=COMMON["max_length"])
    rows = distinct_rows(options.data_dir)
    held = options.test_rows + options.validation_rows
    pool = as_rows(rows[held:])
    choose_format(tokenizer, pool, text)
    totals = list(accumulate(map(len, tokenize(pool, tokenizer, text)["input_ids"])))
    if totals[-1] < options.tokens:
        raise InputError(f"The training rows hold {totals[-1]:,} tokens. Lower --tokens.")

    def holding(tokens: int) -> list[dict[str, str]]:
        # A row that tokenising drops is missing from the totals, so as many rows are added to make up for any.
        return rows[held : held + int(np.searchsorted(totals, tokens)) + 1 + len(pool) - len(totals)]

    return {
        "test": rows[: options.test_rows],
        "validation": rows[options.test_rows : held],
        "train": holding(options.tokens),
        "tuning": holding(min(options.tuning_tokens, options.tokens)),
        "few": rows[held : held + options.few_rows],
    }


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder, self.jobs_done = options, Path(options.output_dir).resolve(), 0
        self.folder.mkdir(parents=True, exist_ok=True)
        self.splits, self.files = make_splits(options), {}
        for name, rows in self.splits.items():
            path = self.files[name] = self.folder / f"{name}-{hash_values(rows)[:12]}.jsonl"
            path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    def job(self, settings: Settings, work: Callable[[Path], Record]) -> Record:
        """The record of these settings: the stored one, or the one that `work` makes in a folder of its own."""
        folder = self.folder / hash_values(FORMAT_VERSION, sorted(settings.items()))[:12]
        stored = folder.with_suffix(".json")
        if not stored.exists():
            if self.jobs_done == self.options.max_jobs:
                raise Paused
            record = {"format_version": FORMAT_VERSION, "settings": settings, "folder": str(folder), **work(folder)}
            folder.with_suffix(".part").write_text(json.dumps(record), encoding="utf-8")
            folder.with_suffix(".part").replace(stored)
            self.jobs_done += 1
        return json.loads(stored.read_bytes())

    def train(self, settings: Settings, rows: str = "train", *, keep: bool = False) -> Record:
        """A trial is scored on the validation rows alone, and any other run on the test rows too."""
        held_out = "test" if rows == "few" else "validation"
        data = {"dataset_name": str(self.files[rows]), "eval_dataset_name": str(self.files[held_out])}
        keys = {"model_name_or_path": self.options.model, **COMMON, **data, **settings}

        def work(folder: Path) -> Record:
            folder.with_suffix(".yaml").write_text(yaml.safe_dump(keys | {"output_dir": str(folder)}))
            recipe = load_recipe(str(folder.with_suffix(".yaml")), ["--overwrite_output_dir"])
            try:
                trainer, results = run_recipe(recipe)
            except DivergenceError:
                if rows != "tuning":
                    raise
                return {"nll": float("inf")}
            if rows == "tuning":
                return {"nll": results["eval_loss"]}
            examples = list(trainer.prepare_dataset(self.splits["test"], "test"))
            batches = collated(trainer.task, trainer.processing_class, examples, trainer.args.eval_batch_size)
            scores, history = sampled_scores(trainer.task, trainer.model.eval(), batches), trainer.state.log_history
            return {
                "nll": scores["loss"].mean,
                "nll_by_row": scores["loss"].values.tolist(),
                "accuracy": scores["mean_token_accuracy"].mean,
                "nll_by_epoch": {round(log["epoch"]): log["eval_loss"] for log in history if "eval_loss" in log},
            }

        record = self.job(keys, work)
        for weights in [] if keep else Path(record["folder"]).glob("*.safetensors"):
            weights.unlink()
        return record

    def evaluate(self, model: str, benchmark: str) -> Result:
        settings = {"tasks": [benchmark], "limit": self.options.limit or QUESTIONS[benchmark]}
        settings |= {"data_dir": str(Path(self.options.data_dir).resolve()), "dtype": "bfloat16" if BF16 else "float32"}

        def work(folder: Path) -> Record:
            (result,) = Evaluator(model, EvaluationOptions(**settings, output_dir=str(folder))).run()
            return {"result": str(folder / result.folder_name)}

        return Result.load(Path(self.job({"model": model, **settings}, work)["result"]))


def choose(study: Study, settings: Settings, key: str, values: Sequence[float]) -> tuple[Settings, str]:
    """The `settings` with the best of `values`. A single value needs no trial."""
    if len(values) == 1:
        return settings | {key: values[0]}, f"{key} is {values[0]}."
    trials = {value: study.train(settings | {key: value, "seed": TUNING_SEED}, "tuning")["nll"] for value in values}
    best = min(trials, key=trials.__getitem__)
    rows = [(value, f"{nll:.4f}", "yes" * (value == best)) for value, nll in trials.items()]
    return settings | {key: best}, table((key, "validation NLL", "chosen"), rows)


def figures(arms: dict[str, list[Record]]) -> str:
    rows = [
        (name, len(records), *(spread([record[key] for record in records], 4) for key in ("nll", "accuracy")))
        for name, records in arms.items()
    ]
    return table(("model", "seeds", "test NLL", "token accuracy"), rows)


def against_first(arms: dict[str, list[Record]]) -> str:
    """Paired over the test rows, after averaging each row over the seeds."""
    samples = {name: Sample(np.mean([r["nll_by_row"] for r in records], axis=0)) for name, records in arms.items()}
    scores = [Score(name, sample.mean, sample) for name, sample in samples.items()]
    return table(COLUMNS, Comparison("test", "NLL", False, scores).rows())


def tables(study: Study) -> Iterator[str]:
    """Each table as soon as its jobs are done."""
    options = study.options
    sizes = ", ".join(f"{len(rows)} {name}" for name, rows in study.splits.items())
    yield f"{options.model}, at least {options.tokens:,} tokens a run. Rows: {sizes}."
    control, text = choose(study, {"objective": "supervised"}, "learning_rate", options.learning_rates)
    yield text
    scl, text = choose(study, control | {"objective": "scl"}, "consistency_weight", options.consistency_weights)
    yield text
    chosen = {"supervised": control, "scl": scl}

    def train(objective: str, seed: int = SEEDS[0], **changes: Any) -> Record:
        pair = seed == SEEDS[0] and not changes  # the models that are scored on the benchmarks
        return study.train(chosen[objective] | changes | {"seed": seed}, keep=pair)

    if "pair" in options.only:
        pairs = [[train(objective, seed) for objective in chosen] for seed in SEEDS]
        arms = dict(zip(chosen, map(list, zip(*pairs, strict=True)), strict=True))
        change = np.divide(*(np.mean([record["nll"] for record in arms[name]]) for name in ("scl", "supervised"))) - 1
        by_seed = ", ".join(f"{ours['nll'] / plain['nll'] - 1:+.3%}" for plain, ours in pairs)
        yield f"At equal tokens (± is the standard deviation over seeds)\n\n{figures(arms)}\n\n{against_first(arms)}"
        yield f"SCL changes the test NLL by {change:+.3%}; by seed, {by_seed}. The intervals cover rows, not seeds."

    if "ablations" in options.only:
        single = {objective: [train(objective)] for objective in chosen}
        single["scl, the paper's settings"] = [train("scl", **PAPER)]
        yield f"Single runs\n\n{figures(single)}\n\n{against_first(single)}"

    if "epochs" in options.only:
        repeat = {"seed": SEEDS[0], "num_train_epochs": options.epochs, "eval_strategy": "epoch", "eval_on_start": True}
        few = {objective: [study.train(settings | repeat, "few")] for objective, settings in chosen.items()}
        epochs = [str(epoch) for epoch in range(options.epochs + 1)]
        rows = [(name, *(f"{run['nll_by_epoch'][epoch]:.4f}" for epoch in epochs)) for name, (run,) in few.items()]
        curve = table(("model", "base model", *(f"epoch {epoch}" for epoch in epochs[1:])), rows)
        yield f"Test NLL by epoch, on {len(study.splits['few'])} rows\n\n{curve}\n\n{against_first(few)}"

    for benchmark in QUESTIONS if "benchmarks" in options.only else ():
        models = {objective: train(objective)["folder"] for objective in chosen} | {"base": options.model}
        results = [(name, study.evaluate(model, benchmark)) for name, model in models.items()]
        scores = table(COLUMNS, Comparison.of_results(results, "acc").rows())
        yield f"{benchmark}, {len(results[0][1].answers):,} questions\n\n{scores}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shared = os.environ.get("SCL_DATA_DIR")
    parser.add_argument("--data_dir", default=shared, required=not shared, help="default: SCL_DATA_DIR")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", type=locate)
    parser.add_argument("--output_dir", default="runs/study")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--learning_rates", type=float, nargs="+", default=LEARNING_RATES)
    parser.add_argument("--consistency_weights", type=float, nargs="+", default=CONSISTENCY_WEIGHTS)
    number = partial(parser.add_argument, type=int)
    number("--max_jobs", help="stop after so many new trainings or evaluations; 0 only prints what is done")
    number("--tokens", default=150_000, help="a run trains on at least so many; default: %(default)s")
    number("--tuning_tokens", default=60_000, help="the same for a trial; default: %(default)s")
    number("--validation_rows", default=80)
    number("--test_rows", default=200)
    number("--few_rows", default=200, help="for the runs of several epochs")
    number("--epochs", default=3, help="for the runs on few rows")
    number("--limit", help="questions of each subject or task, for a trial of the script")
    done = []
    try:
        for text in tables(Study(parser.parse_args(argv))):
            done.append(text)
    except Paused:
        done.append("The study is not finished. Run the same command to go on.")
    except InputError as error:
        sys.exit(f"study: {error}")
    print("", *done, sep="\n\n")


if __name__ == "__main__":
    main()
