"""A round of drafting beside a plain decoding step. Their ratio is the tokens that a round must gain to pay."""

import argparse
from functools import partial

import torch

from benchmarks.measuring import DEVICE, in_turns
from benchmarks.speed.inputs import located
from scl_hf.drafter import REPEATABLE_DRAFT_TOKENS, Drafter, DrafterConfig
from scl_hf.drafter.initializing import MAX_VOCABULARY
from scl_hf.lm.inference import load_for_inference
from scl_hf.text import table

PROMPT, NEW_TOKENS = 128, 48


def run(options: argparse.Namespace) -> tuple[str, bool]:
    rows = []
    for name in options.models:
        step, drafted = _seconds_a_pass(located(name, None, options.scratch), min(3, options.steps))
        rows.append([name, f"{1000 * step:.1f}", f"{1000 * drafted:.1f}", f"{drafted / step:.2f}"])
    text = (
        f"One sequence gets {NEW_TOKENS} greedy tokens after a prompt of {PROMPT}. A round drafts and verifies "
        f"{REPEATABLE_DRAFT_TOKENS} tokens. Drafting pays where a round gains more tokens than the last column."
    )
    return f"{text}\n\n{table(('shape', 'plain step, ms', 'draft round, ms', 'round over step'), rows)}", True


def _seconds_a_pass(folder: str, repeats: int) -> list[float]:
    model, _ = load_for_inference(folder)
    known = min(MAX_VOCABULARY, model.config.vocab_size)
    drafter = Drafter(DrafterConfig.for_backbone(model.config, draft_vocab_size=known)).eval()
    drafter.head.unembedding.normal_(std=0.02)
    prompt = torch.randint(1, known, (1, PROMPT), device=DEVICE)
    stock = {"input_ids": prompt, "max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    sides = {
        "step": partial(model.backbone.generate, **stock),
        "round": partial(model.generate, **stock, drafter=drafter, draft_tokens=REPEATABLE_DRAFT_TOKENS),
    }
    seconds, passes = in_turns(sides, repeats), []
    with model.lm_head.register_forward_hook(lambda _, inputs, logits: passes.append(logits.shape[1])):
        sides["round"]()
    assert max(passes) > 1, "nothing was drafted"
    return [seconds["step"] / NEW_TOKENS, seconds["round"] / len(passes)]
