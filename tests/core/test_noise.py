import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scl_hf.core import CategoricalNoise, GaussianNoise, Objective, T, denoising_times, fold, multistep, time_embedding
from scl_hf.core.randomness import normal, uniform

KEYS = torch.arange(40_000)


def test_fold_gives_the_published_splitmix64_sequence():
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [value % 2**64 for value in fold(torch.tensor(1234567), torch.arange(3)).tolist()] == expected
    assert [fold(torch.tensor(1234567), index).item() % 2**64 for index in range(3)] == expected


def test_draws_from_neighbouring_keys_are_standard_and_uncorrelated():
    draws = normal(KEYS, (4,))
    assert torch.allclose(torch.cov(draws.T), torch.eye(4), atol=0.03)
    assert (draws[1:] * draws[:-1]).mean().abs() < 0.01
    assert (draws < 1).float().mean().item() == pytest.approx(0.8413, abs=0.004)
    assert 0 < uniform(KEYS, (64,)).min() <= uniform(KEYS, (64,)).max() < 1


def test_linear_schedule_is_the_product_of_one_minus_beta():
    expected = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    np.testing.assert_allclose(GaussianNoise().alpha_bar(torch.arange(1, T + 1)), expected, rtol=1e-6)


def test_cosine_schedule_falls_from_one_to_zero():
    levels = GaussianNoise(schedule="cosine").alpha_bar(torch.tensor([0, 500, T]))
    assert levels.tolist() == pytest.approx([1, 0.49384, 0], abs=1e-5)


def test_gaussian_noise_has_the_moments_of_equation_4():
    alpha_bar = np.prod(1 - np.linspace(1e-4, 0.02, 1000)[:300])
    noised = GaussianNoise().hint_at(torch.full((len(KEYS), 2), 3.0), 300, KEYS).value
    assert noised.mean().item() == pytest.approx(3 * math.sqrt(alpha_bar), abs=0.01)
    assert noised.var().item() == pytest.approx(1 - alpha_bar, abs=0.01)


def test_categorical_noise_matches_the_product_of_transition_matrices():
    transition = np.eye(5)
    for beta in np.linspace(1e-4, 0.02, 1000)[:300]:
        transition = transition @ ((1 - beta) * np.eye(5) + beta / 5)
    noised = CategoricalNoise(5).hint_at(torch.full((len(KEYS), 3), 2), 300, KEYS).value
    np.testing.assert_allclose(noised.flatten().bincount() / noised.numel(), transition[2], atol=0.005)


def test_unlabelled_elements_get_uniform_hints():
    noised = CategoricalNoise(4).hint_at(torch.full((len(KEYS),), -100), 1, KEYS).value
    np.testing.assert_allclose(noised.bincount() / len(KEYS), 0.25, atol=0.01)


def test_hints_are_dropped_at_the_asked_rate_and_otherwise_uniform_in_time():
    [(hint, dropped)] = GaussianNoise().draw(torch.ones(len(KEYS), 2), KEYS[None], 0.3)
    assert dropped.float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert not hint.value[dropped].any()
    assert (hint.t[dropped] == T).all()
    times = hint.t[~dropped]
    assert (times.min(), times.max()) == (1, T)
    assert times.float().mean().item() == pytest.approx(500.5, abs=6)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=6), st.booleans())
def test_an_examples_hint_does_not_depend_on_its_batch(keys, categorical):
    keys, labels = torch.tensor(keys), torch.arange(len(keys) * 3).view(-1, 3)
    noise, labels = (CategoricalNoise(20), labels) if categorical else (GaussianNoise(), labels.float())
    [(together, _)], [(alone, _)] = noise.draw(labels, keys[None], 0.2), noise.draw(labels[1:2], keys[None, 1:2], 0.2)
    torch.testing.assert_close(together.value[1:2], alone.value)
    assert together.t[1] == alone.t[0]


def test_time_embedding_is_equation_6():
    expected = [f(70 / 10_000 ** (i / 6)) for i in (0, 2, 4) for f in (math.sin, math.cos)]
    assert time_embedding(torch.tensor([70]), 6)[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_multistep_renoises_its_own_answer_at_the_papers_times():
    hints = []

    def denoise(hint):
        hints.append(hint)
        return torch.full_like(hint.value, len(hints))

    steps = list(
        multistep(torch.zeros(len(KEYS)), KEYS, 5, noise=GaussianNoise(), denoise=denoise, choose=lambda x: 10 * x)
    )
    assert [step[0].item() for step in steps] == [0, 1, 2, 3, 4]
    assert [hint.t[0].item() for hint in hints] == [800, 600, 400, 200]
    alpha_bar = np.prod(1 - np.linspace(1e-4, 0.02, 1000)[:200])
    assert hints[-1].value.mean().item() == pytest.approx(30 * math.sqrt(alpha_bar), abs=0.02)


def test_later_times_are_evenly_spaced_within_their_span():
    random = np.random.default_rng(0)
    for steps in random.integers(1, T + 1, 50).tolist():
        low, high = sorted(random.choice(T + 1, 2, replace=False).tolist())
        first, *later = denoising_times(steps, (high, low))
        assert first == T
        assert later == pytest.approx(np.linspace(high, low, steps + 1)[1:-1] - 0.5, abs=0.501)


@pytest.mark.parametrize("steps", [0, -1, 1001, 2.5])
def test_an_impossible_number_of_steps_is_refused(steps):
    with pytest.raises(ValueError, match="denoising_steps"):
        denoising_times(steps)


@pytest.mark.parametrize(
    ("noise", "dtype", "expected"),
    [
        (GaussianNoise(), torch.float32, [[0.48844, -0.06813, 3.91561, 9.30024, 0, 0], [0, 5.34427, 0, 0, 0, 0]]),
        (CategoricalNoise(50), torch.long, [[2, 47, 8, 11, 29, 7], [47, 5, 35, 20, 46, 36]]),
    ],
)
def test_the_hints_are_those_of_version_0_2_so_that_its_runs_resume_on_their_trajectory(noise, dtype, expected):
    hints = []

    def denoise(hint):
        hints.append(hint)
        return hint.value.float()

    labels, keys = torch.arange(18, dtype=dtype).view(6, 3), torch.arange(6) * 7919
    Objective()(labels, keys, noise=noise, denoise=denoise, label_loss=torch.sum, consistency_loss=torch.dist)
    assert [hint.t.tolist() for hint in hints] == [[180, 521, 346, 130, T, T], [T, 212, T, T, T, T]]
    np.testing.assert_allclose([hint.value[:, 2].tolist() for hint in hints], expected, atol=1e-5)
