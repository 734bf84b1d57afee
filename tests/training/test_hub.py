"""Pushing and pulling, through the real client and a stand-in for the Hub."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard

from scl_hf import SCLForCausalLM, SCLTrainer
from scl_hf.cli.main import main
from scl_hf.training.output_folder import OutputFolder
from scl_hf.training.paths import without_credentials
from tests import tiny
from tests.folders import fill, snapshot
from tests.hub import TOKEN
from tests.small import scl

AFTER_THE_EXAMPLE = """
import sys, torch
assert "scl_hf" not in sys.modules
from scl_hf import SCLForCausalLM
from tests import tiny
torch.save(tiny.logits(model), sys.argv[1])
assert SCLForCausalLM.from_pretrained(name).config.has_head
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", [[], ["--use_peft"]], ids=["model", "adapter"])
def test_the_cards_example_runs_on_a_pushed_model_in_a_new_process(hub, recipe, backbone_folder, tmp_path, kind):
    hub.repos["owner/base"] = {entry.name: open(entry, "rb").read() for entry in os.scandir(backbone_folder)}  # noqa: SIM115
    words = ["--model_name_or_path=owner/base", "--push_to_hub", "--hub_model_id=owner/tuned", "--save_steps=2", *kind]
    script = "import sys, torch; from tests import tiny; from scl_hf import SCLForCausalLM\n"
    script += "from scl_hf.cli.main import main\n"
    script += "main(sys.argv[3:]); model = SCLForCausalLM.from_pretrained(sys.argv[1])\n"
    script += "torch.save(tiny.logits(model), sys.argv[2]); model.push_to_hub('owner/copy', token=sys.argv[-1])\n"
    script += "from transformers import AutoModelForCausalLM as Auto\n"
    script += "torch.testing.assert_close(tiny.logits(Auto.from_pretrained('owner/copy')), tiny.logits(model))"
    local = [tmp_path / "out", tmp_path / "local.pt"]
    tiny.python("-c", script, *local, "train", recipe, *words, "--hub_token", TOKEN, env=hub.environment)

    files = hub.repos["owner/tuned"]
    assert {"tokenizer.json", "chat_template.jinja", "generation_config.json", "scl/head.safetensors"} <= files.keys()
    assert not [name for name in files if name.endswith(".py")]
    assert not [name for name, content in files.items() if TOKEN.encode() in content]
    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model == "owner/base"
    assert str(tmp_path) not in card.content
    assert all(part in card.text for part in ("rows.jsonl", "hint_dropout: 0.5", "eval_loss: "))

    example = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    tiny.python("-c", example + AFTER_THE_EXAMPLE, tmp_path / "pulled.pt", env=hub.environment)
    torch.testing.assert_close(torch.load(tmp_path / "pulled.pt"), torch.load(tmp_path / "local.pt"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model_name_or_path=owner/gated"], "owner/gated is gated. Accept its licence"),
        (["--model_name_or_path=owner/typo"], "owner/typo is neither a folder nor a repository"),
        (["--push_to_hub"], "push_to_hub needs a token"),
        (["--push_to_hub", "--hub_token=hf_wrong"], "hf auth login"),
    ],
)
def test_a_refusal_is_one_line_before_training(hub, recipe, tmp_path, words, message):
    command = [sys.executable, "-m", "scl_hf", "train", recipe, *words]
    result = subprocess.run(command, capture_output=True, text=True, env=hub.environment)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()


PRIVATE = {"survey_results.json": b"[1]", "runs/old/private.jsonl": b"[2]", "tokenizer_notes.txt": b"3", ".env": b"4"}
PUSH = ["--push_to_hub", "--hub_model_id=owner/tuned"]
BEST = ["--eval_strategy=steps", "--eval_steps=2", "--save_steps=2", "--load_best_model_at_end"]


