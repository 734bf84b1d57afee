import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import yaml
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import load_file

from scl_hf import SCLTrainer
from scl_hf.cli.main import main
from scl_hf.errors import InputError, one_line
from scl_hf.training.output_folder import OutputFolder
from tests import tiny
from tests.folders import interrupt, snapshot
from tests.small import history, results, scl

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


@pytest.fixture
def interrupted(recipe):
    """The recipe, stopped in its third step."""
    interrupt(2, "train", recipe, *SAVING)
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
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-2"]
    main(["train", recipe, *SAVING])
    assert "checkpoint-2" in caplog.text
    main(["train", recipe, "--output_dir", str(tmp_path / "unbroken")])
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [3, 4], ids=["within an epoch", "at its end"])
def test_a_run_stopped_after_its_last_step_finishes_without_another(recipe, tmp_path, monkeypatch, steps):
    with monkeypatch.context() as patch:
        patch.setattr(SCLTrainer, "save_state", lambda self: sys.exit(130))
        with pytest.raises(SystemExit):
            scl("train", recipe, "--max_steps", steps, "--lr_scheduler_type=constant")
    before = (tmp_path / "out/model.safetensors").read_bytes()
    scl("train", recipe, "--max_steps", steps, "--lr_scheduler_type=constant")
    assert (tmp_path / "out/model.safetensors").read_bytes() == before
    assert history(tmp_path / "out")[-1]["step"] == steps
    assert "train_loss" not in results(tmp_path / "out")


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
    with pytest.raises(SystemExit, match=r"holds the model that training starts from"):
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


def test_null_unsets_the_sample_prompts(recipe, tmp_path, capsys):
    with open(recipe, "a") as file:
        file.write("sample_prompts: [Say red]\n")
    scl("train", recipe, "--max_steps=1", "--sample_prompts", "null")
    assert "> " not in capsys.readouterr().out
    assert not yaml.safe_load((tmp_path / "out/recipe.yaml").read_text())["sample_prompts"]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("[" * 5000 + "]" * 5000, "nested more than 20 levels"),
        ("{a: " * 100 + "1" + "}" * 100, "nested more than 20 levels"),
        ("&a {b: *a}", "nested more than 20 levels"),
        (
            "{a0: &a0 [x]" + "".join(f", a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]" for n in range(12)) + "}",
            "more than 100,000 values",
        ),
    ],
    ids=["lists", "mappings", "loop", "aliases"],
)
def test_a_deeply_nested_recipe_is_refused_in_one_line(recipe, value, problem):
    if value.startswith("{"):
        with pytest.raises(SystemExit, match=f"the command line: lr_scheduler_kwargs .*{problem}"):
            scl("train", recipe, "--lr_scheduler_kwargs", value)
    with open(recipe, "a") as file:
        file.write(f"lr_scheduler_kwargs: {value}\n")
    with pytest.raises(SystemExit, match=rf"recipe\.yaml, line \d+: .*{problem}"):
        scl("train", recipe)


def test_a_second_run_is_refused_while_the_first_holds_the_folder(recipe, tmp_path, monkeypatch):
    with OutputFolder(tmp_path / "out").locked(), pytest.raises(SystemExit, match="Another scl-hf process is writing"):
        scl("train", recipe, "--overwrite_output_dir")
    refusals = []

    def try_to_lock(*args):
        with pytest.raises(InputError) as refusal, OutputFolder(tmp_path / "out").locked():
            pass
        refusals.append(refusal.value)

    monkeypatch.setattr(SCLTrainer, "begin_epoch", try_to_lock)
    monkeypatch.setattr(SCLTrainer, "save_state", try_to_lock)
    scl("train", recipe, "--max_steps=1")
    assert len(refusals) == 2


def test_a_plain_rerun_follows_the_checkpoint_that_was_resumed_from(recipe, tmp_path, caplog):
    words = ["train", recipe, "--save_steps=1", "--max_steps=5"]
    interrupt(4, *words)
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows(23, seed=5))
    shutil.copytree(tmp_path / "out/checkpoint-1", tmp_path / "checkpoint-1")
    interrupt(2, *words, "--resume_from_checkpoint", tmp_path / "out/checkpoint-1")
    assert (tmp_path / "out/checkpoint-4/complete").exists()
    caplog.clear()
    scl(*words)
    assert "checkpoint-2" in caplog.text
    scl(*words, "--resume_from_checkpoint", tmp_path / "checkpoint-1", "--output_dir", tmp_path / "unbroken")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize("edited", [False, True])
