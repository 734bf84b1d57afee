"""Tasks written outside the package need no change to the trainer."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from scl_hf import Predictor, SCLModel, SCLModelConfig, SCLTrainer, Setup, Task
from scl_hf.cli.main import main
from scl_hf.core import CategoricalNoise, GaussianNoise, time_embedding
from scl_hf.errors import InputError
from scl_hf.report.held_out import measure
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


class SignsPredictor(Predictor):
    def predict_files(self, model, processor, inputs, output_dir, settings):
        for name in inputs:
            x = torch.tensor([json.loads(Path(name).read_text())])
            yield f"{settings.denoising_steps} {model(x=x).logits.argmax(1).tolist()}"


class SignsTask(Task):
    predictor = SignsPredictor()

    def build(self, options, args):
        return Setup(
            load_model=lambda: Signs(SignsConfig()), train_dataset=examples(256, 0), eval_dataset=examples(101, 1)
        )

    def open_model(self, name):
        return Signs.from_pretrained(name), None

    def metrics(self, totals):
        return {"accuracy": (totals["correct"] / totals["num_labels"]).item()} if "correct" in totals else {}


@pytest.mark.parametrize("objective", ["scl", "supervised"])
def test_a_recipe_trains_a_task_of_ones_own(tmp_path, objective):
    recipe = f"task: {__name__}:SignsTask\nmax_steps: 80\nlearning_rate: 5e-2\nper_device_train_batch_size: 32"
    (tmp_path / "signs.yaml").write_text(recipe)
    main(["train", str(tmp_path / "signs.yaml"), "--output_dir", str(tmp_path / "out"), "--objective", objective])
    model, x = Signs.from_pretrained(tmp_path / "out"), torch.stack([row["x"] for row in examples(200, 2)])
    for steps in (1, 5):
        assert (model(x=x, denoising_steps=steps).logits.argmax(1) == (x >= 0)).float().mean() > 0.9


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signs")
    recipe = f"task: {__name__}:SignsTask\nmax_steps: 80\nlearning_rate: 5e-2\nper_device_train_batch_size: 32"
    (folder / "signs.yaml").write_text(recipe)
    main(["train", str(folder / "signs.yaml"), "--output_dir", str(folder / "out")])
    return folder / "out"


def test_evaluate_saves_a_row_for_each_number_of_steps(trained, tmp_path):
    keys = ["--split", "validation", "--limit", "50", "--denoising_steps", "1", "5", "--output_dir", str(tmp_path)]
    main(["evaluate", str(trained), *keys])
    (saved,) = tmp_path.glob("scores-*.json")
    scores, model = json.loads(saved.read_text())["scores"], Signs.from_pretrained(trained)
    x = torch.stack([row["x"] for row in examples(101, 1)[:50]])
    for name, steps in {"1 step": 1, "5 steps": 5}.items():
        right = model(x=x, denoising_steps=steps).logits.argmax(1) == (x >= 0)
        assert scores[name]["accuracy"] == pytest.approx(right.float().mean().item())


def test_evaluating_does_not_act_on_a_stored_recipes_training_arguments(trained, tmp_path):
    folder = Path(shutil.copytree(trained, tmp_path / "theirs"))
    recipe = yaml.safe_load((folder / "recipe.yaml").read_text())
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"output_dir": str(tmp_path / "x"), "fp16": True}))
    main(["evaluate", str(folder), "--split", "validation"])
    assert list(folder.glob("_evaluation/scores-*.json"))
    assert not (tmp_path / "x").exists()


def test_a_task_inside_a_models_folder_is_not_imported(tmp_path, monkeypatch):
    (folder := tmp_path / "theirs").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "recipe.yaml").write_text("task: theirs.code:Task")
    (folder / "code.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="in the model's folder"):
        main(["evaluate", str(folder)])
    (folder / "_run.json").write_text('{"finished": true}')
    with pytest.raises(InputError, match="in the model's folder"):
        measure(folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [(["--splt", "test"], "Did you mean split"), (["--limit", "0"], "1 or more"), ([], "has no test split")],
)
def test_evaluate_names_a_bad_key(trained, keys, message):
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", str(trained), *keys])


def test_predict_takes_keys_before_and_after_the_inputs(trained, tmp_path, capsys):
    (point := tmp_path / "point.json").write_text("[2.0, -2.0, 2.0]")
    main(["predict", str(trained), "--denoising_steps", "3", str(point), "--output_dir", str(tmp_path / "new")])
    assert capsys.readouterr().out == "3 [[1, 0, 1]]\n"


def test_predict_says_when_a_task_has_no_predictor(trained, monkeypatch):
    monkeypatch.setattr(SignsTask, "predictor", None)
    with pytest.raises(SystemExit, match="has no predictor"):
        main(["predict", str(trained), "anything"])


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
