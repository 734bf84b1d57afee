"""Small data and recipes for the graph and image tasks."""

import json
from pathlib import Path

import numpy as np
import timm
import yaml
from PIL import Image
from transformers import AutoModelForImageClassification, ConvNextImageProcessor, ResNetConfig, ViTConfig

from scl_hf.cli.main import main

COLOURS = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200]])
CLASSES = ("red", "green", "blue")
QUIET = {"bf16": False, "disable_tqdm": True, "logging_steps": 1, "report_to": "none", "use_cpu": True}


def noisy(colours, random):
    return Image.fromarray((colours + random.normal(0, 20, colours.shape)).clip(0, 255).astype(np.uint8))


def scene(seed, height=64, width=64):
    """An image whose colours give its classes away, and its mask, with an unlabelled corner."""
    random = np.random.default_rng(seed)
    mask = np.asarray(
        Image.fromarray(random.integers(3, size=(3, 3), dtype=np.uint8)).resize((width, height), 0)
    ).copy()
    photo = noisy(COLOURS[mask], random)
    mask[:5, :5] = 255
    return photo, Image.fromarray(mask)


def write_scenes(root, counts=(("train", 8), ("validation", 3), ("test", 3))):
    for offset, (split, count) in enumerate(counts):
        for kind in ("images", "masks"):
            (root / split / kind).mkdir(parents=True)
        for number in range(count):
            for kind, image in zip(("images", "masks"), scene(100 * offset + number), strict=True):
                image.save(root / split / kind / f"{number}.png")
    return root


def swatch(label, seed):
    return noisy(np.broadcast_to(COLOURS[label], (32, 32, 3)), np.random.default_rng([label, seed]))


def write_swatches(root):
    for offset, (split, count) in enumerate((("train", 11), ("validation", 3), ("test", 3))):
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                swatch(label, 100 * offset + number).save(root / split / name / f"{number}.png")
    return root


def save_classifier(kind, folder):
    if kind == "timm":
        timm.models.save_for_hf(timm.create_model("test_resnet"), str(folder), safe_serialization=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"model_args": None}))  # as on the Hub
        return
    config = {
        "vit": ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=32),
        "resnet": ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic"),
    }[kind]
    AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(folder)


def keys(task, folder):
    if task == "nbody":
        return {"train_systems": 16, "validation_systems": 7, "test_systems": 7, "hidden_size": 8, "augment": True}
    if task == "mis":
        counts = {"train_graphs": 16, "validation_graphs": 3, "test_graphs": 3}
        return counts | {"label_seconds": 0.005, "reference_seconds": 0.005, "hidden_size": 8, "num_layers": 2}
    if task == "segmentation":
        sizes = {"train_sides": [48, 64], "test_sides": [64], "crop_size": 64, "color_jitter": 0.1, "hidden_size": 16}
        return sizes | {
            "dataset_name": str(write_scenes(folder / "data")),
            "encoder": "test_resnet",
            "pretrained": False,
        }
    rounds = {"round_size": 16, "warm_rounds": 1, "labelled_samples": 6, "max_steps": 10}
    return rounds | {"dataset_name": str(write_swatches(folder / "data")), "model_name_or_path": "small-convnet"}


def recipe(task, folder):
    values = {"task": task, "output_dir": str(folder / "out"), "max_steps": 4, "learning_rate": 0.003}
    values |= {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 2, "adam_epsilon": 1e-4}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(QUIET | values | keys(task, folder)))
    return str(folder / "recipe.yaml")


def an_input(task, folder):
    """A file for `scl predict`."""
    if task in ("segmentation", "tcssl"):
        scene(7, 45, 71)[0].save(path := folder / "photo.jpg")
    elif task == "mis":
        (path := folder / "ring.txt").write_text("a b\nb c\nc d\nd a\n")
    else:
        (path := folder / "two.csv").write_text("x,y,z,vx,vy,vz,charge\n0,0,0,1,0,0,1\n1,1,1,0,1,0,-1\n")
    return str(path)


def scl(*words):
    main([str(word) for word in words])


def results(folder):
    return json.loads(Path(folder, "all_results.json").read_text())


def history(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]


def scores(model, output_dir, *words):
    scl("evaluate", model, "--output_dir", output_dir, *words)
    return saved_scores(output_dir)


def saved_scores(folder):
    (path,) = Path(folder).glob("scores-*.json")
    return json.loads(path.read_text())["scores"]
