"""Multistep prediction (Algorithm 2)."""

from collections.abc import Callable, Iterator

from torch import Tensor

from scl_hf.core.noise import Hint, Noise, T
from scl_hf.core.randomness import fold
from scl_hf.errors import InputError


def check_denoising_steps(*counts: int | None) -> None:
    """None stands for a number that is not set."""
    for steps in counts:
        if steps is not None and not (isinstance(steps, int) and 1 <= steps <= T):
            raise InputError(f"denoising_steps must be a whole number from 1 to {T}, not {steps!r}.")


def denoising_times(steps: int) -> list[int]:
    """Evenly spaced times from T down: five steps give 1000, 800, 600, 400, 200."""
    check_denoising_steps(steps)
    return [T * (steps - step) // steps for step in range(steps)]


def multistep(
    first: Tensor,
    keys: Tensor,
    steps: int,
    *,
    noise: Noise,
    denoise: Callable[[Hint], Tensor],
    choose: Callable[[Tensor], Tensor],
) -> Iterator[Tensor]:
    """Yield the prediction of every step, beginning with `first`, the one made at t = T.

    `choose` turns a prediction into a label (an argmax, a sample, itself), which is noised to become the next hint.
    """
    prediction = first
    yield prediction
    for t in denoising_times(steps)[1:]:
        prediction = denoise(noise.hint_at(choose(prediction), t, fold(keys, t)))
        yield prediction
