"""Tune a small chat model on tool calls, then score it with the training prompt and through `transformers serve`.

    python benchmarks/tool_calls.py FOLDER [--steps data train score]

The requests are drawn from model-written patterns, and no two are alike. A call is right if its name and all its
arguments are. The server needs fastapi, uvicorn and openai.
"""

import argparse
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"test": 20, "validation": 40, "train": 400, "more": 1_000}
MAX_NEW_TOKENS = 64

VALUES: dict[str, list[Any]] = {
    "city": ["Oslo", "Cork", "Lima", "Kyoto", "Porto", "Accra", "Quito", "Perth", "Turin", "Hanoi", "Leeds", "Dakar"],
    "day": ["today", "tomorrow", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "minutes": list(range(2, 60)),
    "label": ["tea", "pasta", "laundry", "bread", "yoga", "rice", "homework", "eggs"],
    "room": ["hall", "kitchen", "study", "garage", "attic", "bedroom", "cellar", "nursery"],
    "percent": list(range(5, 101, 5)),
}
# For each tool: what it does, its arguments, and ways to ask for it.
REQUESTS = {
    "get_weather": (
        "The forecast.",
        ["city", "day"],
        [
            "What is the weather in {city} {day}?",
            "Will it rain in {city} {day}?",
            "Forecast for {city}, {day}, please.",
            "Do I need a coat in {city} {day}?",
            "I fly to {city} {day}. How warm will it be?",
        ],
    ),
    "set_timer": (
        "Start a timer.",
        ["minutes", "label"],
        [
            "Set a {label} timer for {minutes} minutes.",
            "Remind me of the {label} in {minutes} minutes.",
            "Count down {minutes} minutes for my {label}.",
            "The {label} needs {minutes} minutes. Time it.",
        ],
    ),
    "dim_lights": (
        "Dim the lights.",
        ["room", "percent"],
        [
            "Dim the {room} to {percent} percent.",
            "Put the {room} lights at {percent}%.",
            "I want {percent}% brightness in the {room}.",
            "It is too bright in the {room}. Try {percent} percent.",
        ],
    ),
}


def tool(name: str) -> dict[str, Any]:
    description, keys, _ = REQUESTS[name]
    properties = {key: {"type": "integer" if isinstance(VALUES[key][0], int) else "string"} for key in keys}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def write_data(folder: Path) -> None:
    draw = random.Random(0)
    calls: dict[str, dict[str, Any]] = {}
    while len(calls) < sum(SIZES.values()):
        name = draw.choice(list(REQUESTS))
        _, keys, patterns = REQUESTS[name]
        arguments = {key: draw.choice(VALUES[key]) for key in keys}
        calls[draw.choice(patterns).format(**arguments)] = {"name": name, "arguments": arguments}
    remaining = list(calls.items())
    draw.shuffle(remaining)
    for split, size in SIZES.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for request, call in (remaining.pop() for _ in range(size)):
                answer = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
                messages = [{"role": "user", "content": request}, answer]
                print(json.dumps({"messages": messages, "tools": list(map(tool, REQUESTS))}), file=file)


def train(folder: Path) -> None:
    recipe = {
        "model_name_or_path": MODEL,
        "dataset_name": str(folder / "train.jsonl"),
        "eval_size": 0,
        "objective": "supervised",
        "use_peft": True,
        "learning_rate": 0.001,
        "warmup_steps": 3,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 8,
        "logging_steps": 5,
        "save_strategy": "no",
        "output_dir": str(folder / "run"),
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    for command in (["train", folder / "recipe.yaml"], ["export", folder / "run", folder / "model"]):
        subprocess.run([sys.executable, "-m", "scl_hf", *command], check=True)


def calls_with_the_training_prompt(folder: Path, examples: list[dict[str, Any]]) -> Iterator[tuple[int, list[Any]]]:
    """The prompt is the unlabelled start of the example, as training prepares it from the original tokenizer."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from scl_hf.lm.data import TextOptions, choose_format, tokenize

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    choose_format(tokenizer, examples, TextOptions())
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    for example in tokenize(examples, tokenizer, TextOptions()):
        length = example["labels"].count(-100)
        prompt = torch.tensor([example["input_ids"][:length]])
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=MAX_NEW_TOKENS)
        text = tokenizer.decode(output[0, length:], skip_special_tokens=True)
        try:
            yield length, [json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>"))]
        except ValueError:
            yield length, []


@contextmanager
def served(model: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--dtype", "float32"]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def calls_from_the_server(folder: Path, examples: list[dict[str, Any]]) -> Iterator[tuple[int, list[Any]]]:
    from openai import OpenAI

    with served(folder / "model") as address:
        client = OpenAI(base_url=address, api_key="none")
        for example in examples:
            request = {"messages": example["messages"][:-1], "tools": example["tools"], "max_tokens": MAX_NEW_TOKENS}
            reply = client.chat.completions.create(model=str(folder / "model"), temperature=0, **request)
            functions = [call.function for call in reply.choices[0].message.tool_calls or []]
            yield reply.usage.prompt_tokens, [{"name": f.name, "arguments": json.loads(f.arguments)} for f in functions]


def score(folder: Path) -> None:
    examples = list(map(json.loads, (folder / "test.jsonl").read_text().splitlines()))
    expected = [[call["function"] for call in example["messages"][-1]["tool_calls"]] for example in examples]
    trained, server = (list(way(folder, examples)) for way in (calls_with_the_training_prompt, calls_from_the_server))
    for name, results in (("the training prompt", trained), ("transformers serve", server)):
        right = sum(calls == reference for (_, calls), reference in zip(results, expected, strict=True))
        print(f"{name}: {right} of {len(examples)} right")
    print(f"same prompt length and calls: {sum(one == other for one, other in zip(trained, server, strict=True))}")


def main() -> None:
    steps = {"data": write_data, "train": train, "score": score}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", nargs="+", choices=steps, default=list(steps))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for step in args.steps:
        steps[step](args.folder.resolve())


if __name__ == "__main__":
    main()
