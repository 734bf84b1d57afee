"""`scl generate` beside the backbone's stock `generate`, and five denoising steps beside one."""

import argparse
import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, GenerationConfig

from benchmarks.measuring import DEVICE, Finding, Target, alone, in_turns, peak_mib, seconds, show
from benchmarks.speed.inputs import SHIPPED_ROWS, located, shape
from scl_hf import SCLConfig, SCLForCausalLM
from scl_hf.cli.main import main
from scl_hf.lm import inference
from scl_hf.lm.decoding import Denoising
from scl_hf.lm.fast.loss import LogitTransform

PROMPTS = (16, 512)  # tokens
STOCK, COMMAND, PYTHON, FIVE = "stock generate", "scl generate", "SCLForCausalLM.generate", "the same, five steps"
FIVE_STEPS = "five denoising steps"


def run(options: argparse.Namespace) -> Iterator[Finding]:
    for name in options.models:
        model, folder = located(name, options.data_dir, options.scratch), options.scratch / "generation"
        alone(_save_with_head, model, folder)
        times, compiling, peak = alone(_time, model, folder, options.new_tokens, 2 * options.steps, options.compile)
        show(
            f"{name}: seconds for {options.new_tokens} greedy tokens; peak {peak:.0f} MiB with both models{compiling}",
            ("side", *(f"{words} {count}" for count in PROMPTS for words in ("prompt of", "over stock,"))),
            [
                (side, *(f"{x:.2f}" for each in times for x in (each[side], each[side] / each[STOCK])))
                for side in times[0]
            ],
        )
        for each in times:
            for side in (COMMAND, PYTHON):
                yield Target("generation, one step", "time over stock generate", most=1.03), each[side] / each[STOCK]
            if name == "llama-2-7b":
                yield Target(FIVE_STEPS, "time over one step at 7B", most=1.15), each[FIVE] / each[PYTHON]
    (one, _), (five, runs) = operations(1), operations(5)
    yield Target(FIVE_STEPS, "backbone passes a token", most=1), runs
    yield Target(FIVE_STEPS, "operations over one step at 7B", most=1.15), five / one


def _save_with_head(name: str, folder: Path) -> None:
    """In the type that `scl train` saves."""
    large = sum(file.stat().st_size for file in Path(name).glob("*.safetensors")) > 8e9
    model = SCLForCausalLM.from_backbone(name, dtype=torch.bfloat16 if large else torch.float32)
    torch.nn.init.normal_(model.scl_head.down, std=0.01)
    model.generation_config.eos_token_id = None  # so that every side writes equally many tokens
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def _time(name: str, folder: Path, new: int, repeats: int, compile: bool) -> tuple[list[dict[str, float]], str, float]:
    stock = AutoModelForCausalLM.from_pretrained(name, device_map={"": DEVICE})
    model, tokenizer = inference.load_for_inference(str(folder))
    tokenizer.chat_template = None
    text = tokenizer(SHIPPED_ROWS.read_text(encoding="utf-8")[:9000])["input_ids"]
    compiled = CompileConfig(fullgraph=True, mode="default" if DEVICE.type == "cpu" else "reduce-overhead")
    compiled._compile_all_devices = True
    static = {"cache_implementation": "static", "max_cache_len": max(PROMPTS) + new}

    def generate(of: Any, prompt: list[int], **settings: Any) -> None:
        ids = torch.tensor([prompt], device=DEVICE)
        output = of.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, eos_token_id=None, **settings
        )
        assert output.shape[1] == len(prompt) + new

    def command(prompt: list[int]) -> None:
        """Loading counts as start-up."""
        with (
            patch.object(inference, "load_for_inference", return_value=(model, tokenizer)),
            redirect_stdout(io.StringIO()),
        ):
            main(["generate", str(folder), "--prompt", tokenizer.decode(prompt), f"--max_new_tokens={new}"])

    def sides(prompt: list[int]) -> dict[str, Callable[[], None]]:
        ours = partial(generate, model, prompt)
        return {
            STOCK: partial(generate, stock, prompt, do_sample=False),
            COMMAND: partial(command, prompt),
            PYTHON: ours,
            FIVE: partial(ours, denoising_steps=5),
            "one step, static cache": partial(ours, **static, disable_compile=True),
        } | ({"compiled": partial(ours, **static, compile_config=compiled)} if compile else {})

    compiling = f"; compiling takes {seconds(sides(text[:4])['compiled']):.0f} s" if compile else ""
    return [in_turns(sides(text[:count]), repeats) for count in PROMPTS], compiling, peak_mib()


@torch.no_grad()
def operations(steps: int) -> tuple[int, int]:
    """FLOP for one token at Llama-2-7B's shape, and the backbone's passes. Context would make the ratio smaller."""
    with torch.device("meta"):
        model = SCLForCausalLM(SCLConfig(text_config=shape("llama-2-7b"))).eval()
        token, passes = torch.zeros(1, 1, dtype=torch.long), []
    model.runner.transform = LogitTransform()  # its check needs values
    model.model.register_forward_hook(lambda *_: passes.append(1))
    denoising = Denoising(model, steps, from_noise=False)
    denoising.wrap(lambda _, scores: scores, GenerationConfig())
    with FlopCounterMode(display=False) as counter:
        denoising(token, model.runner.with_lm_head(denoising.keep_state)(token, use_cache=True).logits[:, -1])
    return counter.get_total_flops(), len(passes)
