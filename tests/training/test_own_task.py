"""Tasks written outside the package need no change to the trainer."""

import pytest
import torch
from torch import nn

from scl_hf import SCLModel, SCLModelConfig, SCLTrainer, Task
from scl_hf.cli.main import main
from scl_hf.core import CategoricalNoise, GaussianNoise, time_embedding
from tests import tiny


class SignsConfig(SCLModelConfig):
    model_type = "signs"


class Signs(SCLModel):
    """Labels each of three numbers as negative or not."""

    config: SignsConfig

    def __init__(self, config):
        super().__init__(config)
        self.input, self.hint, self.output = nn.Linear(3, 16), nn.Linear(3 + 4, 16), nn.Linear(16, 6)
        self.post_init()

    def noise(self):
        return CategoricalNoise(2)

    def encode(self, x):
        return self.input(x)

    def empty_labels(self, features):
        return features.new_empty(len(features), 3, dtype=torch.long)

    def denoise(self, features, hint):
        if hint is not None:
            features = features + self.hint(torch.cat([hint.value, time_embedding(hint.t, 4)], dim=1))
        return self.output(features.tanh()).view(-1, 2, 3)

    def label_loss(self, prediction, labels):
        return nn.functional.cross_entropy(prediction, labels, reduction="none")

    def choose(self, prediction):
        return prediction.argmax(1)

    def scores(self, prediction, labels):
        return {"correct": (prediction.argmax(1) == labels).sum(1)}


class Doubling(Signs):
    def noise(self):
        return GaussianNoise()

    def empty_labels(self, features):
        return features[:, :3]

    def denoise(self, features, hint):
        return super().denoise(features, hint)[:, 0]

    def label_loss(self, prediction, labels):
        return (prediction - labels).square()

    def choose(self, prediction):
        return prediction

    def scores(self, prediction, labels):
        return {}


def examples(count, seed, label=lambda x: (x >= 0).long()):
    return [{"x": x, "labels": label(x)} for x in torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))]


class SignsTask(Task):
    def load_data(self, options, processor, args):
        return examples(256, 0), examples(101, 1)

    def load_model(self, options, args):
        return Signs(SignsConfig())

    def metrics(self, totals):
        return {"accuracy": (totals["correct"] / totals["items"]).item()} if "correct" in totals else {}


@pytest.mark.parametrize("objective", ["scl", "supervised"])
def test_a_recipe_trains_a_task_of_ones_own(tmp_path, objective):
    recipe = f"task: {__name__}:SignsTask\nmax_steps: 80\nlearning_rate: 5e-2\nper_device_train_batch_size: 32"
    (tmp_path / "signs.yaml").write_text(recipe)
    main(["train", str(tmp_path / "signs.yaml"), "--output_dir", str(tmp_path / "out"), "--objective", objective])
    model, x = Signs.from_pretrained(tmp_path / "out"), torch.stack([row["x"] for row in examples(200, 2)])
    for steps in (1, 5):
        assert (model(x=x, denoising_steps=steps).logits.argmax(1) == (x >= 0)).float().mean() > 0.9


def test_continuous_labels_train_with_no_task_at_all(tmp_path):
    train, held_out = (examples(256, seed, lambda x: 2 * x) for seed in (0, 1))
    args = tiny.arguments(tmp_path, max_steps=80, learning_rate=0.05, per_device_train_batch_size=32)
    trainer = SCLTrainer(Doubling(SignsConfig()), args, train_dataset=train, eval_dataset=held_out)
    trainer.train()
    x = torch.stack([row["x"] for row in held_out])
    error = (trainer.model.cpu().eval()(x=x).logits - 2 * x).square().mean().item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(error, rel=1e-4)
    assert error < 0.3


@pytest.mark.parametrize("training", [False, True])
def test_predictions_do_not_depend_on_the_labels(training):
    model, x = Signs(SignsConfig()).train(training), torch.randn(5, 3)
    assert torch.equal(model(x=x, labels=torch.ones(5, 3, dtype=torch.long)).logits, model(x=x).logits)
