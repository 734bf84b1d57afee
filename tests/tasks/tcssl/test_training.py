import csv
import shutil
from dataclasses import replace

import datasets
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import (
    TrainerCallback,
    ViTImageProcessor,
    pipeline,
)

from scl_hf import ConvNetConfig, ConvNetForImageClassification, TCSSLTrainer, TCSSLTrainingArguments
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.data import ImageData, ImageOptions, class_names
from scl_hf.tasks.tcssl.examples import Examples, ImageSet
from scl_hf.tasks.tcssl.networks import PRESETS
from tests import small, tiny

PROCESSOR = ViTImageProcessor(size={"height": 16, "width": 16})
ROWS = [{"image": small.swatch(n % 3, n), "label": n % 3} for n in range(36)]


def trainer_for(folder, train, **keys):
    torch.manual_seed(0)
    model = ConvNetForImageClassification(ConvNetConfig(hidden_sizes=[8, 8], blocks=1, num_labels=3))
    rounds = {"num_train_epochs": 4, "warm_rounds": 1, "round_size": 32, "per_device_train_batch_size": 8}
    more = {"unlabelled_dataset": keys.pop("unlabelled", None), "processing_class": PROCESSOR}
    args = TCSSLTrainingArguments(str(folder), **small.QUIET | rounds | {"learning_rate": 0.01} | keys)
    return TCSSLTrainer(model, args, train_dataset=train, **more)


def hidden(labels):
    images = ImageSet.of_examples(ROWS, PROCESSOR)
    rest = [replace(item, label=label, hidden=True) for item, label in zip(images.items[6:], labels, strict=True)]
    return ImageSet(images.items[:6] + rest)


def selections(trainer, checkpoint=None):
    """The labels of each batch are alike, so its pixels stand for the images that it holds."""
    seen = {}

    def record(_, args, kwargs):
        if trainer.model.training:
            seen[trainer.state.global_step] = trainer.sampler.selected.tolist(), kwargs["pixel_values"].sum().item()

    trainer.model.register_forward_pre_hook(record, with_kwargs=True)
    trainer.train(checkpoint)
    return seen


def test_it_learns_from_a_list_of_unlabelled_images(tmp_path):
    trainer = trainer_for(tmp_path, ROWS[:3], unlabelled=[row["image"] for row in ROWS[3:24]], num_train_epochs=12)
    trainer.train()
    assert trainer.evaluate(ROWS[24:])["eval_accuracy"] == 1
    assert trainer.predict(ROWS[24:]).predictions.argmax(1).tolist() == [0, 1, 2] * 4
    assert max(tiny.logged(trainer.state.log_history, "pseudo_label_loss")) > 0


def test_scrambling_the_hidden_labels_changes_the_log_and_not_the_weights(tmp_path):
    trainers = [trainer_for(tmp_path, hidden([(n + shift) % 3 for n in range(30)])) for shift in (0, 1)]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), rtol=0, atol=0)
    true, scrambled = (tiny.logged(trainer.state.log_history, "pseudo_label_precision") for trainer in trainers)
    assert true != scrambled


def test_the_supervised_control_never_sees_an_unlabelled_image(tmp_path):
    trainers = [trainer_for(tmp_path, ROWS[:6], unlabelled=rows, objective="supervised") for rows in (ROWS[6:9], None)]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), rtol=0, atol=0)


@pytest.mark.parametrize("step", [8, 10], ids=["between rounds", "within a round"])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_resuming_and_workers_select_the_same_samples(tmp_path, step, workers):
    keys = {"unlabelled": ROWS[6:], "sample_selection": True, "save_steps": 2}
    expected = selections(trainer_for(tmp_path / "whole", ROWS[:6], **keys))
    assert len({tuple(selected) for selected, _ in expected.values()}) == 4
    keys |= {"dataloader_num_workers": workers, "dataloader_persistent_workers": workers > 0}
    resumed = selections(trainer_for(tmp_path / "rest", ROWS[:6], **keys), str(tmp_path / f"whole/checkpoint-{step}"))
    assert resumed == {number: seen for number, seen in expected.items() if number >= step}
    torch.testing.assert_close(
        *(load_file(tmp_path / run / "checkpoint-16/tcssl.safetensors") for run in ("whole", "rest"))
    )


