"""A fine-tuned model, its data and its drafter. Whatever takes long is stored, so that a second run goes on."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import BF16, DEVICE, now
from scl_hf import Drafter, DrafterTrainingArguments
from scl_hf.cli.main import main
from scl_hf.drafter.teacher import Example
from scl_hf.lm.backbone import stop_tokens
from scl_hf.lm.batch_generation import generate_all
from scl_hf.lm.data import Prompt, PromptEncoder
from scl_hf.lm.drafting.examples import example
from scl_hf.lm.inference import load_for_inference

# The file, and its examples for training and for testing. Settings were chosen on those between the two.
DATA = {
    "gsm8k": ("instruct/alpaca/gsm8k.jsonl", slice(800), slice(7000, None)),
    "tools": ("instruct/formats/sharegpt_toolcall.json", slice(110), slice(110, None)),
    "instructions": ("instruct/alpaca/stanford_alpaca_sample.jsonl", slice(1200), slice(1400, None)),
}
FINE_TUNE = ["--objective=supervised", "--learning_rate=2e-4", "--eval_size=0"]
FINE_TUNE += ["--max_train_samples=null", "--max_length=2048", "--eval_on_start=false", "--train_drafter=false"]
SAMPLED_PROMPTS = 48
clock = time.process_time if DEVICE.type == "cpu" else now  # other processes do not count


def read_examples(options: argparse.Namespace, kind: str, test: bool) -> list[dict[str, Any]]:
    file, *parts = DATA[kind]
    text = Path(options.data_dir, file).read_text(encoding="utf-8")
    examples = list(map(json.loads, text.strip().split("\n"))) if file.endswith("l") else json.loads(text)
    if kind == "tools":
        examples = [chat for chat in examples if any(turn["from"] == "function_call" for turn in chat["conversations"])]
    return list(examples[parts[test]])


@dataclass
class Case:
    options: argparse.Namespace
    base: str
    kind: str
    max_examples: str | None = None

    def __str__(self) -> str:
        return f"{Path(self.base).name}, {self.kind}"

    @cached_property
    def folder(self) -> Path:
        folder = Path(self.options.output_dir, f"{Path(self.base).name}-{self.kind}")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def stored(self, name: str, compute: Callable[[], Any]) -> Any:
        path = self.folder / f"{name}.json"
        if not path.exists():
            path.with_suffix(".part").write_text(json.dumps(compute()))
            path.with_suffix(".part").replace(path)
        return json.loads(path.read_bytes())

    def train_examples(self, name: str = "drafter") -> list[dict[str, Any]]:
        limit = int(self.max_examples) if self.max_examples else None
        examples = read_examples(self.options, self.kind, False)[:limit]
        return list(
            self.stored(f"{name}-data", lambda: examples[: self.options.examples if name == "drafter" else None])
        )

    def _train(self, name: str, recipe: str, model: str, *words: str) -> str:
        def train() -> float:
            self.train_examples(name)
            inputs = ["--model_name_or_path", model, "--dataset_name", str(self.folder / f"{name}-data.json")]
            start = clock()
            main(["train", recipe, *inputs, "--output_dir", str(self.folder / name), *words])
            return clock() - start

        if not (self.folder / name / "all_results.json").exists():
            self.stored(f"{name}-seconds", train)
        return str(self.folder / name)

    @cached_property
    def model_folder(self) -> str:
        batch_size = f"--per_device_train_batch_size={self.options.batch_size}"
        return self._train("model", "smollm2-135m-alpaca", self.base, *FINE_TUNE, batch_size)

    @cached_property
    def drafter(self) -> Drafter:
        words = [f"--{key}={value}" for key, value in self.options.drafter_kwargs.items()]
        return Drafter.from_pretrained(self._train("drafter", "drafter", self.model_folder, *words))

    def arguments(self, name: str, **keys: Any) -> DrafterTrainingArguments:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
        return DrafterTrainingArguments(str(self.folder / name), **quiet | self.options.drafter_kwargs | keys)

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        return load_for_inference(self.model_folder, self.dtype)

    @property
    def dtype(self) -> str:
        return str(self.options.dtype or ("bfloat16" if BF16 else "float32"))

    def test_prompts(self, kind: str | None = None) -> list[Prompt]:
        """Of the tool chats, the turns that call a tool."""
        encoder, kind, prompts = PromptEncoder(self.loaded[1]), kind or self.kind, list[Prompt]()
        for row in read_examples(self.options, kind, True):
            answered = [prompt for prompt in encoder.read(row) if prompt.reference]
            prompts += [prompt for prompt in answered if kind != "tools" or "tool_calls" in prompt.reference]
            if len(prompts) >= self.options.prompts:
                break
        return prompts[: self.options.prompts]

    def generate(self, prompts: list[list[int]], **settings: Any) -> list[list[int]]:
        """Through `SCLForCausalLM.generate`, which without a drafter is the stock model's."""
        model, tokenizer = self.loaded
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(DEVICE)
        settings = {"max_new_tokens": self.options.max_new_tokens, "do_sample": False, "drafter": False} | settings
        stops = stop_tokens(model.generation_config)
        answers = model.generate(**batch, **settings)[:, batch["input_ids"].shape[1] :].tolist()
        return [a[: next((at + 1 for at, token in enumerate(a) if token in stops), None)] for a in answers]

    def ended_answers(self, temperature: float = 0) -> tuple[list[Example], int]:
        """The test answers that end by themselves, and the number of prompts."""
        model, prompts = self.loaded[0], [prompt.input_ids for prompt in self.test_prompts()]

        def answer() -> list[list[int]]:
            if not temperature:
                return [tokens for _, tokens in sorted(generate_all(model, prompts, self.options.max_new_tokens))]
            torch.manual_seed(0)
            batches = (prompts[start : start + 16] for start in range(0, min(len(prompts), SAMPLED_PROMPTS), 16))
            sampling = {"do_sample": True, "temperature": temperature, "top_k": 0}
            return [tokens for batch in batches for tokens in self.generate(batch, **sampling)]

        pairs = list(zip(prompts, self.stored(f"answers-{temperature}", answer), strict=False))
        return [example(*pair) for pair in pairs if pair[1][-1] in stop_tokens(model.generation_config)], len(pairs)
