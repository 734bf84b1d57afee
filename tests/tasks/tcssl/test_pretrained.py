"""TC-SSL on a pretrained backbone: the linear probe, and the frozen, adapted and whole model."""

import csv
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

from scl_hf import TCSSLTrainer, TCSSLTrainingArguments
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.data import ImageData, ImageOptions
from scl_hf.tasks.tcssl.features import Backbone
from scl_hf.tasks.tcssl.labelling import worth_labelling
from scl_hf.tasks.tcssl.probe import PENALTY, LinearProbe
from scl_hf.training.resuming import keep_splits
from tests import small, tiny

ROWS = [{"image": small.swatch(n % 3, n), "label": n % 3} for n in range(24)]
MODES = {"frozen": ["--freeze_backbone"], "lora": ["--use_peft", "--lora_r=2"], "whole": []}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    torch.manual_seed(0)
    for kind in ("vit", "resnet", "timm"):
        small.save_classifier(kind, root / kind)
    return root


def load(folder, **keys):
    return AutoModelForImageClassification.from_pretrained(folder, ignore_mismatched_sizes=True, **keys)


def trainer_for(base, folder, peft_config=None, **keys):
    rounds = {"num_train_epochs": 2, "warm_rounds": 0, "round_size": 16, "per_device_train_batch_size": 8}
    rates = {"learning_rate": 0.01, "linear_probe": True, "save_strategy": "no"}
    args = TCSSLTrainingArguments(str(folder), **small.QUIET | rounds | rates | keys)
    data = ROWS[:6], None, AutoImageProcessor.from_pretrained(base)
    return TCSSLTrainer(
        load(base, num_labels=3), args, None, *data, unlabelled_dataset=ROWS[6:18], peft_config=peft_config
    )


def stock_probabilities(folder, images):
    answers = pipeline("image-classification", str(folder))(images)
    return torch.tensor([[each["score"] for each in sorted(x, key=lambda each: each["label"])] for x in answers])


@settings(max_examples=5)
@given(st.integers(0, 999), st.integers(3, 5), st.sampled_from([0.01, 30]))
def test_the_probe_is_scikit_learns_logistic_regression_at_any_scale(seed, classes, scale):
    random, labels = np.random.default_rng(seed), np.arange(20) % classes
    features = scale * (5 + random.normal(size=(30, 8)))
    centred = features - features[:20].mean(0)
    inputs = centred / np.sqrt(np.square(centred[:20]).sum(1).mean())
    expected = LogisticRegression(C=1 / PENALTY, tol=1e-9, max_iter=1000).fit(inputs[:20], labels).predict_proba(inputs)
    weight, bias = LinearProbe.fit(torch.tensor(features[:20]), torch.tensor(labels), classes)
    np.testing.assert_allclose((torch.tensor(features).float() @ weight.T + bias).softmax(1), expected, atol=2e-3)


@pytest.mark.parametrize("kind", ["vit", "resnet", "timm"])
def test_the_frozen_path_and_the_image_path_give_the_same_predictions(bases, kind, tmp_path):
    trainer = trainer_for(bases / kind, tmp_path, freeze_backbone=True)
    trainer.train()
    trainer.save_model()
    from_features = torch.from_numpy(trainer.predict(ROWS[18:]).predictions).softmax(1)
    torch.testing.assert_close(
        from_features, stock_probabilities(tmp_path, [row["image"] for row in ROWS[18:]]), atol=2e-3, rtol=0
    )
    assert from_features.argmax(1).tolist() == [0, 1, 2] * 2
    assert not torch.equal(trainer.backbone.head.weight, trainer.probe.weight)


def test_a_frozen_run_evaluates_named_data_sets_while_it_trains(bases, tmp_path):
    trainer = trainer_for(bases / "resnet", tmp_path, freeze_backbone=True)
    trainer.args.eval_strategy = "epoch"
    wrong = [row | {"label": (row["label"] + 1) % 3} for row in ROWS[18:]]
    trainer.eval_dataset = trainer.prepare_dataset({"right": ROWS[18:], "wrong": wrong}, "eval")
    trainer.train()
    logged = [tiny.logged(trainer.state.log_history, f"eval_{name}_accuracy") for name in ("right", "wrong")]
    assert logged == [[1, 1], [0, 0]]


