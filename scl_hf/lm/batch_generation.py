"""Greedy answers to many prompts: what `generate` gives for each alone, with as little work as the model allows."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import StoppingCriteria, StoppingCriteriaList

from scl_hf.compat.prepacked_linear import prepacked_linear
from scl_hf.drafter import REPEATABLE_DRAFT_TOKENS, max_drafted_sequences
from scl_hf.lm.backbone import stop_tokens
from scl_hf.lm.batching import similar_lengths
from scl_hf.lm.fast.attention import runs_per_document
from scl_hf.lm.fast.slots import SlotCache

BATCH_SIZE = 256
PREFILL_TOKENS = 1024  # a pass takes in no more prompts once it has so many of their tokens
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}
# The settings of a generation config that change a greedy choice, besides those in `GREEDY`.
_CONSTRAINTS = """bad_words_ids begin_suppress_tokens exponential_decay_length_penalty forced_bos_token_id
forced_eos_token_id guidance_scale min_length min_new_tokens no_repeat_ngram_size sequence_bias suppress_tokens
watermarking_config""".split()  # noqa: SIM905

Answers = Iterator[tuple[int, list[int]]]


@dataclass
class _Sequence:
    index: int
    tokens: list[int]
    prompt_length: int
    max_length: int

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]


def context_length(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


@torch.no_grad()
def generate_all(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    batch_size: int | None = None,
    *,
    denoising_steps: int | None = None,
    is_over: Callable[[list[int]], bool] | None = None,
) -> Answers:
    """Yield each prompt's index and its new tokens, with the stop token if there is one, as soon as they are known.

    Args:
        model: an `SCLForCausalLM`, or a PEFT model around one.
        prompts: each is shorter than the model's context, where its answer ends at the latest.
        batch_size: at most so many sequences at a time, and fewer if their cache would not fit in memory.
        is_over: says, from an answer's tokens so far, that it needs no more.
    """
    generator = _Generator(model, batch_size or BATCH_SIZE, denoising_steps, is_over)
    limit = context_length(model)
    sequences = [_Sequence(i, list(p), len(p), min(len(p) + max_new_tokens, limit)) for i, p in enumerate(prompts)]
    # LongRoPE picks its frequencies by the longest sequence in a batch, so those that reach its switch run alone.
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings", 0) if "longrope" in str(rope) else limit
    for sequence in sequences:
        if sequence.max_length > switch:
            yield from generator.padded([sequence])
    if sequences := [sequence for sequence in sequences if sequence.max_length <= switch]:
        drafts = generator.drafts_for(len(sequences))
        uses_slots = generator.can_use_slots() and not drafts
        with nullcontext() if drafts else prepacked_linear(model):  # drafting makes its own copies
            yield from generator.continuous(sequences) if uses_slots else generator.in_batches(sequences)


class _Generator:
    def __init__(
        self, model: Any, batch_size: int, steps: int | None, is_over: Callable[[list[int]], bool] | None
    ) -> None:
        self.model = model.get_base_model() if isinstance(model, PeftModel) else model
        self.batch_size, self.steps, self.is_over = batch_size, steps or self.model.config.denoising_steps, is_over
        self.stops = set(stop_tokens(self.model.generation_config))

    def can_use_slots(self) -> bool:
        model = self.model
        return (
            self.steps == 1
            and not model.config.start_from_noise
            and not any(getattr(model.generation_config, name, None) for name in _CONSTRAINTS)
            and runs_per_document(model.config.get_text_config())
            and model.runner.packing_obstacle is None
        )

    def drafts_for(self, count: int) -> bool:
        """Whether `generate` would use the model's drafter, which pays only while the batch is small."""
        has_drafter = getattr(self.model, "drafter", None) is not None
        return has_drafter and min(count, self.batch_size) <= max_drafted_sequences(self.model.device)

    def is_finished(self, sequence: _Sequence) -> bool:
        tokens = sequence.tokens
        ended = len(tokens) >= sequence.max_length or tokens[-1] in self.stops
        return ended or (self.is_over is not None and self.is_over(sequence.answer))

    def continuous(self, sequences: list[_Sequence]) -> Answers:
        """Each finished sequence gives its slot to the next. The longest come first, as in `similar_lengths`."""
        waiting = sorted(sequences, key=lambda sequence: sequence.prompt_length)
        cache, memory = SlotCache(self.model.served_model()), _cache_memory(self.model.device)
        slots: dict[int, _Sequence] = {}
        while waiting or slots:
            if not waiting and len(slots) == 1 and self.drafts_for(1):  # worth running its tokens again
                yield from self.padded(list(slots.values()))
                return
            coming = [*slots.values(), *waiting[-1:]]
            longest = max(sequence.max_length for sequence in coming)
            # The first pass, of one sequence, shows what a token takes.
            fitting = memory // (cache.bytes_per_token * longest) if cache.bytes_per_token else 1
            size = min(self.batch_size, max(1, fitting), len(slots) + len(waiting))
            for slot in sorted(slots, reverse=True):  # no gap may remain that this pass does not fill
                if slot >= len(slots) + bool(waiting and len(slots) < size) and (gap := _gap(slots)) < slot:
                    cache.move(slot, gap)
                    slots[gap] = slots.pop(slot)
            cache.reserve(size, max(len(sequence.tokens) for sequence in coming), size, longest)
            new_tokens = 0
            while waiting and len(slots) < size and new_tokens < PREFILL_TOKENS:
                slots[gap := _gap(slots)] = waiting.pop()
                new_tokens += cache.admit(gap, slots[gap].tokens)

            running = [slots[slot] for slot in range(len(slots))]
            chosen = cache.next_logits([sequence.tokens for sequence in running]).argmax(-1).tolist()
            for slot, (sequence, token) in enumerate(zip(running, chosen, strict=True)):
                sequence.tokens.append(token)
                if self.is_finished(sequence):
                    yield slots.pop(slot).index, sequence.answer

    def in_batches(self, sequences: list[_Sequence]) -> Answers:
        padding = sys.maxsize if len(sequences) > 1 and self._ignores_padding(sequences[0].tokens[:4]) else 0
        # One that the end of the context cuts short would be dragged past it by the others.
        room = max(sequence.max_length - sequence.prompt_length for sequence in sequences)
        roomy = [sequence for sequence in sequences if sequence.max_length - sequence.prompt_length == room]
        for sequence in sequences:
            if sequence.max_length - sequence.prompt_length < room:
                yield from self.padded([sequence])
        for batch in similar_lengths([sequence.max_length for sequence in roomy], self.batch_size, padding):
            yield from self.padded([roomy[index] for index in batch])

    def padded(self, batch: list[_Sequence]) -> Answers:
        """Through the model's own `generate`."""
        inputs = _left_padded([sequence.tokens for sequence in batch], self.model.device)
        width, room = inputs["input_ids"].shape[1], batch[0].max_length - len(batch[0].tokens)
        criteria = {} if self.is_over is None else {"stopping_criteria": _stopping(self.is_over, batch, width)}
        output = self._generate(**inputs, **criteria, max_new_tokens=room)
        for sequence, tokens in zip(batch, output[:, width:].tolist(), strict=True):
            for token in tokens:
                sequence.tokens.append(token)
                if self.is_finished(sequence):
                    break
            yield sequence.index, sequence.answer

    def _generate(self, **arguments: Any) -> Any:
        fixed = {"pad_token_id": min(self.stops, default=0), "draft_tokens": REPEATABLE_DRAFT_TOKENS}
        fixed["return_dict_in_generate"] = "output_logits" in arguments  # which would rule out drafting a batch
        return self.model.generate(**GREEDY, **fixed, **arguments, denoising_steps=self.steps)

    def _ignores_padding(self, tokens: list[int]) -> bool:
        """Some recurrent layers read it whatever the mask says."""
        plain, padded = (
            self._generate(**_left_padded(rows, self.model.device), max_new_tokens=1, output_logits=True).logits[0][0]
            for rows in ([tokens], [tokens, tokens * 4])
        )
        return bool((plain - padded).norm() <= (1e-4 if self.model.dtype.itemsize >= 4 else 0.05) * plain.norm())


def _gap(slots: dict[int, _Sequence]) -> int:
    return next(slot for slot in range(len(slots) + 1) if slot not in slots)


def _left_padded(sequences: Sequence[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
    padded = pad_sequence([torch.tensor(tokens) for tokens in sequences], True, -1, "left").to(device)
    return {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}


def _stopping(is_over: Callable[[list[int]], bool], batch: list[_Sequence], start: int) -> StoppingCriteriaList:
    class Over(StoppingCriteria):
        def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
            answers = zip(batch, input_ids[:, start:].tolist(), strict=True)
            return torch.tensor([is_over(sequence.answer + new) for sequence, new in answers], device=input_ids.device)

    return StoppingCriteriaList([Over()])


def _cache_memory(device: torch.device) -> int:
    """The bytes that keys and values may take."""
    if device.type in ("cpu", "mps"):
        return int(psutil.virtual_memory().available) // 4
    return int(torch.accelerator.get_memory_info(device)[0]) // 2
