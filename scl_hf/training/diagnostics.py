"""How a trained model responds to true hints, and to its own guesses."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from scl_hf.training.config import SCLModelConfig
from scl_hf.training.meter import Meter, mean_losses

TIMES = (1, 200, 400, 600, 800, 1000)
STEPS = (1, 2, 5)

Curves = dict[str, dict[int, dict[str, float]]]
"""Under "hinted", metrics by the time of a hint made from the true label, which are no measure of quality. Under
"steps", metrics by the number of denoising steps, which see no label."""


@torch.no_grad()
def diagnose(
    model: Any, batches: Iterable[Mapping[str, Tensor]], metrics: Callable[[Mapping[str, Tensor]], dict[str, float]]
) -> Curves:
    """A model that was trained without hints has only one step, and one that is no SCL model has no curves."""
    if not isinstance(model.eval().config, SCLModelConfig):
        return {}
    denoises, meters = model.config.objective == "scl", defaultdict[tuple[str, int], Meter](Meter)
    for number, batch in enumerate(batches):
        for case in model.diagnostic_cases(batch, number):
            for steps in STEPS if denoises else (1,):
                meters["steps", steps].add(case.totals(case.predict(steps)))
            for t in TIMES if denoises else ():
                meters["hinted", t].add(case.totals(case.predict_hinted(t)))

    curves: Curves = {}
    for (kind, level), meter in meters.items():
        curves.setdefault(kind, {})[level] = {"loss": mean_losses(meter.sums)["label_loss"], **metrics(meter.sums)}
    return curves
