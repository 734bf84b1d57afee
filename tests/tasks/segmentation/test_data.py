import io
import os
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from scl_hf import SCLForSemanticSegmentation, SegmentationConfig
from scl_hf.errors import InputError
from scl_hf.tasks.segmentation.data import PairOptions, find_classes, pair_splits
from scl_hf.tasks.segmentation.pairs import as_pairs, open_mask
from scl_hf.tasks.segmentation.samples import AugmentedSamples, Samples
from tests import small


def load(root, split="train", **keys):
    options = PairOptions(dataset_name=str(root), **keys)
    pairs = pair_splits(options).load(split)
    return pairs, *find_classes(options, pairs)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("{split}/images/{n}.png", "{split}/masks/{n}.png"),
        ("Images/{split}/City/A{n}.PNG", "Annotations/{split}/City/a{n}.png"),
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("{split}_images/{n}.bmp", "{split}_masks/{n}_mask.tif"),
        ("{split}/{n}.png", "{split}/{n}_mask.png"),
    ],
)
def test_folders_pair_each_image_with_its_own_mask(tmp_path, photo, mask):
    for split, numbers in (("train", range(3)), ("val", range(3, 5))):
        for n in numbers:
            for pattern, image in zip((photo, mask), small.scene(n), strict=True):
                save(image, tmp_path / pattern.format(split=split, n=n % 3))
    pairs = load(tmp_path, "validation")[0]
    assert len(pairs) == 2
    for index in range(2):
        for found, expected in zip(pairs.open(index), small.scene(3 + index), strict=False):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("kind", ["parquet", "saved", "csv"])
def test_tables_give_the_same_pairs_as_folders(tmp_path, kind):
    root = small.write_scenes(tmp_path / "folders")
    files = {
        key: sorted(map(str, (root / "train" / name).iterdir()))
        for key, name in (("Image", "images"), ("annotation", "masks"))
    }
    content = {
        key: [{"bytes": Path(path).read_bytes(), "path": None} for path in paths] for key, paths in files.items()
    }
    table = datasets.Dataset.from_dict(content, datasets.Features(dict.fromkeys(files, datasets.Image())))
    target = tmp_path / f"table.{kind}"
    if kind == "csv":
        rows = (";".join(os.path.relpath(path, tmp_path) for path in row) for row in zip(*files.values(), strict=True))
        target.write_text("\n".join(["\ufeffImage;Mask", *rows]), encoding="utf-8")
    else:
        (table.to_parquet if kind == "parquet" else table.save_to_disk)(str(target))
    parts = [load(target, split, eval_size=2)[0] for split in ("train", "validation")]
    assert [len(part) for part in parts] == [6, 2]
    assert {facts.hash for part in parts for facts in part.facts} == {facts.hash for facts in load(root)[0].facts}


@given(st.integers(0, 99), st.sampled_from(["L", "P", "LA", "RGB", "RGBA", "I;16"]))
def test_a_masks_values_survive_every_mode(seed, mode):
    values = np.random.default_rng(seed).integers(256, size=(5, 7), dtype=np.uint8)
    image = Image.fromarray(values).convert(mode)
    if mode == "P":
        image.putpalette(np.random.default_rng(0).bytes(768))
    image.save(file := io.BytesIO(), "PNG")
    np.testing.assert_array_equal(open_mask(file.getvalue(), "mask"), values)


def test_a_lossless_webp_mask_is_read_and_a_lossy_one_in_a_data_set_is_refused():
    image, mask = small.scene(0)
    mask.save(exact := io.BytesIO(), "WEBP", lossless=True)
    np.testing.assert_array_equal(open_mask(exact.getvalue(), "mask"), mask)
    mask.save(lossy := io.BytesIO(), "WEBP")
    features = datasets.Features({"image": datasets.Image(), "mask": datasets.Image()})
    dataset = datasets.Dataset.from_list([{"image": image, "mask": lossy.getvalue()}], features)
    with pytest.raises(InputError, match="is a lossy WebP"):
        as_pairs(dataset).open(0)


def test_a_large_image_is_segmented_shrunk_and_its_mask_has_the_full_size(monkeypatch):
    model = SCLForSemanticSegmentation(
        SegmentationConfig(encoder="test_resnet", classes={0: "a", 7: "b"}, test_sides=[64])
    )
    image = small.scene(0, 64, 96)[0]
    expected = model.eval().segment(image).repeat(2, 0).repeat(2, 1)
    monkeypatch.setattr("scl_hf.data.images.LARGE", 10_000)
    monkeypatch.setattr("scl_hf.data.images.SHRUNK", 64 * 96)
    np.testing.assert_array_equal(model.segment(image.resize((192, 128), Image.Resampling.NEAREST)), expected)


SPOILED = {
    "is a colour mask": lambda path: small.scene(0)[0].save(path),
    r"images.2\.png has no mask": Path.unlink,
    "is 10 × 20 pixels, and its image 64 × 64": lambda path: Image.new("L", (10, 20)).save(path),
    "holds the value 9": lambda path: Image.new("L", (64, 64), 9).save(path),
    "is a JPEG": lambda path: Image.new("L", (64, 64)).save(path, "JPEG"),
    "is a lossy WebP": lambda path: Image.open(path).save(path, "WEBP"),
    "is an AVIF": lambda path: Image.open(path).save(path, "AVIF"),
    "has more than 50,000,000 pixels": lambda path: Image.new("1", (7_100, 7_100)).save(path),
    "cannot be read": lambda path: path.write_bytes(path.read_bytes()[:60]),
}


