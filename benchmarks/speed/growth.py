"""Commands and their Python counterparts on an input and on one eight times as large, with a tiny model.

Times are processor seconds within one process, so they leave out the start-up. No input is in a cache beforehand.
"""

import argparse
import csv
import io
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measuring import FORK, Finding, Target, alone, show
from benchmarks.speed.inputs import SHIPPED_ROWS, located

FACTOR = 8
SHORT = ["--max_new_tokens=8"]
WORDS = [word for line in SHIPPED_ROWS.read_bytes().splitlines() for word in json.loads(line)["output"].split()]
_draw = random.Random(0)

Action = Callable[[], object]


def run(options: argparse.Namespace) -> Iterator[Finding]:
    model = located("tiny", None, options.scratch)
    names = [name for name in FEATURES if any(word in name for word in options.features)]
    results = alone(_time_all, model, names, options.scale, options.scratch, context=FORK)
    show(
        "Processor seconds on two sizes of input",
        ("feature", "smaller input", "seconds", f"for {FACTOR} times as much", "growth"),
        [(name, size, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}") for name, (size, a, b) in results.items()],
    )
    for _, small, large in results.values():
        yield Target("each feature", f"growth of its time, for {FACTOR} times the input", most=10), large / small


def _time_all(model: str, names: list[str], scale: float, scratch: Path) -> dict[str, tuple[str, float, float]]:
    import datasets

    datasets.config.HF_DATASETS_CACHE, results = scratch / "datasets", {}
    for name in names:
        prepare, size, unit = FEATURES[name]
        size = max(2, round(size * scale))
        times = [_time(partial(prepare, model, each), scratch) for each in (2, size, FACTOR * size)]
        results[name] = f"{size:,} {unit}", *times[1:]  # the first warms up
        print(f"{name}: {times[1]:.2f} and {times[2]:.2f} s", file=sys.stderr)
    return results


def _time(prepare: Callable[[], Action], scratch: Path) -> float:
    with chdir(tempfile.mkdtemp(dir=scratch)), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        action = prepare()
        start = time.process_time()
        action()
        return time.process_time() - start


def _text(words: int) -> str:
    return " ".join(_draw.choices(WORDS, k=_draw.randint(words // 2, 3 * words // 2)))


def _examples(count: int) -> list[dict[str, str]]:
    return [{"instruction": _text(12), "output": _text(24)} for _ in range(count)]


def _write(name: str, examples: list[Any]) -> str:
    import pyarrow.parquet

    path = Path(name)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(examples), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([examples[0].keys(), *(example.values() for example in examples)])
    else:
        path.write_text(json.dumps(examples) if path.suffix == ".json" else "\n".join(map(json.dumps, examples)))
    return name


def _scl(*words: str) -> Action:
    from scl_hf.cli.main import main

    return partial(main, words)


def _train(model: str, *words: str, **keys: Any) -> Action:
    Path("recipe.yaml").write_text(json.dumps({"model_name_or_path": model, "output_dir": "run", **keys}))
    return _scl("train", "recipe.yaml", *words)


def _dry_run(suffix: str, model: str, count: int, **keys: Any) -> Action:
    return _train(model, "--dry_run", dataset_name=_write(f"data{suffix}", _examples(count)), **keys)


def _mixture(model: str, count: int) -> Action:
    sources = [{"path": _write(f"{n}.jsonl", _examples(20)), "fraction": 1 + n % 2} for n in range(count)]
    return _train(model, "--dry_run", datasets=sources)


def _text_files(model: str, count: int) -> Action:
    os.mkdir("texts")
    for number in range(count):
        Path(f"texts/{number}.txt").write_text(_text(40), encoding="utf-8")
    return _train(model, "--dry_run", dataset_name="texts")


def _book(separator: str, model: str, count: int) -> Action:
    Path("book.txt").write_text(separator.join(_text(40) for _ in range(count)), encoding="utf-8")
    return _train(model, "--dry_run", dataset_name="book.txt", packing=True, packing_strategy="wrapped")


def _long_chat(model: str, count: int) -> Action:
    turns = [{"role": role, "content": _text(8)} for _ in range(count) for role in ("user", "assistant")]
    return _train(model, "--dry_run", dataset_name=_write("chat.jsonl", [{"messages": turns}]), max_length=None)


def _trainer(model: str, count: int) -> Action:
    from scl_hf import SCLTrainer, SCLTrainingArguments

    args = SCLTrainingArguments("run", packing=True, packing_strategy="wrapped")
    return partial(SCLTrainer, model, args, train_dataset=_examples(count))


def _predict(model: str, count: int) -> Action:
    return _scl("predict", model, _write("data.jsonl", _examples(count)), *SHORT)


def _evaluate(model: str, count: int) -> Action:
    return _scl("evaluate", model, "--dataset_name", _write("test.jsonl", _examples(count)), "--output_dir=out", *SHORT)


def _trained(model: str, **keys: Any) -> None:
    keys |= {"max_steps": 1, "eval_strategy": "no", "eval_size": 2}
    _train(model, dataset_name=_write("data.jsonl", _examples(10)), **keys)()


def _report(model: str, count: int) -> Action:
    _trained(model)
    _scl("evaluate", "run", "--dataset_name", _write("test.jsonl", _examples(count)), *SHORT)()
    return _scl("report", "run")


def _export(model: str, layers: int) -> Action:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(model, num_hidden_layers=layers, intermediate_size=4096)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    AutoTokenizer.from_pretrained(model).save_pretrained("base")
    _trained("base", use_peft=True, per_device_train_batch_size=1)
    return _scl("export", "run", "out")


# What prepares an input of a given size and returns the action, the smaller size, and its unit.
FEATURES: dict[str, tuple[Callable[[str, int], Action], int, str]] = {
    "--dry_run, JSON Lines": (partial(_dry_run, ".jsonl"), 500, "examples"),
    "--dry_run, JSON": (partial(_dry_run, ".json"), 500, "examples"),
    "--dry_run, CSV": (partial(_dry_run, ".csv"), 500, "examples"),
    "--dry_run, Parquet": (partial(_dry_run, ".parquet"), 500, "examples"),
    "--dry_run, a mixture": (_mixture, 25, "files"),
    "--dry_run, a folder of .txt": (_text_files, 250, "files"),
    "--dry_run, a book, wrapped": (partial(_book, "\n\n"), 500, "paragraphs"),
    "--dry_run, the same in one line": (partial(_book, " "), 500, "paragraphs"),
    "--dry_run, one chat": (_long_chat, 40, "answers"),
    "SCLTrainer(...), wrapped": (_trainer, 500, "examples"),
    "scl predict": (_predict, 200, "examples"),
    "scl evaluate": (_evaluate, 100, "examples"),
    "scl report": (_report, 100, "examples"),
    "scl export of an adapter": (_export, 4, "layers"),
}
