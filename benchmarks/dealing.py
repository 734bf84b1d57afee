"""How evenly the ranks are loaded, with a step's examples in their drawn order and dealt by cost.

    python -m benchmarks.dealing FILE

It counts tokens, so it needs no GPU and gives the same figures everywhere.
"""

import argparse

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.measuring import show
from scl_hf.data import DataOptions, load_splits
from scl_hf.lm.data import TextOptions, choose_format, tokenize
from scl_hf.lm.fast.balancing import balance
from scl_hf.lm.fast.prefixes import shared_prefixes


def loads(batches: list[list[list[int]]]) -> list[float]:
    """The tokens that the fullest rank runs, and its excess over the mean in those and in all tokens."""
    lengths = [[len(sequence) for sequence in batch] for batch in batches]
    run = []
    for batch, each in zip(batches, lengths, strict=True):
        prefixes = shared_prefixes(torch.from_numpy(np.concatenate(batch)), each)
        run.append(sum(prefixes.own_lengths if prefixes else each))
    return [max(run), *(max(counts) / np.mean(counts) - 1 for counts in (run, np.sum(lengths, 1)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    raw, _ = load_splits(DataOptions(dataset_name=options.file, eval_size=0), seed=0)
    tokenizer, text, size = AutoTokenizer.from_pretrained(options.tokenizer), TextOptions(), options.batch_size
    choose_format(tokenizer, raw, text)
    sequences, random = list(tokenize(raw, tokenizer, text)["input_ids"]), np.random.default_rng(0)
    results: dict[str, list[list[float]]] = {"as drawn": [], "dealt": []}
    for _ in range(options.steps):
        step = random.choice(len(sequences), options.ranks * size, replace=False)
        dealt = [batch for _, batch in balance(step.tolist(), [sequences[index] for index in step], size)]
        for name, batches in zip(results, (step.reshape(-1, size), dealt), strict=True):
            results[name].append(loads([[sequences[index] for index in batch] for batch in batches]))
    rows = []
    for name, steps in results.items():
        means, worst = np.mean(steps, 0), np.max(steps, 0)
        rows.append([name, f"{means[0]:.0f}", *(f"{means[n]:.1%} (worst {worst[n]:.1%})" for n in (1, 2))])
    header = ("examples", "tokens that the fullest rank runs", "over the mean", "the same with repeated beginnings")
    show(f"{options.steps} steps of {options.ranks} ranks, with {size} of {len(sequences)} examples each", header, rows)


if __name__ == "__main__":
    main()