def test_the_teacher_is_the_moving_average_of_the_student(tmp_path):
    trainer, seen = (
        trainer_for(tmp_path, ROWS[:6], unlabelled=ROWS[6:], teacher_rate=0.5, max_steps=3, warm_rounds=0),
        [],
    )

    class Recorder(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            seen.append(trainer.model.classifier.bias.detach().clone())

    trainer.add_callback(Recorder())
    trainer.train()
    torch.testing.assert_close(trainer.teacher.model.classifier.bias, seen[0] / 4 + seen[1] / 4 + seen[2] / 2)


@pytest.mark.parametrize(("kind", "pretrained"), [("vit", True), ("resnet", False), ("timm", True)])
def test_any_classifier_trains_and_the_stock_pipeline_gives_our_scores(kind, pretrained, tmp_path):
    small.save_classifier(kind, tmp_path / "base")
    words = ["--model_name_or_path", tmp_path / "base", f"--pretrained={pretrained}", "--max_steps=4"]
    small.scl("train", small.recipe("tcssl", tmp_path), *words)
    assert not list((tmp_path / "out").glob("*.py"))
    classify, files = pipeline("image-classification", str(tmp_path / "out")), sorted(tmp_path.glob("data/test/*/*"))
    answers = [{each["label"]: each["score"] for each in classify(str(path))} for path in files]
    loss = -torch.tensor([answer[path.parent.name] for path, answer in zip(files, answers, strict=True)]).log().mean()
    assert small.scores(tmp_path / "out", tmp_path / "scores")["test"]["loss"] == pytest.approx(loss.item(), abs=1e-3)
    small.scl("predict", tmp_path / "out", tmp_path / "data/test", "--output_dir", tmp_path)
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == [max(answer, key=answer.get) for answer in answers]


@pytest.mark.parametrize(("name", "millions"), [("wrn-28-2", 1.5), ("wrn-28-135", 26.0), ("wrn-37-2", 5.9)])
def test_the_wide_resnets_have_their_published_sizes(name, millions):
    with torch.device("meta"):
        model = ConvNetForImageClassification(ConvNetConfig(**PRESETS[name], num_labels=10))
    assert model.num_parameters() / 1e6 == pytest.approx(millions, abs=0.07)


def counts(name, seed=0, **keys):
    train = ImageData(ImageOptions(dataset_name=str(name), **keys), PROCESSOR).training(seed)
    return class_names(train), Examples(train, class_names(train))


def test_an_experiments_split_is_balanced_and_seeded(tmp_path):
    first, again, other = (
        counts(small.write_swatches(tmp_path / str(n)), seed, labelled_samples=6)[1] for n, seed in enumerate((0, 0, 1))
    )
    assert (sorted(first.labels[:6]), first.unlabelled) == ([0, 0, 1, 1, 2, 2], 27)
    assert first.places == again.places != other.places
    with pytest.raises(InputError, match="multiple of the 3 classes, up to 33"):
        counts(tmp_path / "0", labelled_samples=7)


@pytest.mark.parametrize("place", ["data/Unlabeled", "data/train/unlabelled/2024", "elsewhere/red"])
def test_a_folder_of_unlabelled_images_is_no_class(tmp_path, place):
    root = small.write_swatches(tmp_path / "data")
    shutil.copytree(root / "test/red", tmp_path / place)
    names, examples = counts(root, unlabelled_dataset_name=str(tmp_path / "elsewhere") if "else" in place else None)
    assert (names, examples.labelled, examples.hidden_labels.tolist()) == (["blue", "green", "red"], 33, [-100] * 3)


def test_a_class_may_be_named_train(tmp_path):
    root = small.write_swatches(tmp_path) / "test"
    (root / "red").rename(root / "train")
    assert counts(root, eval_size=1)[0] == ["blue", "green", "train"]


def test_a_parquet_file_gives_its_class_names_and_minus_one_is_unlabelled(tmp_path):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=list(small.CLASSES))})
    rows = [{"img": row["image"], "label": row["label"] if n < 12 else -1} for n, row in enumerate(ROWS)]
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "rows.parquet")
    names, examples = counts(tmp_path / "rows.parquet", eval_size=2)
    assert (names, examples.labelled, examples.unlabelled) == (list(small.CLASSES), 10, 24)
    assert all(examples[n]["image"].mean((1, 2)).argmax() == examples[n]["label"] for n in range(10))


