"""What SCL is worth beside supervised fine-tuning at equal tokens, on general-purpose Alpaca rows.

    python benchmarks/study.py --data_dir DATA [--max_jobs N]

Settings are chosen by shorter runs on a validation split, with as many trials for the control as for SCL. Every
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
import torch
import yaml
from transformers import AutoTokenizer

from scl_hf.data import as_rows
from scl_hf.data.hashing import hash_values
from scl_hf.data.json_reader import read_json
from scl_hf.errors import DivergenceError, InputError
from scl_hf.lm.data import TextOptions, choose_format, tokenize
from scl_hf.lm.evaluation.evaluator import Evaluator
from scl_hf.lm.evaluation.options import EvaluationOptions
from scl_hf.report.comparison import COLUMNS, Comparison, Score
from scl_hf.report.held_out import is_finished, measure
from scl_hf.report.intervals import Sample
from scl_hf.report.results import Result
from scl_hf.report.runs import read_runs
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
    "learning_rate": 1e-4,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.05,
    "save_strategy": "no",
    "disable_tqdm": True,
}
START = {
    "supervised": {"objective": "supervised"},
    "scl": {
        "objective": "scl",
        "consistency_weight": 1.0,
        "hint_dropout": 0.5,
        "head_learning_rate": 1e-3,
        "hint_norm": 24.0,
    },
}
# One key at a time, each from the best so far. The control spends as many trials on its learning rate alone: a better
# schedule or batch size would help either objective, and would pass for a difference between them.
ALTERNATIVES: dict[str, dict[str, tuple[float, ...]]] = {
    "supervised": {"learning_rate": (1e-5, 2e-5, 3e-5, 5e-5, 7e-5, 1.5e-4, 2e-4, 3e-4, 5e-4, 1e-3)},
    "scl": {
        "learning_rate": (3e-5, 3e-4),
        "consistency_weight": (0.1, 4.0),
        "hint_dropout": (0.25, 0.8),
        "head_learning_rate": (3e-4, 3e-3),
        "hint_norm": (12.0, 48.0),
    },
}
# A second round on longer runs, where the head has time to learn its hints and lower rates have time to pay.
# SCL takes the rates that the control's finer grid has chosen, so that no difference comes from the grid.
FINALISTS: dict[str, tuple[dict[str, float], ...]] = {
    "supervised": ({}, {"learning_rate": 5e-5}, {"learning_rate": 3e-5}),
    "scl": ({}, {"hint_dropout": 0.9}, {"hint_dropout": 0.5, "consistency_weight": 32.0}),
}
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
        "final": holding(min(options.final_tokens, options.tokens)),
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

    def train(self, settings: Settings, *, rows: str = "train", judge: str = "test", keep: bool = False) -> Record:
        data = {"dataset_name": str(self.files[rows]), "eval_dataset_name": str(self.files[judge])}
        recipe = {"model_name_or_path": self.options.model, **COMMON, **data, **settings}

        def work(folder: Path) -> Record:
            if not is_finished(folder):
                folder.with_suffix(".yaml").write_text(yaml.safe_dump(recipe | {"output_dir": str(folder)}))
                try:
                    run_recipe(load_recipe(str(folder.with_suffix(".yaml"))))
                except DivergenceError:
                    if judge == "test":
                        raise
                    return {"nll": float("inf")}
            if judge == "validation":
                return {"nll": json.loads((folder / "all_results.json").read_bytes())["eval_loss"]}
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=BF16):
                held_out, (run,) = measure(folder), read_runs([str(folder)])
            return {
                "nll": held_out.scores["loss"].mean,
                "nll_by_row": held_out.scores["loss"].values.tolist(),
                "first_step_nll": held_out.curves["steps"][1]["loss"],
                "accuracy": {
                    steps: values["mean_token_accuracy"] for steps, values in held_out.curves["steps"].items()
                },
                "nll_by_epoch": {round(log["epoch"]): log["eval_loss"] for log in run.history if "eval_loss" in log},
            }

        record = self.job(recipe, work)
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


def trial(study: Study, settings: Settings, rows: str) -> float:
    return float(study.train(settings | {"seed": TUNING_SEED}, rows=rows, judge="validation")["nll"])


def first_round(study: Study, objective: str) -> tuple[Settings, str]:
    best, rows = COMMON | START[objective], []
    for key, values in ALTERNATIVES[objective].items():
        trials = {value: trial(study, best | {key: value}, "tuning") for value in (best[key], *values)}
        best[key] = min(trials, key=trials.__getitem__)
        rows += [(key, value, f"{trials[value]:.4f}", "yes" * (value == best[key])) for value in sorted(trials)]
    return best, f"First round, {objective}\n\n{table(('key', 'value', 'validation NLL', 'chosen'), rows)}"


def second_round(study: Study, objective: str, start: Settings) -> tuple[Settings, str]:
    finalists = [start | changes for changes in FINALISTS[objective]]
    scores = [trial(study, settings, "final") for settings in finalists]
    keys, best = list(ALTERNATIVES[objective]), finalists[int(np.argmin(scores))]
    rows = [
        (*map(settings.get, keys), f"{score:.4f}", "yes" * (settings is best))
        for settings, score in zip(finalists, scores, strict=True)
    ]
    return best, f"Second round, {objective}\n\n{table((*keys, 'validation NLL', 'chosen'), rows)}"


def mean_and_spread(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    return (f"{np.mean(known):.4f}" if known else "") + (f" ± {np.std(known, ddof=1):.4f}" if len(known) > 1 else "")


def figures(arms: dict[str, list[Record]]) -> str:
    rows = [
        (
            name,
            len(records),
            mean_and_spread([record["nll"] for record in records]),
            *(mean_and_spread([record["accuracy"].get(steps) for record in records]) for steps in ("1", "5")),
        )
        for name, records in arms.items()
    ]
    return table(("model", "seeds", "test NLL", "token accuracy, 1 step", "5 steps"), rows)


def against_first(arms: dict[str, list[Record]]) -> str:
    """Paired over the test rows, after averaging each row over the seeds."""
    samples = {name: Sample(np.mean([r["nll_by_row"] for r in records], axis=0)) for name, records in arms.items()}
    scores = [Score(name, sample.mean, sample) for name, sample in samples.items()]
    return table(COLUMNS, Comparison("test", "NLL", False, scores).rows())


def tables(study: Study) -> Iterator[str]:
    """Each table as soon as its jobs are done."""
    options, chosen = study.options, {}
    sizes = ", ".join(f"{len(rows)} {name}" for name, rows in study.splits.items())
    yield f"{options.model}, at least {options.tokens:,} tokens a run. Rows: {sizes}."
    for objective in START:
        chosen[objective], text = first_round(study, objective)
        yield text
    rate = {"learning_rate": chosen["supervised"]["learning_rate"]}
    for objective in START:
        chosen[objective], text = second_round(study, objective, chosen[objective] | rate)
        yield text
    chosen["scl"]["learning_rate"] = chosen["supervised"]["learning_rate"]

    def train(objective: str, seed: int = SEEDS[0], **changes: Any) -> Record:
        pair = seed == SEEDS[0] and not changes  # the models that are scored on the benchmarks
        return study.train(chosen[objective] | changes | {"seed": seed}, keep=pair)

    main = {objective: [train(objective, seed) for seed in SEEDS] for objective in chosen}
    change = np.divide(*(np.mean([record["nll"] for record in main[name]]) for name in ("scl", "supervised"))) - 1
    yield f"At equal tokens (± is the standard deviation over seeds)\n\n{figures(main)}\n\n{against_first(main)}"
    by_seed = ", ".join(f"{scl['nll'] / control['nll'] - 1:+.2%}" for control, scl in zip(*main.values(), strict=True))
    yield f"SCL changes the test NLL by {change:+.2%}; by seed, {by_seed}. The intervals cover rows, not seeds."

    single = {objective: records[:1] for objective, records in main.items()}
    single["scl, the paper's settings"] = [paper := train("scl", **PAPER)]
    single["the head with no hints"] = [train("scl", hint_dropout=1.0)]
    yield f"Single runs\n\n{figures(single)}\n\n{against_first(single)}"
    yield f"The paper's settings never train the zero hint. From noise, their NLL is {paper['first_step_nll']:.4f}."

    repeat = {"seed": SEEDS[0], "num_train_epochs": options.epochs, "eval_strategy": "epoch", "eval_on_start": True}
    few = {objective: [study.train(settings | repeat, rows="few")] for objective, settings in chosen.items()}
    epochs = [str(epoch) for epoch in range(options.epochs + 1)]
    rows = [(name, *(f"{record['nll_by_epoch'][epoch]:.4f}" for epoch in epochs)) for name, (record,) in few.items()]
    curve = table(("model", "base model", *(f"epoch {epoch}" for epoch in epochs[1:])), rows)
    yield f"Test NLL over {options.epochs} epochs on {len(study.splits['few'])} rows\n\n{curve}\n\n{against_first(few)}"

    models = {objective: records[0]["folder"] for objective, records in main.items()} | {"base": options.model}
    for benchmark in QUESTIONS:
        results = [(name, study.evaluate(model, benchmark)) for name, model in models.items()]
        scores = table(COLUMNS, Comparison.of_results(results, "acc").rows())
        yield f"{benchmark}, {len(results[0][1].answers):,} questions\n\n{scores}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shared = os.environ.get("SCL_DATA_DIR")
    parser.add_argument("--data_dir", default=shared, required=not shared, help="default: SCL_DATA_DIR")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", type=locate)
    parser.add_argument("--output_dir", default="runs/study")
    number = partial(parser.add_argument, type=int)
    number("--max_jobs", help="stop after so many new trainings or evaluations; 0 only prints what is done")
    number("--tokens", default=150_000, help="a run trains on at least so many; default: %(default)s")
    number("--tuning_tokens", default=25_000, help="the same for a first-round trial; default: %(default)s")
    number("--final_tokens", default=60_000, help="the same for a second-round trial; default: %(default)s")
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