@pytest.mark.parametrize("kind", [[], ["--use_peft"]], ids=["model", "adapter"])
def test_a_push_holds_the_run_and_no_other_file_home_path_or_token(connected_hub, recipe, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("HOME", str(tmp_path))
    fill(tmp_path / "out", PRIVATE)
    words = ["--model_name_or_path", tiny.save_backbone(tmp_path / "base"), "--run_name", tmp_path / "name", *kind]
    scl("train", recipe, *words, *PUSH, *BEST, "--hub_token", TOKEN, "--hub_strategy=checkpoint", "--hub_always_push")

    pushed, local = connected_hub.repos["owner/tuned"], snapshot(tmp_path / "out")
    left_out = ("checkpoint-", "_run.json", "training_args.bin", *PRIVATE)
    if kind:  # the local one names its base in full, so that stock PEFT finds it
        local["adapter_config.json"] = local["adapter_config.json"].replace(str(tmp_path).encode(), b"~")
    assert {name: content for name, content in pushed.items() if not name.startswith("last-checkpoint/")} == {
        name: content for name, content in local.items() if not name.startswith(left_out)
    }
    assert pushed["last-checkpoint/optimizer.pt"] == local["checkpoint-4/optimizer.pt"]
    assert json.loads(pushed["trainer_state.json"])["best_model_checkpoint"].startswith("~/out/checkpoint-")
    secrets = (str(tmp_path).encode(), TOKEN.encode())
    assert not [name for name, content in connected_hub.uploads if any(secret in content for secret in secrets)]


def test_the_python_api_pushes_only_what_it_wrote(connected_hub, tmp_path):
    fill(tmp_path, PRIVATE)
    args = tiny.arguments(tmp_path, hub_model_id="owner/tuned", push_to_hub=True, save_strategy="steps", save_steps=3)
    trainer = SCLTrainer(tiny.model(), args, None, tiny.rows(8), None, tiny.tokenizer())
    trainer.train()
    in_training = set(connected_hub.repos["owner/tuned"])
    trainer.push_to_hub(blocking=False).result()
    assert {"model.safetensors", "tokenizer.json"} <= in_training
    assert set(connected_hub.repos["owner/tuned"]) == in_training | {"README.md"}
    assert not in_training & {*PRIVATE, "optimizer.pt"}


def test_a_finished_run_is_pushed_later_and_an_edited_file_only_when_named(connected_hub, recipe, tmp_path):
    scl("train", recipe)
    out = fill(tmp_path / "out", PRIVATE | {"README.md": b"# Mine"})
    scl("push", out, "owner/later")
    assert not connected_hub.repos["owner/later"].keys() & {"README.md", *PRIVATE}
    assert connected_hub.repos["owner/later"]["model.safetensors"] == (out / "model.safetensors").read_bytes()
    (out / "config.json").write_text("{}")
    with pytest.raises(SystemExit, match=r"config\.json is missing or has changed"):
        scl("push", out, "owner/later")
    scl("push", out, "owner/later", "--include", "config.json", out / "README.md")
    assert [connected_hub.repos["owner/later"][name] for name in ("config.json", "README.md")] == [b"{}", b"# Mine"]


def test_an_adapter_that_is_pushed_later_names_its_base_without_the_home(connected_hub, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    scl("train", recipe, "--model_name_or_path", tiny.save_backbone(tmp_path / "base"), "--use_peft", "--max_steps=1")
    scl("push", tmp_path / "out", "owner/later")
    assert json.loads(connected_hub.repos["owner/later"]["adapter_config.json"])["base_model_name_or_path"] == "~/base"
    assert not [name for name, content in connected_hub.uploads if str(tmp_path).encode() in content]


def test_a_later_stage_is_pushed_and_overwritten_with_its_run_but_another_run_is_not(connected_hub, recipe, tmp_path):
    out = tmp_path / "out"
    for folder in (out, out / "stage", out / "other"):
        scl("train", recipe, "--output_dir", folder, "--max_steps=1")
    OutputFolder(out).add_stage("stage")
    scl("push", out, "owner/both")
    pushed, other = connected_hub.repos["owner/both"], snapshot(out / "other")
    assert pushed["stage/model.safetensors"] == (out / "stage/model.safetensors").read_bytes()
    assert not [name for name in pushed if "other/" in name or "checkpoint-" in name]
    scl("train", recipe, "--max_steps=1", "--overwrite_output_dir")
    assert not (out / "stage").exists()
    assert snapshot(out / "other") == other


def test_a_link_is_stored_without_its_credentials():
    links = ["https://me:secret@host/a.csv?format=csv", "https://host/a.csv?X-Amz-Signature=secret", "a@b?key=1"]
    assert without_credentials(links) == ["https://host/a.csv?format=csv", "https://host/a.csv", "a@b?key=1"]


def test_stored_paths_do_not_name_the_home_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    main(["train", recipe, "--model_name_or_path", tiny.save_backbone(tmp_path / "base")])
    uploaded = [path for path in (tmp_path / "out").glob("[!_]*") if path.is_file()]
    assert not [path.name for path in uploaded if str(tmp_path).encode() in path.read_bytes()]


def test_a_users_text_stays_text_in_the_card(tmp_path):
    trainer = SCLTrainer(SCLForCausalLM.from_backbone(tiny.backbone()), tiny.arguments(tmp_path))
    trainer.create_model_card(dataset="```\n<img src=x>")
    outside_blocks = re.sub(r"(?ms)^(`{3,})\w+\n.*?^\1$", "", ModelCard.load(tmp_path / "README.md").text)
    assert "<img" in (tmp_path / "README.md").read_text()
    assert "<img" not in outside_blocks
