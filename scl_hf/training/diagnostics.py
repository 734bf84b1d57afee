"""How a trained `SCLModel` responds to true hints, and to its own guesses."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from scl_hf.training.meter import Meter, mean_losses
from scl_hf.training.model import IGNORE, SCLModel

TIMES = (1, 200, 400, 600, 800, 1000)
STEPS = (1, 2, 5)

Curves = dict[str, dict[int, dict[str, float]]]
"""Under "hinted", metrics by the time of a hint made from the true label, which are no measure of quality. Under
"steps", metrics by the number of denoising steps, which see no label."""


@torch.no_grad()
def diagnose(
    model: SCLModel,
    batches: Iterable[Mapping[str, Tensor]],
    metrics: Callable[[Mapping[str, Tensor]], dict[str, float]],
) -> Curves:
    denoises, meters = model.eval().config.objective == "scl", defaultdict[tuple[str, int], Meter](Meter)
    for number, batch in enumerate(batches):
        labels = batch["labels"]
        features = model.encode(**{name: value for name, value in batch.items() if name != "labels"})
        keys = torch.arange(len(labels), device=labels.device) + (number << 32)
        for kind, levels in {"steps": STEPS, "hinted": TIMES}.items() if denoises else [("steps", (1,))]:
            for level in levels:
                if kind == "steps":
                    *_, prediction = model.predict_steps(features, level)
                else:
                    prediction = model.denoise(features, model.noise().hint_at(labels, level, keys))
                losses = {"label_loss": model.label_loss(prediction, labels), "items": labels != IGNORE}
                totals = {name: value.reshape(len(labels), -1).sum(1) for name, value in losses.items()}
                meters[kind, level].add(totals | model.scores(prediction, labels))

    curves: Curves = {}
    for (kind, level), meter in meters.items():
        curves.setdefault(kind, {})[level] = {"loss": mean_losses(meter.sums)["label_loss"], **metrics(meter.sums)}
    return curves
