"""Answer a prompt, or chat in the terminal."""

import argparse
import os
import re
import sys
from typing import Any, get_args

import torch
from transformers import TextStreamer, set_seed

from scl_hf.core import check_denoising_steps
from scl_hf.drafter import REPEATABLE_DRAFT_TOKENS, Drafter
from scl_hf.errors import InputError
from scl_hf.training.hardware import FloatType


class _Terminal(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text), stream_end)  # no escape codes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or hub id: an SCL model, an adapter or a plain model")
    parser.add_argument("--prompt", help="without it, each line that you type is a turn of one chat")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--tools", help="JSON or a JSON file: the tools to offer. In a chat, type each call's result")
    parser.add_argument("--denoising_steps", type=int, help="default: the model's")
    parser.add_argument("--max_new_tokens", type=int, default=512, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top_p", type=float, default=1.0, help="default: %(default)s")
    parser.add_argument("--repetition_penalty", type=float, default=1.0, help="default: %(default)s")
    parser.add_argument("--seed", type=int, help="makes the answer repeatable")
    parser.add_argument(
        "--drafter", default="true", help="false, or a drafter's folder or hub id; default: the model's"
    )
    parser.add_argument("--dtype", choices=get_args(FloatType), help="default: bfloat16 where it is fast, else float32")


def run(arguments: argparse.Namespace) -> None:
    from scl_hf.lm.chat import answer, as_text
    from scl_hf.lm.inference import load_for_inference
    from scl_hf.training.checkpoints import locate

    settings, tools = _settings(arguments), _tools(arguments.tools)
    model, tokenizer = load_for_inference(arguments.model, arguments.dtype)
    if arguments.seed is not None:
        set_seed(arguments.seed)
        settings["draft_tokens"] = REPEATABLE_DRAFT_TOKENS
    switch = {"true": True, "false": False}.get(arguments.drafter.lower())
    settings["drafter"] = Drafter.from_pretrained(locate(arguments.drafter)) if switch is None else switch
    messages: list[dict[str, Any]] = [{"role": "system", "content": arguments.system}] if arguments.system else []
    calls: list[dict[str, Any]] = []  # those that wait for their result

    @torch.inference_mode()
    def reply(prompt: str) -> None:
        streamer = _Terminal(tokenizer, skip_prompt=True, skip_special_tokens=True)
        if not calls:
            messages.append({"role": "user", "content": prompt})
        else:
            call = calls.pop(0)
            messages.append({"role": "tool", "content": prompt, "name": call["function"]["name"]})
        if not calls:
            # A call can be read only once it is whole, so with tools nothing streams.
            messages.append(
                answer(model, tokenizer, messages, tools=tools, streamer=None if tools else streamer, **settings)
            )
            calls.extend(messages[-1].get("tool_calls", []))
            if tools:
                streamer.on_finalized_text(as_text(messages[-1]), stream_end=True)

    if arguments.prompt is not None:
        reply(arguments.prompt)
        return
    print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            line = input(("result> " if calls else "> ") if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            reply(line)


def _tools(given: str | None) -> list[dict[str, Any]] | None:
    from scl_hf.data.json_reader import read_json
    from scl_hf.lm.data.tools import read_tools

    if given is None:
        return None
    try:
        found = (
            given
            if given.lstrip().startswith(("[", "{"))
            else [tool for _, tool in read_json(os.path.expanduser(given))]
        )
        tools = read_tools(found)
    except InputError as error:
        raise InputError(f"--tools: {error}") from None
    if not tools or not all(isinstance(tool["function"], dict) and tool["function"].get("name") for tool in tools):
        raise InputError('--tools: give a list of tools, each with a name, as in [{"name": "f", "parameters": {}}].')
    return tools


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    check_denoising_steps(arguments.denoising_steps)
    limits = {
        "--max_new_tokens must be 1 or more": arguments.max_new_tokens >= 1,
        "--temperature must be 0 or more": arguments.temperature >= 0,
        "--top_p must be above 0 and at most 1": 0 < arguments.top_p <= 1,
        "--top_p applies to sampling, so it needs a --temperature": arguments.top_p == 1 or arguments.temperature > 0,
        "--repetition_penalty must be above 0": arguments.repetition_penalty > 0,
    }
    for message, holds in limits.items():
        if not holds:
            raise InputError(f"{message}.")
    names = ["denoising_steps", "max_new_tokens", "repetition_penalty"]
    names += ["temperature", "top_p"] if arguments.temperature else []
    return {"do_sample": arguments.temperature > 0} | {name: getattr(arguments, name) for name in names}
