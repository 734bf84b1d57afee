import numpy as np
import pytest
import torch
from scipy.stats import ortho_group

from scl_hf import NBodyConfig, SCLForNBody, SCLTrainer
from scl_hf.core import GaussianNoise, Hint
from scl_hf.tasks.nbody.config import NETWORKS
from scl_hf.tasks.nbody.particles import random_turns
from scl_hf.tasks.nbody.simulator import benchmark
from scl_hf.tasks.nbody.systems import Systems, collate
from tests import tiny


def shaken(**settings):
    torch.manual_seed(0)
    model = SCLForNBody(NBodyConfig(hidden_size=16, num_layers=2, **settings)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def systems(count=6, particles=5, split="train"):
    return Systems.of(benchmark(split, count, particles))


@pytest.mark.parametrize("seed", range(4))
def test_the_equivariant_network_commutes_with_rotation_reflection_and_translation(seed):
    model, batch = shaken().double(), {name: value.double() for name, value in collate(list(systems())).items()}
    x, v, charges = batch["positions"], batch["velocities"], batch["charges"]
    turn = torch.from_numpy(ortho_group.rvs(3, random_state=seed)) * (-1) ** seed
    shift, times = torch.tensor([3.0, -1, 2]).double(), torch.full((6,), 300)
    before, after = model.encode(x, v, charges), model.encode(x @ turn + shift, v @ turn, charges)
    assert (model.denoise(before, None) - x - v).abs().mean() > 0.01
    torch.testing.assert_close(model.denoise(after, None), model.denoise(before, None) @ turn + shift)
    moved = batch["labels"] @ turn + GaussianNoise().alpha_bar(times)[0].sqrt() * shift
    expected = model.denoise(before, Hint(batch["labels"], times)) @ turn + shift
    torch.testing.assert_close(model.denoise(after, Hint(moved, times)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("network", NETWORKS)
def test_a_prediction_follows_its_particle_and_ignores_padding_and_labels(network):
    model, one = shaken(network=network, denoising_steps=1), systems(1, 3)[0]
    alone = model(**collate([one])).logits[0]
    mirrored = {name: value.flip(0) for name, value in one.items()} | {"labels": torch.zeros(3, 3)}
    torch.testing.assert_close(model(**collate([mirrored, systems(1, 7)[0]])).logits[0, :3].flip(0), alone)


def test_random_turns_are_uniform_over_rotations_and_reflections():
    turns = random_turns(torch.arange(4000))
    torch.testing.assert_close(turns @ turns.mT, torch.eye(3).expand_as(turns), atol=1e-5, rtol=0)
    assert turns.det().mean().abs() < 0.05
    assert turns.mean(0).abs().max() < 0.04


def test_the_huber_loss_is_that_of_each_particles_distance():
    errors = torch.tensor([[[0.003, 0.004, 0], [3.0, 0, 4]]])
    losses = shaken(huber_delta=0.5).label_loss(errors, torch.zeros(1, 2, 3)).sum(-1)[0]
    np.testing.assert_allclose(losses, [2 * 0.25 * (np.sqrt(1 + (d / 0.5) ** 2) - 1) for d in (0.005, 5)], rtol=1e-5)


def trained(folder, train, steps, **settings):
    torch.manual_seed(0)
    args = tiny.arguments(folder, max_steps=steps, per_device_train_batch_size=50, logging_steps=1000)
    trainer = SCLTrainer(SCLForNBody(NBodyConfig(hidden_size=32, num_layers=2, **settings)), args, train_dataset=train)
    trainer.train()
    return trainer


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.slow
def test_each_network_learns_and_reports_the_errors_of_its_predictions(network, tmp_path):
    trainer, test = trained(tmp_path, systems(500), 250, network=network, units={}), systems(100, split="test")
    batch, metrics = collate(list(test)), trainer.evaluate(test)
    error = (trainer.predict(test).predictions - batch["labels"].numpy()).astype(float)
    assert (metrics["eval_mse"], metrics["eval_mae"]) == pytest.approx(((error**2).mean(), abs(error).mean()), rel=1e-4)
    assert metrics["eval_mse"] < 0.7 * (batch["positions"] + batch["velocities"] - batch["labels"]).square().mean()


def test_training_does_not_depend_on_the_datas_units(tmp_path):
    def converted(system):
        x, v, charges, labels = system.values()
        return {
            "positions": 1e9 * x + 4e9,
            "velocities": 1e3 * v,
            "charges": 1e-19 * charges,
            "labels": 1e9 * labels + 4e9,
        }

    errors = [
        trained(tmp_path, rows, 20, objective="supervised").evaluate(rows)["eval_mse"]
        for rows in (list(systems(50)), [converted(system) for system in systems(50)])
    ]
    assert errors[1] == pytest.approx(1e18 * errors[0], rel=0.01)
