"""How a trained head responds to true hints, and to its own guesses."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from scl_hf.core import fold, multistep
from scl_hf.lm.fast.documents import Documents, learned_tokens
from scl_hf.lm.fast.loss import TokenScores

TIMES = (1, 200, 400, 600, 800, 1000)
STEPS = (1, 2, 5)
TOKENS_AT_A_TIME = 512


@torch.no_grad()
def diagnose(model: Any, batches: Iterable[Mapping[str, Tensor]]) -> dict[str, dict[int, dict[str, float]]]:
    """NLL and token accuracy on collated batches, under teacher forcing.

    "hinted" is by the time of a hint made from the true token, so it is no measure of quality. "steps" is by the
    number of greedy denoising steps, and sees no label. A model trained without hints has only one step.
    """
    denoises = model.eval().config.denoises
    noise, sums = model.noise(), defaultdict[tuple[str, int], Tensor](lambda: torch.zeros(3, dtype=torch.float64))

    def add(kind: str, level: int, scores: TokenScores) -> None:
        sums[kind, level] += torch.tensor([scores.total.item(), scores.correct.sum().item(), len(scores.nll)])

    def guess(hidden: Tensor) -> Tensor:
        embedded: Tensor = model.embed_labels(model.project(hidden).argmax(-1))
        return embedded

    for batch in batches:
        for state, previous, targets in _labelled_positions(model, batch):
            denoise, keys = partial(model.denoise, state), fold(previous, 0)  # the keys of greedy decoding
            first = denoise(noise.start(state, keys, from_noise=model.config.start_from_noise))
            for steps in STEPS if denoises else (1,):
                *_, last = multistep(first, keys, steps, noise=noise, denoise=denoise, choose=guess)
                add("steps", steps, model.label_loss(last, targets))
            for t in TIMES if denoises else ():
                hint = noise.hint_at(model.embed_labels(targets), t, fold(keys, targets))
                add("hinted", t, model.label_loss(denoise(hint), targets))

    curves: dict[str, dict[int, dict[str, float]]] = {}
    for (kind, level), (nll, correct, count) in sums.items():
        curves.setdefault(kind, {})[level] = {"loss": (nll / count).item(), "accuracy": (correct / count).item()}
    return curves


def _labelled_positions(model: Any, batch: Mapping[str, Tensor]) -> Iterable[tuple[Tensor, ...]]:
    """The backbone's state, the token that it stands on, and the label to predict, in pieces."""
    batch = send_to_device(batch, model.device)
    real, positions = batch["attention_mask"].bool(), batch.get("position_ids")
    documents = Documents.of(real, positions)
    state, _ = model.encode(
        input_ids=documents.pack(batch["input_ids"]), **documents.backbone_arguments(model.config.text_config)
    )
    rows, columns = learned_tokens(batch["labels"], real, positions).nonzero(as_tuple=True)
    parts = (
        documents.unpack(state)[rows, columns - 1],
        batch["input_ids"][rows, columns - 1],
        batch["labels"][rows, columns],
    )
    return zip(*(part.split(TOKENS_AT_A_TIME) for part in parts), strict=True)
