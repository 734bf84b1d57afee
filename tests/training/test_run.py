import json
import signal
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

from scl_hf import SCLTrainer
from scl_hf.cli.main import main
from tests import tiny

SAVING = ["--save_steps", "1", "--save_total_limit", "1"]
KILLED = """
import os, signal, sys, torch
from scl_hf.cli.main import main
owner, name = {"step": (torch.Tensor, "backward"), "save": (torch, "save")}[sys.argv[1]]
original, calls = getattr(owner, name), []
def doomed(*args, **kwargs):
    original(*args, **kwargs)
    calls.append(name)
    if len(calls) == 3 if name == "backward" else str(args[1]).endswith("checkpoint-3/optimizer.pt"):
        os.kill(os.getpid(), signal.SIGKILL)
setattr(owner, name, doomed)
main(sys.argv[2:])
"""


def weights(folder):
    return load_file(folder / "model.safetensors")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def interrupted(recipe, monkeypatch):
    """The recipe, stopped in its third step."""
    original = SCLTrainer.training_step

    def step(self, *args):
        if self.state.global_step == 2:
            raise KeyboardInterrupt
        return original(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(SCLTrainer, "training_step", step)
        with pytest.raises(SystemExit):
            main(["train", recipe, *SAVING])
    return recipe


def test_a_run_leaves_its_results_and_a_recipe_that_repeats_it(recipe, tmp_path):
    main(["train", recipe, "--eval_on_start", "--hub_token", "hf_secret", "--model_init_kwargs", "{token: hf_secret}"])
    results = json.loads((tmp_path / "out" / "all_results.json").read_text())
    assert results["eval_loss"] < results["initial_eval_loss"]
    assert results["train_tokens_per_second"] > 0
    assert yaml.safe_load((tmp_path / "out" / "recipe.yaml").read_text())["hint_dropout"] == 0.5
    assert not any(b"hf_secret" in content for content in snapshot(tmp_path / "out").values())
    main(["train", str(tmp_path / "out" / "recipe.yaml"), "--output_dir", str(tmp_path / "again")])
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "out"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["step", "save"])
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(recipe, tmp_path, moment, caplog):
    killed = subprocess.run([sys.executable, "-c", KILLED, moment, "train", recipe, *SAVING], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (tmp_path / "out" / "checkpoint-3").exists() == (moment == "save")
    main(["train", recipe, *SAVING])
    assert "checkpoint-2" in caplog.text
    main(["train", recipe, "--output_dir", str(tmp_path / "unbroken")])
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_finished_run_is_replaced_only_when_asked(recipe, tmp_path):
    main(["train", recipe, *SAVING])
    (tmp_path / "out" / "notes.txt").write_text("mine")
    before = snapshot(tmp_path / "out")
    with pytest.raises(SystemExit, match="holds a finished run"):
        main(["train", recipe, *SAVING])
    assert snapshot(tmp_path / "out") == before
    main(["train", recipe, "--overwrite_output_dir", "--use_peft", "--save_strategy", "no"])
    left = {path.name for path in (tmp_path / "out").iterdir()}
    assert {"notes.txt", "adapter_model.safetensors"} <= left
    assert not {"model.safetensors", "checkpoint-4"} & left


@pytest.mark.parametrize(
    "change", [["--learning_rate", "0.5"], ["--per_device_train_batch_size", "2"], ["--hint_dropout", "0"]]
)
def test_another_recipe_does_not_resume(interrupted, tmp_path, change):
    before = snapshot(tmp_path / "out")
    with pytest.raises(SystemExit, match=f"{change[0][2:]} was"):
        main(["train", interrupted, *change])
    assert snapshot(tmp_path / "out") == before


def test_other_data_under_the_same_name_does_not_resume(interrupted, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows(23, seed=5))
    with pytest.raises(SystemExit, match="hash of the data"):
        main(["train", interrupted])


def test_a_change_of_logging_or_a_named_checkpoint_resumes(interrupted, tmp_path, caplog):
    main(["train", interrupted, "--logging_steps", "2", "--save_strategy", "no"])
    checkpoint = str(tmp_path / "out" / "checkpoint-2")
    main(["train", interrupted, "--max_steps", "5", "--resume_from_checkpoint", checkpoint])
    assert caplog.text.count("checkpoint-2") == 2
    assert json.loads((tmp_path / "out" / "trainer_state.json").read_text())["global_step"] == 5


@pytest.mark.parametrize("asked", [[], ["--overwrite_output_dir"]])
def test_the_base_model_is_never_overwritten(recipe, tmp_path, asked):
    base = tiny.save_backbone(tmp_path / "out")
    before = snapshot(tmp_path / "out")
    with pytest.raises(SystemExit, match=r"holds (a|the) model"):
        main(["train", recipe, "--model_name_or_path", base, *asked])
    assert snapshot(tmp_path / "out") == before


def test_bad_data_is_refused_before_the_weights_are_needed(recipe, tmp_path):
    base = tiny.save_backbone(tmp_path / "base")
    (tmp_path / "base" / "model.safetensors").unlink()
    (tmp_path / "rows.jsonl").write_text('{"instruction": "a", "output": "b"}\n{"instruction": \n')
    with pytest.raises(SystemExit, match=r"rows.jsonl, (row|line) 2"):
        main(["train", recipe, "--model_name_or_path", base])
    assert not (tmp_path / "out").exists()


def test_a_dry_run_needs_no_weights_and_writes_nothing(recipe, tmp_path, capsys):
    base = tiny.save_backbone(tmp_path / "base")
    (tmp_path / "base" / "model.safetensors").unlink()
    main(["train", recipe, "--model_name_or_path", base, "--dry_run"])
    assert "alpaca" in capsys.readouterr().out.lower()
    assert not (tmp_path / "out").exists()


def test_a_diverging_run_stops_in_one_line_and_saves_no_model(recipe, tmp_path):
    with pytest.raises(SystemExit, match=r"^scl: The \w+ is not finite"):
        main(["train", recipe, "--learning_rate", "1e30"])
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_the_base_of_an_adapter_is_never_overwritten(recipe, tmp_path):
    main(["train", recipe])
    main(
        ["train", recipe, "--model_name_or_path", str(tmp_path / "out"), "--use_peft", f"--output_dir={tmp_path}/lora"]
    )
    with pytest.raises(SystemExit, match="holds the model"):
        main(["train", recipe, "--model_name_or_path", str(tmp_path / "lora"), "--overwrite_output_dir"])


def test_a_checkpoint_without_the_optimiser_is_not_resumed(interrupted, tmp_path):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (tmp_path / "out" / "checkpoint-2" / name).unlink()
    with pytest.raises(SystemExit, match="save_only_model"):
        main(["train", interrupted])


def test_generating_from_an_unfinished_run_names_its_checkpoint(interrupted, tmp_path):
    with pytest.raises(SystemExit, match="checkpoint-2"):
        main(["generate", str(tmp_path / "out"), "--prompt", "Hi"])
