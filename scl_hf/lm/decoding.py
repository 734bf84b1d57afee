"""Iterative denoising inside transformers' own sampling loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from scl_hf.compat.causal_lm import wrap_logits_processors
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
    return stock.generate(*args, **kwargs)


class Denoising(LogitsProcessor):
    """Refines the logits of each new token, for one call of `generate`.

    The backbone leaves its state here, so only the head runs again. Each step picks its guess as the last one
    will, after the user's processors: feeding back an argmax would make sampling collapse to greedy decoding.
    """

    state: Tensor  # [batch, d], of the last position
    process: Callable[[Tensor, Tensor], Tensor]
    sample: bool

    def __init__(self, model: Any, steps: int, from_noise: bool) -> None:
        self.model, self.steps, self.from_noise = model, steps, from_noise

    def keep_state(self, state: Tensor) -> Tensor:
        """Stands in for `lm_head`."""
        self.state = state[:, -1]
        logits: Tensor = self.model.hint_free_logits(state)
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
        model, state, noise = self.model, self.state, self.model.noise()
        # Greedy noise depends on the previous token alone, so not on the batch, the padding or the cache.
        keys = fresh_keys(len(state), state.device) if self.sample else fold(input_ids[:, -1:].sum(1), 0)
        keys = keys.to(state.device)

        def denoise(hint: Hint) -> Tensor:
            logits = model.project(model.denoise(state, hint))
            return self.process(input_ids, logits.to(scores.device, torch.float32))

        def choose(scores: Tensor) -> Tensor:
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self.sample else scores.argmax(-1)
            embedded: Tensor = model.embed_labels(tokens.to(state.device))
            return embedded

        first = denoise(model.first_hint(keys, True)) if self.from_noise else self.process(input_ids, scores)
        *_, last = multistep(first, keys, self.steps, noise=noise, denoise=denoise, choose=choose)
        return last