@pytest.mark.parametrize(
    ("spoil", "words", "message"),
    [
        (lambda root: (root / "train/red/1.png").write_text("no image"), [], r"red.1\.png is not a"),
        (lambda root: (root / "validation/red").rename(root / "validation/pink"), [], "'pink' is not among"),
        (lambda root: None, ["--labelled_samples=null"], "no unlabelled images"),
    ],
)
def test_bad_data_is_named_before_training(tmp_path, spoil, words, message):
    recipe = small.recipe("tcssl", tmp_path)
    spoil(tmp_path / "data")
    with pytest.raises(SystemExit, match=message):
        small.scl("train", recipe, *words)


@pytest.mark.parametrize(
    ("train", "validation"),
    [("training_set", "val_set"), ("labeled/train", "labeled/val"), ("Train/labelled", "Valid")],
)
def test_split_folders_are_no_classes(tmp_path, train, validation):
    small.write_swatches(tmp_path / "made")
    for source, target in (("train", train), ("validation", validation), ("test/red", "unlabeled_images")):
        shutil.copytree(tmp_path / "made" / source, tmp_path / "data" / target)
    names, examples = counts(tmp_path / "data")
    assert (names, examples.labelled, examples.unlabelled) == (["blue", "green", "red"], 33, 3)


@pytest.mark.parametrize(("name", "message"), [("test", "a class or a split"), ("RED", "look like one")])
def test_a_doubtful_class_is_named(tmp_path, name, message):
    root = small.write_swatches(tmp_path) / "train"
    (root / "blue").rename(root / name)
    with pytest.raises(InputError, match=message):
        counts(root)


def test_what_programs_write_for_a_missing_label_is_no_class(tmp_path):
    labels = ["scratch", "none"] * 4 + ["NA", "None", "#N/A", "NULL", "<NA>", "#REF!", ""]
    for number in range(len(labels)):
        small.swatch(0, number).save(tmp_path / f"{number}.png")
    lines = ["Defects", "File Name;Label", *(f"{number}.png;{label}" for number, label in enumerate(labels))]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    names, examples = counts(tmp_path, eval_size=1)
    assert (names, examples.labelled, examples.unlabelled) == (["none", "scratch"], 7, 7)


def test_the_fingerprint_is_the_one_that_stored_runs_resume_by():
    images = ImageSet.of_examples([{"image": Image.new("RGB", (4, 4), "red"), "label": 0}], FixedProcessor())
    assert images.fingerprint() == "775c8f23b7710b368b833166a133ff90"  # as release 0.2 gives it


class FixedProcessor:
    def __call__(self, images, return_tensors):
        return PROCESSOR(images, return_tensors=return_tensors)

    def to_json_string(self):
        return "{}"


def table(names, labels):
    features = datasets.Features({"image": datasets.Image(), "Label": datasets.ClassLabel(names=list(names))})
    rows = [{"image": small.swatch(small.CLASSES.index(label), n), "Label": label} for n, label in enumerate(labels)]
    return datasets.Dataset.from_list(rows, features)


def test_each_files_own_names_give_its_labels_and_an_unlabeled_file_has_none(tmp_path):
    for name, order in (
        ("a", small.CLASSES),
        ("b", small.CLASSES[::-1]),
        ("unlabeled", small.CLASSES),
        ("val", small.CLASSES),
    ):
        table(order, ["red", "red", "blue"]).to_parquet(tmp_path / f"{name}.parquet")
    assert counts(tmp_path)[1].labels == [0, 0, 2, 0, 0, 2, -100, -100, -100]


def test_a_data_sets_class_names_decide_and_not_their_order():
    images = ImageSet.of_examples(table(small.CLASSES[::-1], ["red", "blue"]), PROCESSOR)
    assert Examples(images, small.CLASSES).labels == [0, 2]
    assert Examples(images, ["LABEL_0", "LABEL_1", "LABEL_2"]).labels == [2, 0]


def test_a_run_of_warm_rounds_only_is_refused_and_a_second_run_tracks_anew(tmp_path):
    rows = [*ROWS[:6], *({"image": row["image"], "label": float("nan")} for row in ROWS[6:])]
    with pytest.raises(InputError, match="none is left after 4 warm"):
        trainer_for(tmp_path, rows, warm_rounds=4)
    trainer = trainer_for(tmp_path, rows)
    for _ in range(2):
        trainer.train()
        assert len(tiny.logged(trainer.state.log_history, "selected_share")) == 3