@pytest.mark.parametrize("message", SPOILED)
def test_a_bad_mask_is_named_before_the_model_is_made(tmp_path, message):
    recipe = small.recipe("segmentation", tmp_path)
    SPOILED[message](tmp_path / "data/validation/masks/2.png")
    with pytest.raises(SystemExit, match=message) as stopped:
        small.scl("train", recipe, "--encoder=none_such")
    assert "2.png" in str(stopped.value)


def test_black_and_white_masks_are_not_taken_for_one_class_and_unlabelled_pixels(tmp_path):
    for n in range(3):
        photo, mask = small.scene(n)
        save(photo, tmp_path / f"images/{n}.png")
        save(mask.point(lambda value: 255 * (value > 0)), tmp_path / f"masks/{n}.png")
    with pytest.raises(InputError, match="unlabelled_index: -1"):
        load(tmp_path)
    assert load(tmp_path, unlabelled_index=-1)[1] == {0: "0", 255: "255"}


def test_ade20ks_zero_is_unlabelled_and_its_classes_count_from_one(tmp_path):
    values = np.array([[0, 1], [2, 3]], np.uint8)
    for split in ("training", "validation"):
        save(Image.new("RGB", (2, 2)), tmp_path / f"images/{split}/a.jpg")
        save(Image.fromarray(values), tmp_path / f"annotations/{split}/a.png")
    (tmp_path / "objectInfo150.txt").write_text(
        "Idx\tRatio\tName\n1\t0.5\twall\n2\t0.3\tbuilding, edifice\n3\t0.2\tsky\n"
    )
    pairs, classes, unlabelled = load(tmp_path)
    assert classes == {1: "wall", 2: "building", 3: "sky"}
    labels = Samples(pairs, SegmentationConfig(classes=classes, unlabelled_index=unlabelled))[0]["labels"]
    assert labels.tolist() == [[-100, 0], [1, 2]]


def test_augmentation_moves_the_mask_with_the_image_and_varies_by_epoch():
    pairs = as_pairs([dict(zip(("image", "mask"), small.scene(0, 90, 130), strict=True))])
    config = SegmentationConfig(classes=dict(enumerate(small.CLASSES)), train_sides=[50, 120], crop_size=64)
    samples, seen = AugmentedSamples(pairs, config, 0), set()
    for epoch in range(8):
        samples.set_epoch(epoch)
        pixels, labels = samples[0].values()
        assert (pixels.argmax(0) == labels)[labels >= 0].float().mean() > 0.95
        seen.add(labels.numpy().tobytes())
    assert len(seen) == 8


@pytest.mark.skipif("SCL_DATA_DIR" not in os.environ, reason="needs CamVid and the ADE20K samples")
@pytest.mark.parametrize(
    ("name", "count", "classes", "unlabelled"), [("camvid", 101, 11, 11), ("ADEChallengeData2016", 3, 150, 0)]
)
def test_the_real_data_needs_no_keys(name, count, classes, unlabelled):
    pairs, found, index = load(Path(os.environ["SCL_DATA_DIR"], "segmentation", name), "validation")
    assert (len(pairs), len(found), index) == (count, classes, unlabelled)


def test_the_outer_folder_decides_the_split(tmp_path):
    for split in ("train", "val"):
        for kind, image in zip(("images", "masks"), small.scene(0), strict=True):
            save(image, tmp_path / split / kind / "train_station/0.png")
    assert [len(load(tmp_path, split)[0]) for split in ("train", "validation")] == [1, 1]


def test_tables_beside_the_images_decide_the_splits_and_the_list_names_the_classes(tmp_path):
    small.write_scenes(tmp_path, [("all", 3)])
    for name, numbers in (("train", [0]), ("val", [1]), ("test", [2])):
        (tmp_path / f"{name}.csv").write_text(
            "image,mask\n" + "".join(f"all/images/{n}.png,all/masks/{n}.png" for n in numbers)
        )
    (tmp_path / "id2label.json").write_text('{"0": "a", "1": "b", "2": "void", "255": "c"}')
    pairs, classes, unlabelled = load(tmp_path)
    assert (len(pairs), classes, unlabelled) == (1, {0: "a", 1: "b", 255: "c"}, 2)


def test_grey_levels_are_not_guessed_at(tmp_path):
    for n in range(3):
        photo, mask = small.scene(n)
        save(photo, tmp_path / f"images/{n}.png")
        save(mask.point(lambda value: min(255, 128 * value)), tmp_path / f"masks/{n}.png")
    with pytest.raises(InputError, match="0, 128, 255, so 255 may be a class"):
        load(tmp_path)


def test_evaluate_takes_another_unlabelled_index_and_refuses_other_class_names(tmp_path):
    config = SegmentationConfig(encoder="test_resnet", test_sides=[64], id2label=dict(enumerate(small.CLASSES)))
    SCLForSemanticSegmentation(config).save_pretrained(tmp_path / "model")
    root = small.write_scenes(tmp_path / "data", [("test", 1)])
    small.scene(0)[1].point(lambda value: min(value, 9)).save(root / "test/masks/0.png")
    words = ["--dataset_name", root, "--unlabelled_index=9"]
    assert 0 < small.scores(tmp_path / "model", tmp_path, *words)["pixel_accuracy"]["1 step"] < 1
    (root / "id2label.json").write_text('{"0": "green", "1": "red"}')
    with pytest.raises(SystemExit, match="calls the value 0 'green', not 'red'"):
        small.scl("evaluate", tmp_path / "model", *words)
