import gc
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score
from torch.nn.functional import cross_entropy, interpolate
from transformers import AutoModelForSemanticSegmentation, TrainerCallback

from scl_hf import SCLForSemanticSegmentation, SCLTrainer, SegmentationConfig
from scl_hf.errors import InputError
from scl_hf.tasks.segmentation import resolution
from scl_hf.tasks.segmentation.model import Logits
from tests import small, tiny

CLASSES = dict(enumerate(small.CLASSES))
SMALL = {"encoder": "test_resnet", "hidden_size": 16, "train_sides": [64], "test_sides": [64], "classes": CLASSES}


def new(**settings):
    torch.manual_seed(0)
    return SCLForSemanticSegmentation(SegmentationConfig(**SMALL | settings)).eval()


def rows(seeds, sizes=((64, 64),)):
    return [dict(zip(("image", "mask"), small.scene(seed, *sizes[seed % len(sizes)]), strict=True)) for seed in seeds]


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    args = tiny.arguments(tmp_path_factory.mktemp("run"), max_steps=60, logging_steps=1000)
    trainer = SCLTrainer(new(), args, train_dataset=rows(range(24)))
    trainer.train()
    return trainer


@pytest.mark.parametrize(("steps", "sides"), [(1, [64]), (3, [32, 64, 96])])
def test_it_learns_and_its_metrics_are_scikit_learns_at_the_masks_resolution(trainer, steps, sides):
    model, test = trainer.model.eval(), rows(range(100, 105), [(45, 71), (90, 61)])
    model.config.update({"denoising_steps": steps, "test_sides": sides})
    metrics = trainer.evaluate(test)
    truth = np.concatenate([np.ravel(row["mask"]) for row in test])
    predicted = np.concatenate([model.segment(row["image"]).ravel() for row in test])
    pixels = truth[truth != 255], predicted[truth != 255]
    accuracy, miou = accuracy_score(*pixels), jaccard_score(*pixels, average="macro")
    assert [metrics[f"eval_{name}"] for name in ("pixel_accuracy", "miou", "score")] == pytest.approx(
        [accuracy, miou, (accuracy + miou) / 2]
    )
    assert miou > 0.8


def test_the_model_follows_a_true_hint_but_its_prediction_does_not_depend_on_the_mask():
    model, pixels = new(denoising_steps=3), torch.rand(2, 3, 64, 64)
    masks = [torch.full((2, 64, 64), value) for value in (0, 2, -100)]
    hinted = [model.denoise(model.encode(pixels), model.noise().hint_at(mask, 1, torch.arange(2))) for mask in masks]
    assert not torch.allclose(hinted[0].logits, hinted[1].logits, atol=1e-3)
    for mask in masks:
        assert torch.equal(model(pixels, mask).logits, model(pixels).logits)


def test_the_encoder_runs_once_for_both_hints_and_for_all_steps():
    model, calls = new(), []
    for name in ("encoder", "decoder"):
        getattr(model, name).register_forward_hook(lambda *_, name=name: calls.append(name))
    model(torch.rand(2, 3, 64, 64), denoising_steps=5)
    model.train()(torch.rand(2, 3, 64, 64), torch.zeros(2, 64, 64, dtype=torch.long), loss_only=True)
    assert calls == ["encoder", *["decoder"] * 5, "encoder", "decoder", "decoder"]


@given(st.integers(1, 7), st.integers(1, 4))
def test_the_losses_are_those_of_the_enlarged_prediction_over_labelled_pixels(side, factor):
    model = new(class_weights=[1.0, 2, 3], deep_supervision=0.4).train()
    first, second = torch.randn(2, 2, 3, side, side + 1)
    labels = torch.randint(4, (2, side * factor, (side + 1) * factor))
    labels[labels == 3] = -100
    large = [interpolate(logits, scale_factor=factor) for logits in (first, second)]
    main, early = (cross_entropy(logits, labels, torch.tensor([1.0, 2, 3]), reduction="none") for logits in large)
    torch.testing.assert_close(model.label_loss(Logits(first, second), labels), main + 0.4 * early)
    found = model.consistency_loss(Logits(first, None), Logits(second, None), labels)
    torch.testing.assert_close(found, (large[0] - large[1]).square().mean(1))


