"""A run touches only what it wrote."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import TrainerCallback

from scl_hf import SCLTrainer
from scl_hf.data import load_splits
from scl_hf.errors import InputError
from scl_hf.training.recipe import load_recipe
from scl_hf.training.run import run_recipe
from tests import small, tiny
from tests.folders import fill, interrupt, snapshot
from tests.small import scl

STORED = Path(__file__).parents[1] / "stored/format-1/runs"
LOOKALIKES = (
    *("survey_results.json", "eval_results.json", "best_model_backup.safetensors", "model_old.safetensors"),
    *("tokenizer_notes.txt", "README.txt", "recipe.yml", "config.json.bak", "_notes", ".env", "train.log", "[a]*.json"),
    *("runs/old/private.jsonl", "runs/Jan01_host/events.out.tfevents.1", "scl/notes.txt", "drafter/config.json"),
    *("checkpoint-best/model.safetensors", "checkpoint-2/notes.txt", "checkpoint-2-copy/complete", "checkpoint-7"),
    *("checkpoint-900/trainer_state.json", "checkpoint-900/complete", "predictions.csv", "old.csv.predicted.csv"),
)
BEST = ["--eval_strategy=steps", "--eval_steps=1", "--load_best_model_at_end"]


@pytest.mark.parametrize("seed", range(3))
def test_no_command_changes_or_uploads_a_foreign_file(connected_hub, recipe, tmp_path, seed):
    draw, out, foreign = random.Random(seed), tmp_path / "out", {}
    if particles := seed == 0:  # only such a model predicts for files, and only a language model is exported
        recipe = small.recipe("nbody", tmp_path)
    words = ["train", recipe, "--save_steps=1", "--save_total_limit=1", "--push_to_hub", "--hub_model_id=owner/tuned"]
    words += [f"--hub_strategy={draw.choice(['every_save', 'all_checkpoints'])}", *BEST * (seed % 2)]
    commands = [
        lambda: interrupt(2, *words),
        lambda: scl(*words),
        lambda: scl(*words, "--overwrite_output_dir", *["--use_peft"] * (seed == 1)),
        lambda: (
            scl("predict", out, small.an_input("nbody", tmp_path), "--output_dir", out)
            if particles
            else scl("export", out, out / "runs")
        ),
        lambda: scl("push", out, "owner/later"),
    ]
    names = draw.sample(LOOKALIKES, len(LOOKALIKES))
    for command, count in zip(commands, (12, 18, 22, 24, 24), strict=True):
        new = {name: b"PRIVATE" + draw.randbytes(8) for name in names[len(foreign) : count]}
        foreign |= new
        fill(out, new)
        command()
        assert foreign.items() <= snapshot(out).items()
    assert not [name for name, content in connected_hub.uploads if b"PRIVATE" in content or ".predicted" in name]
    assert {"recipe.yaml", "all_results.json"} <= connected_hub.repos["owner/later"].keys()
    assert (out / ("two.csv.predicted.csv" if particles else "runs/model.safetensors")).exists()
    assert len(list(out.glob("checkpoint-*/optimizer.pt"))) == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("README.md", []),
        ("recipe.yaml", []),
        ("tokenizer.json", ["--overwrite_output_dir"]),
        ("model.safetensors", ["--overwrite_output_dir"]),
        ("adapter_model.safetensors", ["--use_peft"]),
        ("checkpoint-4/optimizer.pt", []),
    ],
)
def test_a_name_clash_is_refused_before_the_first_step(recipe, tmp_path, monkeypatch, name, words):
    monkeypatch.chdir(fill(tmp_path / "out", {name: b"mine"}))
    monkeypatch.setattr(SCLTrainer, "training_step", None)
    with pytest.raises(SystemExit, match=f"^scl: {name} was not written by scl-hf"):
        scl("train", recipe, "--output_dir", ".", *words)
    assert snapshot(tmp_path / "out") == {name: b"mine"}


def test_every_file_of_a_model_is_known_before_training(recipe, tmp_path):
    for kind in ("false", "true"):
        trainer, _ = run_recipe(load_recipe(recipe, ["--use_peft", kind, "--overwrite_output_dir", "--max_steps=1"]))
        for name in trainer.output_folder.names("model"):
            trainer.args.output_dir = str(fill(tmp_path / f"{kind}-{name}".replace("/", "-"), {name: b"mine"}))
            with pytest.raises(InputError, match=f"{name} was not written"):
                trainer.check_output_folder(None)


def test_overwriting_stops_at_an_edited_card_before_it_deletes_anything(recipe, tmp_path):
    scl("train", recipe, "--max_steps=1")
    before = snapshot(fill(tmp_path / "out", {"README.md": b"# My words"}))
    with pytest.raises(SystemExit, match=r"README\.md has changed since scl-hf wrote it"):
        scl("train", recipe, "--overwrite_output_dir")
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("words", [["--save_total_limit=1"], ["--overwrite_output_dir"]], ids=["resume", "overwrite"])
def test_a_checkpoint_that_was_moved_behind_a_link_serves_and_is_kept(recipe, tmp_path, caplog, words):
    interrupt(2, "train", recipe, "--save_steps=2")
    before = snapshot(moved := (tmp_path / "out/checkpoint-2").rename(tmp_path / "other-disk"))
    (tmp_path / "out/checkpoint-2").symlink_to(moved)
    scl("train", recipe, "--save_steps=2", *words)
    assert ("Resuming" in caplog.text) == ("--overwrite_output_dir" not in words)
    assert snapshot(moved) == before
    assert not (tmp_path / "out/checkpoint-2").is_symlink()


def python_trainer(folder, callbacks=None, **overrides):
    args = tiny.arguments(folder, **{"save_strategy": "steps", "save_steps": 1} | overrides)
    return SCLTrainer(tiny.model(), args, None, tiny.rows(8), tiny.rows(2), tiny.tokenizer(), callbacks=callbacks)


def test_the_python_api_rotates_only_its_own_checkpoints_and_may_run_again(tmp_path):
    class Logger(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            fill(Path(args.output_dir), {"runs/events": b"%d" % state.global_step})

    mine = {"checkpoint-best/model.safetensors": b"mine", "checkpoint-77/model.safetensors": b"mine"}
    fill(tmp_path, mine)
    for steps in (3, 2):
        best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        trainer = python_trainer(tmp_path, [Logger()], save_total_limit=1, max_steps=steps, **best)
        trainer.train()
        trainer.save_model()
        assert [str(path.parent) for path in tmp_path.glob("*/complete")] == [trainer.state.best_model_checkpoint]
    assert (mine | {"runs/events": b"2"}).items() <= snapshot(tmp_path).items()


def test_the_python_api_replaces_no_file_of_the_users_and_no_run_of_a_recipe(recipe, tmp_path):
    trainer = python_trainer(fill(tmp_path / "mine", {"tokenizer.json": b"mine", "eval_results.json": b"mine"}))
    for work in (trainer.train, trainer.save_model, lambda: trainer.save_metrics("eval", {})):
        with pytest.raises(InputError, match="was not written by scl-hf"):
            work()
    assert trainer.state.global_step == 0
    assert [path.read_bytes() for path in (tmp_path / "mine").glob("*.json")] == [b"mine"] * 2
    scl("train", recipe, "--max_steps=1")
    with pytest.raises(InputError, match="holds a run of `scl train`"):
        python_trainer(tmp_path / "out").train()


def test_predict_replaces_its_own_table_but_not_the_users(tmp_path):
    model = Path(__file__).parents[1] / "stored/format-1/tcssl-checkpoint"
    words = ["predict", model, small.an_input("tcssl", tmp_path), "--output_dir", tmp_path]
    scl(*words)
    scl(*words)
    assert "photo.jpg" in (tmp_path / "predictions.csv").read_text()
    fill(tmp_path, {"predictions.csv": b"mine"})
    with pytest.raises(SystemExit, match=r"predictions\.csv has changed"):
        scl(*words)
    assert (tmp_path / "predictions.csv").read_bytes() == b"mine"


def test_an_export_into_the_working_folder_leaves_that_folder_in_place(scl_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scl("export", scl_folder, ".")
    assert Path("model.safetensors").read_bytes() == Path(scl_folder, "model.safetensors").read_bytes()


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Runs of release 0.2, each finished and stopped after 2 of its 4 steps, in what was the home folder."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setenv("HOME", str(tmp_path / "stored"))


MINE = {"survey_results.json": b"mine", "best_model_backup.safetensors": b"mine", "checkpoint-4/notes.txt": b"mine"}


@pytest.mark.parametrize(("recipe_name", "prefix"), [("recipe.yaml", ""), ("nbody.yaml", "nbody-")])
def test_a_stored_run_resumes_to_the_weights_that_its_release_reached(stored, recipe_name, prefix):
    folder, reference = fill(Path(f"{prefix}unfinished"), MINE), Path(f"{prefix}finished")
    scl("train", recipe_name, "--output_dir", folder, "--save_total_limit=1")
    assert small.results(folder)["eval_loss"] == pytest.approx(small.results(reference)["eval_loss"], rel=1e-4)
    weights, expected = (load_file(run / "model.safetensors") for run in (folder, reference))
    shared = weights.keys() & expected.keys()
    assert len(shared) >= 5
    torch.testing.assert_close(
        *({name: each[name] for name in shared} for each in (weights, expected)), atol=1e-3, rtol=0
    )
    assert json.loads((folder / "_run.json").read_text())["format_version"] == 2
    assert not (folder / "checkpoint-2").exists()
    assert MINE.items() <= snapshot(folder).items()


def test_a_stored_run_with_a_test_split_resumes_on_the_examples_that_it_trained_on(stored):
    """The same run as if its data had been a folder, where release 0.2 evaluated on the test file."""
    recipe = load_recipe("recipe.yaml")
    Path("splits").mkdir()
    for name, split in zip(("train", "test"), load_splits(recipe.options, recipe.args.seed_for_data), strict=True):
        Path(f"splits/{name}.jsonl").write_text("".join(json.dumps(row.values) + "\n" for row in split))
    record = json.loads(Path("unfinished/_run.json").read_text())
    record["identity"]["dataset_name"] = "splits"
    Path("unfinished/_run.json").write_text(json.dumps(record))
    words = ("train", "recipe.yaml", "--dataset_name=splits", "--output_dir=unfinished")
    interrupt(3, *words)  # from here on the record is in today's format
    scl(*words)
    assert small.results("unfinished")["eval_loss"] == pytest.approx(small.results("finished")["eval_loss"], rel=1e-4)
    interrupt(0, *words, "--overwrite_output_dir")
    assert json.loads(Path("unfinished/_run.json").read_text())["identity"]["test_as_validation"] is False


def test_a_stored_run_is_reported_on_pushed_and_overwritten(stored, connected_hub, capsys):
    folder = Path("finished")
    theirs = snapshot(folder)
    scl("report", folder, "unfinished", "--output_dir=report")
    assert f"{small.results(folder)['eval_loss']:.3f}"[:-1] in capsys.readouterr().out
    scl("push", fill(folder, MINE), "owner/old")
    top = {name for name in theirs if "/" not in name} - {"_run.json", "training_args.bin"}
    assert connected_hub.repos["owner/old"] == {name: theirs[name] for name in top}
    with pytest.raises(SystemExit, match="holds a finished run"):
        scl("train", "recipe.yaml", "--output_dir", folder)
    interrupt(0, "train", "recipe.yaml", "--output_dir", folder, "--overwrite_output_dir")
    left = {name for name in snapshot(folder) if not name.startswith("_evaluation/")}  # scores name their weights
    assert left == {*MINE, "_run.json", "recipe.yaml"}


def test_a_stored_adapter_does_not_resume_on_another_base(tmp_path):
    checkpoint = shutil.copytree(STORED.parent / "adapter", tmp_path / "checkpoint-1")
    fill(checkpoint, {"complete": b"", "trainer_state.json": b'{"global_step": 1}'})
    base = tiny.save_backbone(tmp_path / "base")
    trainer = SCLTrainer(base, tiny.arguments(tmp_path / "out"), None, tiny.rows(8), peft_config=LoraConfig())
    with pytest.raises(InputError, match="base model's weights have changed"):
        trainer.check_output_folder(checkpoint)


def test_an_unfinished_stored_run_does_not_claim_the_users_readme(stored):
    fill(Path("unfinished"), {"README.md": b"mine"})
    with pytest.raises(SystemExit, match=r"README\.md was not written by scl-hf"):
        scl("train", "recipe.yaml", "--output_dir=unfinished", "--overwrite_output_dir")


def test_a_folder_that_the_python_api_stored_without_a_record_is_used_again(stored):
    for name in ("_run.json", "recipe.yaml"):
        Path("finished", name).unlink()
    trainer = python_trainer("finished", max_steps=4, save_total_limit=1)
    trainer.train()
    trainer.save_model()
    trainer.create_model_card()
    assert load_file("finished/model.safetensors")["model.norm.weight"].shape == (32,)
