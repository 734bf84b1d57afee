"""Tokens a second, with the sides taking turns on each prompt."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

import torch

from benchmarks.drafter.cases import DATA, Case
from benchmarks.measuring import Finding, Target, now, show
from scl_hf.drafter.replay import answer_start
from scl_hf.lm.backbone import stop_tokens

STOCK, OURS, LOOKUP, UNDRAFTED = "stock generate", "with the drafter", "prompt lookup", "our loop, without drafts"
TARGETS = {"gsm8k": (2.5, 1.6), "tools": (3, 1.3), "instructions": (1.5, 1.25)}


def rates(
    case: Case,
    batches: Sequence[list[list[int]]],
    sides: dict[str, dict[str, Any]],
    seconds: float,
    must_end: bool = False,
    **settings: Any,
) -> dict[str, float]:
    """Stops after the batch that uses up `seconds`. Reading the prompts counts too.

    With `must_end`, a batch counts only if every side's answers end by themselves, which rounding can change.
    """
    tokens, spent, counts = dict.fromkeys(sides, 0), dict.fromkeys(sides, 0.0), {"answers": 0, "equal to stock's": 0}
    stops, began = stop_tokens(case.loaded[0].generation_config), now()
    for batch in batches:
        answers, times = {}, {}
        for side, keys in sides.items():
            start = now()
            answers[side] = case.generate(batch, **keys, **settings)
            times[side] = now() - start
        if must_end and any(answer[-1] not in stops for answer in chain(*answers.values())):
            continue
        for side in sides:
            spent[side] += times[side]
            tokens[side] += sum(map(len, answers[side]))
        counts["answers"] += len(batch)
        counts["equal to stock's"] += sum(a == b for a, b in zip(answers[OURS], answers[STOCK], strict=True))
        if now() - began > seconds:
            break
    return {side: tokens[side] / spent[side] for side in sides} | counts


def speeds(case: Case) -> dict[str, float]:
    def measure() -> dict[str, float]:
        ended, count = case.ended_answers()
        batches = [[example["input_ids"][: answer_start(example)]] for example in ended]
        sides = {STOCK: {}, OURS: {"drafter": case.drafter}}
        case.generate([batches[-1][0][-8:]], max_new_tokens=4)  # to warm up
        case.generate(batches[-1], **sides[OURS])
        sides[UNDRAFTED] = sides[OURS] | {"draft_tokens": 0}
        for n in case.options.lookup_tokens:
            sides[f"{LOOKUP}, {n} drafts"] = {"prompt_lookup_num_tokens": n, "max_matching_ngram_size": 3}
        return rates(case, batches, sides, case.options.seconds, must_end=True) | {
            "ended": len(ended),
            "prompts": count,
        }

    return dict(case.stored(f"speed-{case.dtype}", measure))


def speed(case: Case) -> Iterator[Finding]:
    found = speeds(case)
    lookups = [side for side in found if side.startswith(LOOKUP)]
    sides = [STOCK, OURS, UNDRAFTED, *lookups]
    show(
        f"{case}, {case.dtype}: {found['ended']} of {found['prompts']} answers end. {found['answers']} of those were "
        "timed, and {} equal stock's".format(found["equal to stock's"]),
        ("side", "tokens a second", "over stock"),
        [(side, f"{found[side]:.1f}", f"{found[side] / found[STOCK]:.2f}") for side in sides],
    )
    yield Target(case.kind, "speed over stock generate", TARGETS[case.kind][0]), found[OURS] / found[STOCK]
    best = max(found[side] for side in lookups)
    yield Target(case.kind, "speed over the best prompt lookup", TARGETS[case.kind][1]), found[OURS] / best


def slow_cases(case: Case) -> Iterator[Finding]:
    own, options = [prompt.input_ids for prompt in case.test_prompts()], case.options
    other = [
        prompt.input_ids for prompt in case.test_prompts(next(kind for kind in reversed(DATA) if kind != case.kind))
    ]
    filler = list(islice(cycle(chain(*other, *own)), options.long_prompt))
    inputs = {
        "text of another kind": [[prompt] for prompt in other],
        f"a prompt of {options.long_prompt:,} tokens": [[(filler + prompt)[-len(filler) :]] for prompt in own],
        "a batch of 16": [own[start : start + 16] for start in range(0, len(own), 16)],
    }
    sides, rows = {STOCK: {}, OURS: {"drafter": case.drafter}}, []
    for number, (name, batches) in enumerate(inputs.items()):
        measure = partial(
            rates, case, batches, sides, options.seconds / 6, max_new_tokens=min(48, options.max_new_tokens)
        )
        found = case.stored(f"slow-{number}-{case.dtype}", measure)
        rows.append(
            (name, found["answers"], *(f"{x:.2f}" for x in (found[STOCK], found[OURS], found[OURS] / found[STOCK])))
        )
        yield Target(name, "speed over stock generate", 0.97), found[OURS] / found[STOCK]
    show(f"{case}, {case.dtype}: tokens a second, up to 48 an answer", ("input", "answers", *sides, "ratio"), rows)


def stage_time(case: Case) -> Iterator[Finding]:
    assert case.drafter
    stage, epoch = (json.loads((case.folder / f"{name}-seconds.json").read_bytes()) for name in ("drafter", "model"))
    show(
        f"{case}: seconds, loading included",
        ("one epoch of the fine-tune", "the drafter"),
        [(round(epoch), round(stage))],
    )
    yield Target("the drafter's stage", "time in epochs of the fine-tune", most=3), stage / epoch


def llama_cpp(case: Case) -> Iterator[Finding]:
    if not case.options.gguf_converter:
        print("\nllama.cpp is left out. Put llama-bench on the PATH, and pass --gguf_converter.")
        return

    def measure() -> float:
        file, kind = case.folder / f"{case.dtype}.gguf", {"bfloat16": "bf16", "float32": "f32"}[case.dtype]
        if not file.exists():
            subprocess.run(
                [sys.executable, case.options.gguf_converter, case.model_folder, "--outfile", file, "--outtype", kind],
                check=True,
            )
        command = ["llama-bench", "-m", file, *f"-p 0 -d 64 -n 64 -r 3 -t {torch.get_num_threads()} -o json".split()]
        return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]["avg_ts"])

    show(
        f"{case}, {case.dtype}",
        ("side", "tokens a second"),
        [("llama.cpp", f"{case.stored(f'llama-cpp-{case.dtype}', measure):.1f}")],
    )
    yield from ()
