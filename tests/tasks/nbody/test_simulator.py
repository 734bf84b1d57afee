import numpy as np
import pytest
from scipy.integrate import solve_ivp

from scl_hf.tasks.nbody.simulator import advance, benchmark, initial_state


def integrated(positions, velocities, charges, seconds):
    def derivative(_, state):
        x, v = state.reshape(2, -1, 3)
        force = np.zeros_like(x)
        for i, j in np.ndindex(len(x), len(x)):
            if i != j:
                force[i] += charges[i] * charges[j] * (x[i] - x[j]) / np.linalg.norm(x[i] - x[j]) ** 3
        return np.stack([v, force.clip(-100, 100)]).ravel()

    start = np.stack([positions, velocities]).ravel()
    return solve_ivp(derivative, (0, seconds), start, "DOP853", rtol=1e-9, atol=1e-9).y[:, -1].reshape(2, -1, 3)


@pytest.mark.parametrize("particles", [2, 5])
def test_the_simulator_agrees_with_a_runge_kutta_integrator(particles):
    start = initial_state("train", 4, particles)
    ours = np.stack(advance(*start, 500), axis=1)
    np.testing.assert_allclose(ours, [integrated(*system, 0.5) for system in zip(*start, strict=True)], atol=1e-3)


def test_forces_are_clipped_for_each_coordinate():
    positions = np.array([[[0.0, 0, 0], [0.01, 0.001, 0]]])
    _, velocities = advance(positions, np.zeros((1, 2, 3)), np.ones((1, 2)), 1)
    np.testing.assert_allclose(velocities[0], [[-0.1, -0.1, 0], [0.1, 0.1, 0]])


def test_systems_start_as_the_benchmark_says():
    positions, velocities, charges = initial_state("train", 4000, 5)
    assert (positions.mean(), positions.std(), charges.mean()) == pytest.approx((0, 1, 0), abs=0.02)
    np.testing.assert_allclose(np.linalg.norm(velocities, axis=-1), 0.5)
    assert set(charges.ravel()) == {-1, 1}


def test_the_input_is_the_state_at_3100_steps_and_the_target_at_4100():
    positions, velocities, charges = initial_state("test", 3, 5)
    systems = benchmark("test", 3)
    np.testing.assert_allclose(
        systems[..., :6], np.concatenate(advance(positions, velocities, charges, 3100), -1), atol=1e-5
    )
    np.testing.assert_allclose(systems[..., 7:], advance(positions, velocities, charges, 4100)[0], atol=1e-4)


def test_splits_share_no_system():
    starts = np.concatenate([initial_state(split, 500, 5)[0] for split in ("train", "validation", "test")])
    assert len(np.unique(starts[:, 0, 0])) == 1500
