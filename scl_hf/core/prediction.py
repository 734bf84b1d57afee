"""Multistep prediction (Algorithm 2)."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from scl_hf.core.noise import Hint, Noise, T
from scl_hf.core.randomness import fold
from scl_hf.errors import InputError

ALL_TIMES = (T, 0)


def check_denoising_steps(*counts: int | None) -> None:
    """None stands for a number that is not set."""
    for steps in counts:
        if steps is not None and not (isinstance(steps, int) and 1 <= steps <= T):
            raise InputError(f"denoising_steps must be a whole number from 1 to {T}, not {steps!r}.")


def denoising_times(steps: int, span: Sequence[int] = ALL_TIMES) -> list[int]:
    """T, then times evenly spaced within `span`. Five steps give 1000, 800, 600, 400, 200 by default."""
    check_denoising_steps(steps)
    high, low = span
    return [T, *(low + (high - low) * (steps - step) // steps for step in range(1, steps))]


def multistep(
    first: Tensor,
    keys: Tensor,
    steps: int,
    *,
    noise: Noise,
    denoise: Callable[[Hint], Tensor],
    choose: Callable[[Tensor], Tensor],
    span: Sequence[int] = ALL_TIMES,
) -> Iterator[Tensor]:
    """Yield the prediction of every step, beginning with `first`, the one made at t = T.

    `choose` turns a prediction into a label (an argmax, a sample, itself), which is noised to become the next hint.
    """
    prediction = first
    yield prediction
    for t in denoising_times(steps, span)[1:]:
        prediction = denoise(noise.hint_at(choose(prediction), t, fold(keys, t)))
        yield prediction