def test_the_best_checkpoint_is_chosen_on_one_evaluation_file(recipe, tmp_path, edited):
    """The first file is the easier, so its loss at step 2 beats every later one on the second."""
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [{**row, "instruction": "Go"} for row in tiny.rows(4)])
    words = ["train", recipe, "--eval_dataset_name", held_out, "--eval_strategy=steps", "--eval_steps=1"]
    words += ["--save_steps=1", "--load_best_model_at_end"]
    interrupt(2, *words)
    if edited:
        tiny.write_rows(tmp_path / "held.jsonl", [{"instruction": "Go", "input": "", "output": "QZ#XJ%W@" * 9}])
        with pytest.raises(SystemExit, match="the hash of the evaluation data was"):
            scl(*words)
        interrupt(2, *words, "--resume_from_checkpoint", tmp_path / "out/checkpoint-2")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    scl(*words, "--output_dir", moved)
    state, losses = json.loads((moved / "trainer_state.json").read_text()), tiny.logged(history(moved), "eval_loss")
    assert not edited or losses[1] < min(losses[2:])
    assert state["best_metric"] == min(losses[2:4] if edited else losses[:4]) == pytest.approx(losses[-1])
    assert state["best_model_checkpoint"].endswith(f"moved/checkpoint-{state['best_global_step']}")


def test_an_adapter_does_not_resume_on_a_base_whose_weights_have_changed(recipe, tmp_path, caplog):
    base = tiny.save_backbone(tmp_path / "base")
    words = ["train", recipe, "--model_name_or_path", base, "--use_peft", *SAVING]
    interrupt(2, *words)
    merged, before = tiny.backbone(), snapshot(tmp_path / "out")
    merged.model.layers[1].self_attn.v_proj.weight.data *= 1.01  # as merging another adapter would
    merged.save_pretrained(base)
    with pytest.raises(SystemExit, match="base model's weights have changed"):
        scl(*words)
    trainer = SCLTrainer(base, tiny.arguments(tmp_path / "out"), None, tiny.rows(8), peft_config=LoraConfig(r=16))
    with pytest.raises(InputError, match="base model's weights have changed"):
        trainer.train(True)
    assert snapshot(tmp_path / "out") == before
    tiny.save_backbone(base)
    scl(*words)
    assert "checkpoint-2" in caplog.text


def test_an_edited_checkpoint_is_resumed_only_by_name_and_is_never_deleted(interrupted, tmp_path):
    checkpoint = tmp_path / "out/checkpoint-2"
    with (checkpoint / "config.json").open("a") as file:
        file.write("\n")
    before = snapshot(checkpoint)
    with pytest.raises(SystemExit, match=r"config\.json is missing, or has changed"):
        scl("train", interrupted, *SAVING)
    scl("train", interrupted, *SAVING, "--resume_from_checkpoint", checkpoint)
    assert snapshot(checkpoint) == before


@pytest.mark.parametrize("limit", [20_000, 200_000], ids=["weights", "optimiser"])
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(interrupted, tmp_path, limit, caplog):
    resource = pytest.importorskip("resource")
    before, allowed = snapshot(tmp_path / "out/checkpoint-2"), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert len(before["optimizer.pt"]) > 200_000 > len(before["model.safetensors"]) > 20_000
    save = SCLTrainer.write_checkpoint

    def without_room(self, write):  # a limit on the size of files fails a write as a full disk does
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, allowed[1]))
        try:
            save(self, write)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, allowed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SCLTrainer, "write_checkpoint", without_room)
        with pytest.raises(SystemExit, match=r"^scl: Cannot write to \S+out: File too large. Free some space"):
            scl("train", interrupted, *SAVING)
    assert snapshot(tmp_path / "out/checkpoint-2") == before
    caplog.clear()
    scl("train", interrupted, *SAVING)
    assert "checkpoint-2" in caplog.text


def test_a_full_disk_is_not_taken_for_damaged_weights():
    error = SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")
    assert one_line(error) == "Cannot write a file: No space left on device. Free some space."
