"""What a release stored still opens, and gives the outputs that were recorded with it."""

import json
from pathlib import Path

import networkx
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, ViTImageProcessor

from scl_hf import ConvNetConfig, ConvNetForImageClassification, SCLForCausalLM, TCSSLTrainer, TCSSLTrainingArguments
from scl_hf.tasks.mis import Graph
from scl_hf.tasks.mis.batch import as_example, collate
from scl_hf.tasks.mis.data import GraphOptions, load_graphs
from scl_hf.tasks.nbody.simulator import benchmark
from tests import small

STORED = Path(__file__).with_name("stored")
FORMATS = [STORED / "format-1"]  # only language models have a later one


@pytest.mark.parametrize("kind", ["model", "adapter"])
@pytest.mark.parametrize(("version", "loader"), [(1, AutoModelForCausalLM), (1, SCLForCausalLM), (2, SCLForCausalLM)])
def test_a_stored_model_gives_its_recorded_logits_and_tokens(version, loader, kind, monkeypatch):
    monkeypatch.chdir(STORED / f"format-{version}")  # the adapter names its base by a relative path
    expected, ids = json.loads(Path("expected.json").read_text())[kind], torch.tensor([[0, 40, 41, 42]])
    model = loader.from_pretrained(kind)
    assert model(input_ids=ids).logits[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-4)
    tokens = model.generate(input_ids=ids, denoising_steps=5, max_new_tokens=12, eos_token_id=None)
    assert tokens[0].tolist() == expected["five_steps"]


def recorded(folder, name):
    return json.loads((folder / "tasks.json").read_text())[name]


def outputs(path):
    waves = torch.arange(3 * 64 * 64).sin()
    inputs = {
        "nbody": {
            "positions": waves[:9].view(1, 3, 3),
            "velocities": waves[9:18].view(1, 3, 3),
            "charges": waves[None, 2:5],
        },
        "mis": collate([as_example(Graph.from_networkx(networkx.lollipop_graph(4, 3)))]),
    }.get(path.name.partition("-")[0], {"pixel_values": waves.abs().view(1, 3, 64, 64)})
    model = (AutoModelForImageClassification if path.name == "convnet" else AutoModel).from_pretrained(path)
    return model(**inputs).logits.flatten()[:9].tolist()


@pytest.mark.parametrize(
    "path", [path for folder in FORMATS for path in sorted(folder.glob("tasks/*"))], ids=lambda path: path.name
)
def test_a_stored_graph_or_image_model_gives_its_recorded_outputs(path):
    assert outputs(path) == pytest.approx(recorded(path.parents[1], path.name), abs=1e-4)


def tcssl_trainer(folder):
    torch.manual_seed(0)
    model = ConvNetForImageClassification(ConvNetConfig(stem_size=4, hidden_sizes=[4], blocks=1, num_labels=3))
    rounds = {"num_train_epochs": 3, "warm_rounds": 1, "round_size": 8, "per_device_train_batch_size": 4}
    args = TCSSLTrainingArguments(str(folder), save_steps=3, learning_rate=0.01, **small.QUIET | rounds)
    rows = [{"image": small.swatch(n % 3, n), "label": n if n < 3 else None} for n in range(9)]
    return TCSSLTrainer(model, args, None, rows, None, ViTImageProcessor(size={"height": 8, "width": 8}))


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_tcssl_checkpoint_resumes_to_its_recorded_scores(folder, tmp_path):
    trainer = tcssl_trainer(tmp_path)
    trainer.train(str(folder / "tcssl-checkpoint"))
    assert trainer.tracker.consistency.tolist() == pytest.approx(recorded(folder, "resumed"), rel=0.02, abs=1e-4)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_stored_generated_data_is_read_and_not_made_again(folder, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr("filelock.FileLock", None)
    assert benchmark("test", 2).sum() == pytest.approx(recorded(folder, "systems"))
    (example,) = load_graphs(GraphOptions(test_graphs=1), "test")
    assert example["labels"].nonzero()[0].tolist() == recorded(folder, "set")
