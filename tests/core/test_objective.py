import pytest
import torch

from scl_hf.core import GaussianNoise, GuessNoise, Hint, Objective, T


def run(objective, weight, count):
    labels, predictions = torch.full((count, 1), 2.0, dtype=torch.float64), []

    def denoise(hint):
        predictions.append(weight * hint.value)
        return predictions[-1]

    terms = objective(
        labels,
        torch.arange(count),
        noise=GaussianNoise(),
        denoise=denoise,
        label_loss=lambda prediction: (prediction - labels).square().sum(),
        consistency_loss=lambda first, second: (first - second).square().sum(),
    )
    return terms, *predictions


def test_two_passes_give_equation_5():
    terms, first, second = run(Objective(label_weight=0.7, consistency_weight=3, label_passes=2), 0.5, 50)
    expected = 0.7 * (first - 2) ** 2 + 0.7 * (second - 2) ** 2 + 3 * (first - second) ** 2
    assert terms.loss.item() == pytest.approx(expected.sum().item())


def test_one_pass_is_an_unbiased_estimate_of_two_passes_and_of_their_gradient():
    means = []
    for passes in (1, 2):
        weight = torch.tensor(0.5, requires_grad=True)
        loss = run(Objective(label_passes=passes), weight, 400_000)[0].loss / 400_000
        means.append([loss.item(), torch.autograd.grad(loss, weight)[0].item()])
    assert means[0] != means[1]
    assert means[0] == pytest.approx(means[1], abs=0.015)


def test_the_two_hints_are_independent():
    _, first, second = run(Objective(), 1.0, 100_000)
    assert torch.corrcoef(torch.cat([first, second], dim=1).T)[0, 1].abs() < 0.01


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_second_hint_is_the_label_giving_way_to_the_first_guess(schedule):
    labels, start, hints = torch.full((20_000, 4), 2.0), torch.full((20_000, 4), 5.0), []

    def denoise(hint):
        hints.append(hint)
        return hint.value + 1

    terms = Objective(label_weight=0.7, consistency_weight=3).from_first_guess(
        Hint(start, torch.full((len(labels),), T)),
        torch.arange(len(labels)),
        denoise=denoise,
        choose=lambda prediction: prediction,
        corrupt=lambda guess, t, keys: GuessNoise(guess, schedule=schedule).corrupt(labels, t, keys),
        label_loss=lambda prediction: (prediction - labels).square().sum(),
        consistency_loss=lambda first, second: (first - second).square().sum(),
    )
    first, second = hints
    assert first.value.equal(start)
    assert second.value.unique().tolist() == [2, 6]
    for half in (second.t <= 500, second.t > 500):
        kept = GaussianNoise(schedule=schedule).alpha_bar(second.t[half]).mean()
        assert (second.value[half] == 2).float().mean().item() == pytest.approx(kept.item(), abs=0.01)
    expected = 0.7 * (6 - 2) ** 2 + 0.7 * (second.value - 1) ** 2 + 3 * (5 - second.value) ** 2
    assert terms.loss.item() == pytest.approx(expected.sum().item())
