"""What a release stored still opens, and gives the outputs that were recorded with it.

`stored/format-1` is from release 0.2 and `stored/format-2` from 0.3. `stored/write.py` adds today's examples. The
checkpoints and runs of format 1 are resumed in `lm/test_format1.py` and `training/test_output_folder.py`.
"""

import json
import re
import shutil
from pathlib import Path

import networkx
import pytest
import torch
from safetensors import safe_open
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, ViTImageProcessor

from scl_hf import ConvNetConfig, ConvNetForImageClassification, SCLForCausalLM, TCSSLTrainer, TCSSLTrainingArguments
from scl_hf.data import record
from scl_hf.drafter import DrafterConfig
from scl_hf.lm.config import SCLConfig
from scl_hf.report import results, scoring
from scl_hf.tasks.mis import Graph
from scl_hf.tasks.mis import data as graph_data
from scl_hf.tasks.mis.batch import as_example, collate
from scl_hf.tasks.mis.data import GraphOptions, load_graphs
from scl_hf.tasks.nbody import simulator
from scl_hf.tasks.nbody.simulator import benchmark
from scl_hf.tasks.tcssl import trainer as tcssl_training
from tests import small
from tests.folders import snapshot

STORED = Path(__file__).with_name("stored")
FORMATS = [STORED / "format-1"]  # the graph and image tasks have no later one
ANSWERING = ("--max_new_tokens=6", "--dtype=float32")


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


def count_with_drafts(folder):
    """The 20 tokens that follow "A", and the passes of the model that they took."""
    model, passes = SCLForCausalLM.from_pretrained(folder), []
    model.get_output_embeddings().register_forward_hook(lambda *_: passes.append(1))
    tokens = model.generate(input_ids=torch.tensor([[0, 20, 222, 34]]), max_new_tokens=20, draft_tokens=7)
    return tokens[0, 4:].tolist(), len(passes)


def test_a_stored_drafter_saves_its_model_as_many_passes_as_it_did():
    folder = STORED / "format-2/counting"
    tokens, passes = count_with_drafts(folder)
    assert tokens == list(range(35, 55))
    assert passes <= json.loads((folder / "expected.json").read_text())["passes"] <= 12


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A copy of the folder in which the runs, scores, predictions and reports were made."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-1/runs", tmp_path / "home"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def test_a_stored_run_of_format_2_resumes_to_the_loss_of_its_unbroken_run(home, caplog):
    folder = shutil.copytree(STORED / "format-2/unfinished", Path("stopped"))
    small.scl("train", "recipe.yaml", "--output_dir", folder, "--save_total_limit=1")
    assert "Resuming from stopped/checkpoint-2" in caplog.text
    expected = json.loads((folder / "expected.json").read_text())["eval_loss"]
    assert small.results(folder)["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert not (folder / "checkpoint-2").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_stored_scores_are_shown_with_their_model_in_place_of_a_stored_report(home, version, monkeypatch, capsys):
    scores = shutil.copytree(STORED / f"format-{version}/scores", Path("finished/_evaluation/stored"))
    report = shutil.copytree(STORED / f"format-{version}/report", Path("report"))
    assert list(report.glob("*.png"))
    monkeypatch.setattr("scl_hf.report.plots.draw", lambda *_: [])
    small.scl("report", "finished", "--limit=0", "--output_dir", report)
    summary, printed = json.loads((scores / "results.json").read_text()), capsys.readouterr().out
    assert summary["benchmark"] in printed
    assert "other weights" not in printed
    assert summary["benchmark"] in (report / "report.html").read_text()
    assert not list(report.glob("*.png"))
    result = results.Result.load(scores)
    assert len(result.answers) == 3
    for name, metric in summary["metrics"].items():
        assert result.sample(name).mean == pytest.approx(metric["value"])


def test_stored_predictions_are_kept_and_equal_those_for_a_copy_of_their_input(home):
    stored = snapshot(shutil.copytree(STORED / "format-2/predictions", Path("predictions")))
    small.scl("predict", "finished", "rows.jsonl", *ANSWERING)
    now, name = snapshot(Path("predictions")), "rows.jsonl.answers.jsonl"
    assert now[name] == now[f"home/{name}"] == stored[name]


def test_the_stored_scores_of_a_graph_model_are_those_that_it_gets_today(home):
    small.scl("evaluate", "nbody-finished", "--denoising_steps", 1, 2, "--output_dir=scores")
    (now,) = (json.loads(path.read_text()) for path in Path("scores").glob("scores-*.json"))
    (then,) = (json.loads(path.read_text()) for path in STORED.glob("format-1/task-scores/scores-*.json"))
    assert then.keys() <= now.keys()
    assert now["weights"] == then["weights"]
    for row, metrics in then["scores"].items():
        assert {name: now["scores"][row][name] for name in metrics} == pytest.approx(metrics, rel=1e-4)


def version_of(path):
    if path.is_dir():
        return int(path.name.split("-")[1])
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return int(file.metadata()["format_version"])
    return json.loads(path.read_text())["format_version"]


@pytest.mark.parametrize(
    ("pattern", "newest"),
    [
        ("model/scl/config.json", SCLConfig.newest_format),
        ("adapter/scl/config.json", SCLConfig.newest_format),
        ("*/drafter/scl/config.json", DrafterConfig.newest_format),
        ("tasks/*/config.json", ConvNetConfig.newest_format),
        ("*/tcssl.safetensors", tcssl_training.FORMAT_VERSION),
        ("cache/scl_hf/nbody-*", simulator.FORMAT_VERSION),
        ("cache/scl_hf/mis-*", graph_data.FORMAT_VERSION),
        ("unfinished/_run.json", record.FORMAT_VERSION),
        ("predictions/.scl-predictions.json", record.FORMAT_VERSION),
        ("report/.scl-report.json", record.FORMAT_VERSION),
        ("scores/results.json", results.FORMAT_VERSION),
        ("task-scores/scores-*.json", scoring.FORMAT_VERSION),
    ],
)
def test_the_version_that_is_written_today_has_a_stored_example(pattern, newest):
    assert newest in map(version_of, STORED.glob(f"format-*/{pattern}"))


def test_no_stored_example_names_a_folder_of_the_machine_that_wrote_it():
    files = {name: content for name, content in snapshot(STORED).items() if name.startswith("format-")}
    assert [name for name, content in files.items() if re.search(rb"/(home|root|tmp|Users|var|work)/", content)] == []
