"""The manual's Python examples run, on a tiny model in place of the one that they name."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_example(page, backbone_folder):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec(code.replace("HuggingFaceTB/SmolLM2-135M", backbone_folder), {"__name__": __name__})


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readmes_example_trains_and_answers(backbone_folder, capsys):
    run_example("README.md", backbone_folder)
    assert "Name a primary colour.\n\n### Response:\n" in capsys.readouterr().out


def test_the_adapter_example_saves_an_adapter(backbone_folder):
    run_example("docs/training.md", backbone_folder)
    assert Path("adapter/adapter_model.safetensors").exists()


def test_the_task_of_ones_own_learns(backbone_folder, capsys):
    run_example("docs/own-task.md", backbone_folder)
    assert float(capsys.readouterr().out.splitlines()[-1]) < 0.05  # predicting the mean gives 0.32


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
