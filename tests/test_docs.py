"""The manual's Python examples run, on a tiny model in place of the one that they name."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

from scl_hf import IndependentSetConfig, SCLForCausalLM, SCLForIndependentSet
from scl_hf.cli.main import main
from tests import small, tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def run_example(page, backbone_folder="", **replacements):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for old, new in {"HuggingFaceTB/SmolLM2-135M": backbone_folder, **replacements}.items():
        code = code.replace(old, new)
    exec(code, {"__name__": __name__})


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_readmes_example_answers_with_a_drafter_that_saves_passes(backbone_folder, capsys):
    longer = "learning_rate=0.01, num_train_epochs=8, bf16=False"  # the tiny model knows nothing
    run_example("README.md", backbone_folder, **{"learning_rate=2e-4, num_train_epochs=1": longer})
    tokens_per_pass, answer = re.search(r"(?s)\n([\d.]+)\n<s>.*### Response:\n(.*)", capsys.readouterr().out).groups()
    assert float(tokens_per_pass) > 2
    assert re.fullmatch(r"I have ordered \d+ pens for you.</s>\n", answer)
    assert SCLForCausalLM.from_pretrained("out").drafter is not None


def test_the_drafter_example_saves_a_model_with_its_drafter(backbone_folder, capsys):
    run_example("docs/drafter.md", backbone_folder)
    assert float(capsys.readouterr().out.splitlines()[-1]) >= 1
    assert Path("fast/drafter/scl/head.safetensors").exists()


def test_the_adapter_example_saves_an_adapter(backbone_folder):
    run_example("docs/training.md", backbone_folder)
    assert Path("adapter/adapter_model.safetensors").exists()


def test_the_example_for_trl_users_saves_a_model(backbone_folder):
    run_example("docs/from-trl.md", backbone_folder)
    assert Path("moved/model.safetensors").exists()


def test_the_task_of_ones_own_learns(backbone_folder, capsys):
    run_example("docs/own-task.md", backbone_folder)
    assert float(capsys.readouterr().out.splitlines()[-1]) < 0.05  # predicting the mean gives 0.32


def test_the_particles_example_learns_the_pull(capsys):
    errors = []
    for training in ("pass", "trainer.train()"):
        torch.manual_seed(0)
        run_example("docs/nbody.md", **{"trainer.train()": training})
        errors.append(float(capsys.readouterr().out.splitlines()[-1]))
    assert errors[1] < 0.1 < errors[0]  # drifting alone gives 3/16


def test_the_graph_example_finds_the_petersen_graphs_four(capsys):
    SCLForIndependentSet(IndependentSetConfig(num_layers=1)).save_pretrained("runs/mis-rb")
    run_example("docs/independent-set.md")
    assert len(json.loads(capsys.readouterr().out)) == 4


@pytest.mark.slow
def test_the_segmentation_example_gives_a_mask_of_the_photos_size(capsys):
    for image, name in zip(small.scene(0, 45, 71), ("street.jpg", "street.png"), strict=True):
        image.save(name)
    run_example("docs/segmentation.md")
    assert capsys.readouterr().out.splitlines()[-1] == "(45, 71)"


def test_the_tcssl_example_classifies(capsys):
    small.save_classifier("resnet", Path("base"))
    Path("unlabelled").mkdir()
    for number, name in enumerate(["cat.jpg", "dog.jpg", "unlabelled/0.jpg", "unlabelled/1.jpg"]):
        small.swatch(number % 2, number).save(name)
    run_example("docs/tcssl.md", **{"facebook/dinov2-small": "base"})
    assert capsys.readouterr().out.splitlines()[-1].startswith("[{'label': 'cat'")


@pytest.mark.slow
def test_the_tutorial_goes_from_a_file_of_tool_calls_to_a_server_that_makes_the_call(capsys):
    page = (ROOT / "docs/tutorial.md").read_text()
    (recipe,), (*steps, serve, curl) = (re.findall(rf"(?s)```{kind}\n(.*?)```", page) for kind in ("yaml", "sh"))
    run_example("docs/tutorial.md")
    # A random model can learn this in seconds only if the fixed parts of the text are single tokens.
    tokenizer, phrases = tiny.tokenizer(), Path("tools.jsonl").read_text().splitlines()
    phrases += re.findall(r'(?<=chat\(f")[^{]+|I can only[^"]+', page)
    phrases += ['"get_weather", "arguments": {"city": "', '"set_timer", "arguments": {"minutes": ', '{"name": ']
    tokenizer.add_tokens(
        [*phrases, "### Instruction:", "### Response:", *re.search('cities = "(.*?)"', page)[1].split()]
    )
    tokenizer.save_pretrained(
        tiny.save_backbone("base", vocab_size=len(tokenizer), hidden_size=64, initializer_range=0.1)
    )
    changes = {"model_name_or_path": "base", "num_train_epochs": 30, "learning_rate": 5e-3, "bf16": False}
    Path("tools.yaml").write_text(yaml.safe_dump(yaml.safe_load(recipe) | changes))
    for program, *words in map(shlex.split, "".join(steps).splitlines()):
        assert program == "scl"
        main(words)
    printed, call = capsys.readouterr().out, re.search(r"prints `(.*?)`", page)[1]
    assert f"\n{call}\n" in printed
    assert re.search(r"tool_names +\| 100.00%", printed)
    assert "tools against base, on test.jsonl" in Path("runs/report/report.html").read_text()
    assert len(Path("predictions/test.jsonl.answers.jsonl").read_text().splitlines()) == 20

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    program, *words = shlex.split(serve.replace("8000", port))
    with subprocess.Popen([Path(sys.executable).with_name(program), *words], env=environment) as server:
        try:
            for _ in range(300):
                reply = subprocess.run(["sh", "-c", curl.replace("8000", port)], capture_output=True, env=environment)
                if reply.returncode == 0 or server.poll() is not None:
                    break
                time.sleep(1)
        finally:
            server.kill()
    (made,) = (each["function"] for each in json.loads(reply.stdout)["choices"][0]["message"]["tool_calls"])
    assert {"name": made["name"], "arguments": json.loads(made["arguments"])} == json.loads(call)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_no_page_has_an_example_that_is_not_run(page):
    is_run = f'run_example("{page.relative_to(ROOT).as_posix()}"' in Path(__file__).read_text()
    assert page.read_text().count("```python") == is_run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if path.suffix == ".md" and path.exists() else []
        if not path.exists() or (
            anchor and anchor not in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
        ):
            broken.append(f"{target}#{anchor}")
    assert not broken
