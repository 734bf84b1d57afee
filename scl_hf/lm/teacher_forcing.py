"""The labelled tokens of a batch, ready to be denoised under teacher forcing."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from scl_hf.core import fold, multistep
from scl_hf.lm.fast.packing import PackedBatch
from scl_hf.training.model import DiagnosticCase, Totals

TOKENS_AT_A_TIME = 512


def token_cases(model: Any, batch: Mapping[str, Tensor]) -> Iterator[DiagnosticCase]:
    return (_case(model, *part) for part in _labelled_positions(model, batch))


def _case(model: Any, state: Tensor, previous: Tensor, targets: Tensor) -> DiagnosticCase:
    noise, denoise, keys = model.noise(), partial(model.denoise, state), fold(previous, 0)  # as in greedy decoding
    first = denoise(model.first_hint(keys, True) if model.config.denoises and model.config.start_from_noise else None)

    def guess(hidden: Tensor) -> Tensor:
        embedded: Tensor = model.embed_labels(model.project(hidden).argmax(-1))
        return embedded

    def totals(hidden: Tensor) -> Totals:
        scores, ones = model.label_loss(hidden, targets), torch.ones_like(targets)
        return {"label_loss": scores.nll, "correct": scores.correct, "num_labels": ones, "num_unhinted_tokens": ones}

    return DiagnosticCase(
        lambda steps: list(multistep(first, keys, steps, noise=noise, denoise=denoise, choose=guess))[-1],
        lambda t: denoise(noise.hint_at(model.embed_labels(targets), t, fold(keys, targets))),
        totals,
    )


def _labelled_positions(model: Any, batch: Mapping[str, Tensor]) -> Iterable[tuple[Tensor, ...]]:
    """The backbone's state, the token that it stands on, and the label to predict, in pieces."""
    batch = send_to_device(batch, model.device)
    ids, labels, positions = batch["input_ids"], batch["labels"], batch.get("position_ids")
    packed = PackedBatch.of(batch["attention_mask"], positions, labels, ids).to(model.device)
    states = model.runner.encode(packed, "input_ids", ids, positions is not None).states
    parts = states.of(packed.predictors), ids.flatten()[packed.label_index - 1], labels.flatten()[packed.label_index]
    return zip(*(part.split(TOKENS_AT_A_TIME) for part in parts), strict=True)
