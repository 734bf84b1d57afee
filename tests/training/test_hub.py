"""Pushing and pulling, through the real client in processes of their own."""

import os
import re
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard

from scl_hf import SCLForCausalLM, SCLTrainer
from scl_hf.cli.main import main
from tests import tiny
from tests.hub import TOKEN

AFTER_THE_EXAMPLE = """
import sys, torch
assert type(model).__module__.startswith("scl_hf.")
for folder in sys.argv[1:3]:
    model.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
from tests import tiny
torch.save(tiny.logits(model), sys.argv[3])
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
    script += "assert torch.equal(tiny.logits(Auto.from_pretrained('owner/copy')), tiny.logits(model))"
    local = [tmp_path / "out", tmp_path / "local.pt"]
    tiny.python("-c", script, *local, "train", recipe, *words, "--hub_token", TOKEN, env=hub.environment)

    files = hub.repos["owner/tuned"]
    assert {"tokenizer.json", "chat_template.jinja", "generation_config.json"} <= files.keys()
    assert [len(content.splitlines()) for name, content in files.items() if name.endswith(".py")] == [2]
    assert not [name for name, content in files.items() if TOKEN.encode() in content]
    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model == "owner/base"
    assert str(tmp_path) not in card.content
    assert all(part in card.text for part in ("rows.jsonl", "hint_dropout: 0.5", "eval_loss: "))

    example = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    trips = [tmp_path / "first", tmp_path / "second", tmp_path / "pulled.pt"]
    tiny.python("-c", example + AFTER_THE_EXAMPLE, *trips, env=hub.environment)
    assert torch.equal(torch.load(tmp_path / "pulled.pt"), torch.load(tmp_path / "local.pt"))
    assert [path.read_bytes() for path in (tmp_path / "second").glob("*.py")] == [files["modeling_scl.py"]]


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


def test_a_folder_with_other_files_is_not_pushed(recipe, tmp_path):
    main(["train", recipe])
    (tmp_path / "out" / "zz.env").write_text("private")
    with pytest.raises(SystemExit, match=r"would upload everything .* such as zz\.env"):
        main(["train", recipe, "--overwrite_output_dir", "--push_to_hub", "--hub_token", TOKEN])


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
