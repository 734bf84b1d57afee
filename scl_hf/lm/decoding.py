"""Iterative denoising inside transformers' own sampling loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from scl_hf.compat.causal_lm import report_finishing, wrap_logits_processors
from scl_hf.core import Hint, fold, fresh_keys, multistep
from scl_hf.errors import InputError


def generate(model: Any, steps: int, from_noise: bool, *args: Any, **kwargs: Any) -> Any:
    """The `generate` of an `SCLForCausalLM`'s backbone, with `steps` predictions a token."""
    if not model.config.denoises:
        raise InputError("This model was not trained with hints, so it cannot denoise. Use denoising_steps=1.")
    if kwargs.get("assistant_model") is not None:
        raise Denoising.refusal("Assisted decoding")
    if kwargs.get("cache_implementation") == "paged":
        raise Denoising.refusal("Continuous batching")
    denoising = Denoising(model, steps, from_noise)
    stock = model.runner.with_lm_head(denoising.keep_state)
    wrap_logits_processors(stock, denoising.wrap)
    report_finishing(stock, partial(setattr, denoising, "finished"))
    return stock.generate(*args, **kwargs)


class Denoising(LogitsProcessor):
    """Refines the logits of each new token, for one call of `generate`.

    The backbone leaves its state here, so only the head runs again. Each step picks its guess as the last one
    will, after the user's processors: feeding back an argmax would make sampling collapse to greedy decoding.
    """

    state: Tensor  # [batch, d], of the last position
    process: Callable[[Tensor, Tensor], Tensor]
    sample: bool
    finished = False  # on this rank, while others go on

    def __init__(self, model: Any, steps: int, from_noise: bool) -> None:
        self.model, self.steps, self.from_noise = model, steps, from_noise

    def keep_state(self, state: Tensor) -> Tensor:
        """Stands in for `lm_head`."""
        self.state = state[:, -1]
        logits: Tensor = self.model.hint_free_logits(state)
        if self.finished:  # its processors are skipped, but the other ranks need its shards at every step
            self._refine(logits[:, -1], state.new_zeros(len(state), dtype=torch.long), lambda scores: scores, False)
        return logits

    def wrap(self, process: LogitsProcessorList, config: GenerationConfig) -> LogitsProcessorList:
        """Take over the processors that `generate` has prepared."""
        unusable = {
            "Beam search": (config.num_beams or 1) > 1,
            "Assisted decoding": config.get_generation_mode() == "assisted_generation",
            "guidance_scale": config.guidance_scale not in (None, 1),
            "Watermarking": config.watermarking_config is not None,
        }
        for name, used in unusable.items():
            if used:
                raise self.refusal(name)
        self.process, self.sample = process, bool(config.do_sample)
        return LogitsProcessorList([self])

    @staticmethod
    def refusal(name: str) -> InputError:
        return InputError(
            f"{name} cannot be combined with iterative denoising, which scores each token several times. "
            "Pass denoising_steps=1 and start_from_noise=False."
        )

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Greedy noise depends on the previous token alone, so not on the batch, the padding or the cache.
        keys = fresh_keys(len(scores), scores.device) if self.sample else fold(input_ids[:, -1:].sum(1), 0)
        return self._refine(scores, keys, partial(self.process, input_ids), self.sample)

    def _refine(self, scores: Tensor, keys: Tensor, process: Callable[[Tensor], Tensor], sample: bool) -> Tensor:
        model, keys = self.model, keys.to(scores.device)

        def denoise(hint: Hint) -> Tensor:
            return process(model.project(model.denoise(self.state, hint)).to(scores.device, torch.float32))

        def choose(scores: Tensor) -> Tensor:
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if sample else scores.argmax(-1)
            embedded: Tensor = model.embed_labels(tokens)
            return embedded

        first = denoise(model.first_hint(keys, True)) if self.from_noise else process(scores)
        *_, last = multistep(first, keys, self.steps, noise=model.noise(), denoise=denoise, choose=choose)
        return last