def test_each_images_features_are_computed_once_for_each_backbone(bases, tmp_path):
    trainer, seen = trainer_for(bases / "vit", tmp_path), []
    images, backbone = (
        list(np.random.default_rng(1).integers(256, size=(5, 3, 32, 32), dtype=np.uint8)),
        trainer.backbone,
    )
    backbone.head.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    first = backbone.features(images[:3])
    assert torch.equal(backbone.features([*images[::-1], images[4]])[2:5], first.flip(0))
    assert seen == [3, 2]
    trainer.save_model()
    assert Backbone(load(tmp_path, num_labels=7), trainer.processing_class, trainer.args).hash() == backbone.hash()
    trainer.model.vit.layernorm.bias.data += 1
    torch.testing.assert_close(backbone.features(images[:3]), first + 1)


def test_training_starts_from_the_probe_and_the_head_has_its_own_rate(bases, tmp_path):
    """Adam's first step moves each weight by its learning rate."""
    trainer = trainer_for(bases / "vit", tmp_path, max_steps=1, learning_rate=1e-3, head_learning_rate=0.05)
    before = trainer.model.vit.layernorm.bias.detach().clone()
    trainer.train()
    assert (trainer.model.classifier.weight - trainer.probe.weight).abs().max().item() == pytest.approx(0.05, rel=0.01)
    assert (trainer.model.vit.layernorm.bias - before).abs().max().item() == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_the_saved_classifier_predicts_as_the_adapted_one_did(bases, kind, tmp_path):
    trainer = trainer_for(bases / kind, tmp_path, LoraConfig(r=2, modules_to_save=["classifier"]))
    trainer.train()
    trainer.save_model()
    pixels = torch.randn(2, 3, 32, 32)
    expected = trainer.student.eval()(pixel_values=pixels).logits
    torch.testing.assert_close(load(tmp_path)(pixel_values=pixels).logits, expected, atol=1e-3, rtol=1e-3)
    with trainer.adapted.disable_adapter():
        assert not torch.allclose(trainer.student(pixel_values=pixels).logits, expected, atol=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_a_recipe_changes_only_what_it_tunes_resumes_exactly_and_is_scored_beside_its_probe(
    bases, mode, tmp_path, capsys
):
    words = [small.recipe("tcssl", tmp_path), "--model_name_or_path", bases / "vit", "--linear_probe", *MODES[mode]]
    words += ["--max_steps=6", "--save_steps=3", "--head_learning_rate=0.02"]
    small.scl("train", *words)
    assert "for the linear probe, and" in capsys.readouterr().out
    base, saved = (load_file(folder / "model.safetensors") for folder in (bases / "vit", tmp_path / "out"))
    assert saved.keys() == base.keys()
    changed = {name for name in saved if name.startswith("vit.") and not torch.equal(saved[name], base[name])}
    assert {saved[name].ndim for name in changed} == {"frozen": set(), "lora": {2}, "whole": {1, 2, 3, 4}}[mode]

    small.scl(
        "train", *words, "--output_dir", tmp_path / "rest", "--resume_from_checkpoint", tmp_path / "out/checkpoint-3"
    )
    torch.testing.assert_close(load_file(tmp_path / "rest/model.safetensors"), saved, rtol=0, atol=0)

    table, results = (
        small.scores(tmp_path / "out", tmp_path / "scores", "--split=validation"),
        small.results(tmp_path / "out"),
    )
    assert table["validation"]["loss"] == pytest.approx(results["eval_loss"], abs=1e-4)
    assert table["linear probe"]["loss"] == pytest.approx(results["linear_probe_loss"], abs=1e-5)
    assert "base model: vit" in (tmp_path / "out/README.md").read_text()
    if mode == "lora":
        small.scl("evaluate", tmp_path / "out", "--split=validation")
        small.scl("report", tmp_path / "out", "--output_dir", tmp_path / "report")
        page = (tmp_path / "report/report.html").read_text()
        assert f"{results['linear_probe_accuracy']:.1%} for the linear probe" in page
        assert f"{table['linear probe']['loss']:.5g}" in page.partition("Scores of out on the validation examples")[2]
        assert "true label" not in page


def test_the_recipe_tcssl_trains_on_a_folder_without_spending_a_label(bases, tmp_path, capsys):
    root = small.write_swatches(tmp_path / "made")
    shutil.copytree(root / "validation", tmp_path / "mine")
    shutil.copytree(root / "train", tmp_path / "mine/unlabelled")
    words = ["--model_name_or_path", bases / "resnet", "--image_size=32", "--num_train_epochs=2", "--round_size=256"]
    small.scl("train", "tcssl", "--dataset_name", tmp_path / "mine", "--output_dir", tmp_path / "out", *words)
    assert "No labels were held out" in capsys.readouterr().out
    table = small.scores(tmp_path / "out", tmp_path / "scores", "--eval_dataset_name", root / "test")
    assert table["test"]["accuracy"] == table["linear probe"]["accuracy"] == 1

    words = ["predict", tmp_path / "out", tmp_path / "mine", "--output_dir", tmp_path, "--label_next"]
    small.scl(*words, 6)
    rows = list(csv.DictReader((tmp_path / "label_next.csv").read_text().splitlines()))
    assert sorted(row["predicted_label"] for row in rows) == sorted(2 * small.CLASSES)
    assert all(f"/unlabelled/{row['predicted_label']}/" in row["file"] for row in rows)
    with pytest.raises(SystemExit, match="Only 33 of these images were unlabelled"):
        small.scl(*words, 34)


def test_the_images_to_label_are_the_centres_of_each_classs_less_consistent_clusters():
    """Each of two classes has four clusters of three images, whose middle one is the centre."""
    features = torch.eye(9)[:8].repeat_interleave(3, 0)
    features[:, 8] = torch.tensor([-0.01, 0, 0.01]).repeat(8)
    consistency = -torch.tensor([1.0, 0, 2, 0, 0, 0, 3, 4]).repeat_interleave(3)
    assert sorted(worth_labelling(features, torch.arange(24) // 12, consistency, 4)) == [1, 7, 19, 22]


@given(st.integers(0, 999), st.integers(1, 20))
def test_the_images_to_label_are_distinct_and_as_even_among_the_classes_as_they_can_be(seed, count):
    torch.manual_seed(seed)
    classes = torch.randint(4, (20,)) ** 2
    chosen = worth_labelling(torch.randn(20, 5), classes, -torch.rand(20), count)
    assert len(set(chosen)) == len(chosen) == count
    taken, sizes = (each.bincount(minlength=10) for each in (classes[chosen], classes))
    assert ((taken >= taken.max() - 1) | (taken == sizes)).all()


@pytest.mark.parametrize(("each", "size", "held_out"), [(4, None, 0), (4, 2, 2), (50, None, 10), (50, 0, 0)])
def test_scarce_labels_are_held_out_only_when_asked(bases, tmp_path, each, size, held_out):
    for number in range(2 * each):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        small.swatch(0, number).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    data = ImageData(
        ImageOptions(dataset_name=str(tmp_path), eval_size=size), AutoImageProcessor.from_pretrained(bases / "vit")
    )
    assert (len(data.training(0)), len(data.labelled.load("validation"))) == (2 * each - held_out, held_out)


def test_a_run_that_began_with_a_hold_out_resumes_with_it():
    keep_splits(options := ImageOptions(dataset_name="images"), {"eval_size": 0.1})
    assert options.eval_size == 0.1


def test_settings_that_cannot_work_are_refused(bases, tmp_path):
    with pytest.raises(InputError, match="Set freeze_backbone to false"):
        trainer_for(bases / "vit", tmp_path, LoraConfig(), freeze_backbone=True)
    with pytest.raises(SystemExit, match="needs pretrained weights"):
        small.scl("train", small.recipe("tcssl", tmp_path), "--linear_probe")
    trainer = trainer_for(bases / "vit", tmp_path / "other")
    trainer.model.classifier = torch.nn.Sequential(trainer.model.classifier, torch.nn.Tanh())
    with pytest.raises(InputError, match="does not end in one linear layer"):
        trainer.train()