def test_unlabelled_pixels_get_random_hints_and_no_loss():
    model, labels = new().train(), torch.full((8, 128, 128), -100)
    [(hint, _)] = model.noise().draw(labels, torch.arange(8)[None], 0)
    assert (hint.value.flatten().bincount() / hint.value.numel()).tolist() == pytest.approx([1 / 3] * 3, abs=0.02)
    assert model(torch.rand(8, 3, 64, 64), labels, loss_only=True).loss == 0


def test_enlarging_a_few_classes_at_a_time_gives_the_whole_argmax(monkeypatch):
    monkeypatch.setattr(resolution, "MOST_VALUES", 2 * 33 * 47)
    logits = torch.randn(7, 5, 6)
    expected = interpolate(logits[None], (33, 47), mode="bilinear")[0].argmax(0)
    assert torch.equal(resolution.class_map(logits, (33, 47)), expected)


def test_evaluation_memory_does_not_grow_with_the_images(tmp_path):
    held = []

    class Watcher(TrainerCallback):
        def on_prediction_step(self, *args, **kwargs):
            if len(held) in (2, 30):
                gc.collect()
                held.append(sum(x.numel() for x in gc.get_objects() if type(x) is torch.Tensor))
            else:
                held.append(None)

    args = tiny.arguments(tmp_path, per_device_eval_batch_size=1)
    SCLTrainer(new(), args, callbacks=[Watcher()]).evaluate(rows(range(33)))
    assert held[30] - held[2] < 100  # a mask has 4,096 values


@pytest.mark.parametrize(
    ("settings", "stride"),
    [
        ({"encoder": "resnet26", "output_stride": 8, "decoder": "ppm", "deep_supervision": 0.4}, 8),
        ({"encoder": "hrnet_w18_small", "decoder": "c1"}, 4),
        ({"encoder": "mobilenetv2_050", "output_stride": 8, "decoder": "c1", "deep_supervision": 0.4}, 8),
        ({"encoder": "test_convnext"}, 4),
        ({"encoder": "test_vit"}, None),
        pytest.param({"encoder": "swin_tiny_patch4_window7_224"}, None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_encoders_train_on_one_image_and_reload_by_name(settings, stride, tmp_path):
    model, pixels = new(**settings), torch.rand(1, 3, 64, 96)
    model.train()(pixels, torch.randint(3, (1, 64, 96)), loss_only=True).loss.backward()
    assert all(weight.grad is not None for weight in model.decoder.parameters())
    model.eval().save_pretrained(tmp_path)
    logits = AutoModelForSemanticSegmentation.from_pretrained(tmp_path)(pixels).logits
    torch.testing.assert_close(logits, model(pixels).logits)
    assert stride is None or logits.shape == (1, 3, 64 // stride, 96 // stride)


def test_a_stored_config_cannot_name_a_repository_as_its_encoder():
    with pytest.raises(InputError, match="timm has no model"):
        new(encoder="local-dir:somewhere")


def test_predict_writes_the_users_own_values_at_the_images_upright_size(tmp_path):
    new(classes={3: "$a$", 7: "b"}).save_pretrained(tmp_path / "model")
    (exif := Image.Exif())[0x0112] = 6
    (tmp_path / "in").mkdir()
    small.scene(0, 45, 71)[0].convert("CMYK").save(tmp_path / "in/a.JPG", exif=exif)
    for _ in range(2):  # the second time finds its own output among the inputs
        small.scl(
            "predict",
            tmp_path / "model",
            tmp_path / "in",
            "--output_dir",
            tmp_path / "in",
            "--show_steps",
            "--denoising_steps=3",
        )
    assert sorted(os.listdir(tmp_path / "in")) == [
        ".scl-predictions.json",
        "a.JPG",
        "a.JPG.overlay.png",
        "a.JPG.predicted.png",
        "a.JPG.steps.png",
    ]
    mask = np.asarray(Image.open(tmp_path / "in/a.JPG.predicted.png"))
    assert mask.shape == (71, 45)
    assert set(mask.ravel()) <= {3, 7}


def test_segment_leaves_a_model_in_training_mode_as_it_is():
    model, photo = new().train(), small.scene(0)[0]
    np.testing.assert_array_equal(model.segment(photo), new().segment(photo))
    torch.testing.assert_close(model.state_dict(), new().state_dict())
    assert model.training


def test_trainer_predicts_for_images_of_several_sizes(trainer):
    output = trainer.predict(rows(range(3), [(45, 71), (90, 61)]))
    assert [labels.shape[1:] for labels in output.label_ids] == [(45, 71), (90, 61), (45, 71)]
    assert len(output.predictions) == 3
