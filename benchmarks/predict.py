"""Time `scl predict` beside the stock pipeline at its best batch size, in float32, and compare their answers.

    python -m benchmarks.predict MODEL FILE

FILE is JSON Lines with an `instruction` in each example. Both sides load the model within their time. The pipeline's
batch size is the one that is fastest on a first batch.
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import pipeline

from benchmarks.measuring import DEVICE, hardware, now, seconds, show
from scl_hf.cli.main import main as scl

LEAST_TRIAL = 16  # prompts


def load(model: str) -> Any:
    generator = pipeline("text-generation", model, dtype=torch.float32, device=DEVICE)
    generator.tokenizer.padding_side = "left"
    return generator


def stock(generator: Any, prompts: list[str], new_tokens: int, batch_size: int) -> list[str]:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    outputs = generator(chats, max_new_tokens=new_tokens, do_sample=False, batch_size=batch_size)
    return [output[0]["generated_text"][-1]["content"] for output in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[16, 32, 64], help="the pipeline's")
    options = parser.parse_args()
    with options.file.open(encoding="utf-8") as file:
        prompts = [json.loads(line)["instruction"] for line in islice(file, options.prompts)]

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "prompts.jsonl")
        source.write_text("".join(json.dumps({"instruction": prompt}) + "\n" for prompt in prompts))
        words = [options.model, str(source), f"--max_new_tokens={options.max_new_tokens}", "--dtype=float32"]
        ours = seconds(partial(scl, ["predict", *words, "--output_dir", folder]))
        lines = [json.loads(line) for line in Path(f"{source}.answers.jsonl").read_bytes().splitlines()]
    print(f"scl predict: {ours:.1f} s", flush=True)

    start, generator = now(), load(options.model)
    loading, trials = now() - start, dict[int, float]()
    for size in options.batch_sizes if len(options.batch_sizes) > 1 else []:
        trial = prompts[: max(size, LEAST_TRIAL)]
        trials[size] = seconds(partial(stock, generator, trial, options.max_new_tokens, size)) / len(trial)
        print(f"pipeline in batches of {size}: {trials[size]:.2f} s a prompt", flush=True)
    best = min(trials, key=trials.__getitem__, default=options.batch_sizes[0])
    start, answers = now(), stock(generator, prompts, options.max_new_tokens, best)
    theirs = loading + now() - start
    equal = sum(line["answer"].strip() == answer.strip() for line, answer in zip(lines, answers, strict=True))
    stopped = sum(line["finish_reason"] == "stop" for line in lines)
    show(
        f"{hardware()}; float32; {len(prompts)} prompts; {stopped} answers end within {options.max_new_tokens} tokens",
        ("scl predict, s", f"pipeline in batches of {best}, s", "speed-up", "equal answers"),
        [(f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}", f"{equal} of {len(prompts)}")],
    )


if __name__ == "__main__":
    main()
