import ast
import os
import re
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]
DISTRIBUTIONS = {"PIL": "pillow", "sklearn": "scikit_learn", "yaml": "pyyaml"}
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["deepspeed", "bitsandbytes", "lm_eval", "trl"]))
sys.modules.update(dict.fromkeys(["chszlablib", "timm", "torchvision"]))
import scl_hf.cli.main
assert scl_hf.__file__.startswith(sys.argv[1])
scl_hf.cli.main.main(sys.argv[2:])
"""


def built_wheel(folder):
    tiny.python("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the checkout as it would be committed now."""
    subprocess.run(["git", "init", "-q", "--bare", folder], check=True)
    git = ["git", "--git-dir", folder, "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["add", "-A"], ["commit", "-q", "--no-verify", "--no-gpg-sign", "-m", "Test"]):
        subprocess.run([*git, *words], cwd=ROOT, check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_package_runs_the_quickstart_with_no_extra_or_compiler(source, backbone_folder, tmp_path):
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    tiny.python("-m", "pip", "install", *offline, "--target", tmp_path / "site", source(tmp_path / "source"))
    assert (tmp_path / "site/bin/scl").exists()
    assert (tmp_path / "site/scl_hf/py.typed").exists()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PATH": "", "CXX": "absent"}
    words = ["train", "quickstart", "--model_name_or_path", backbone_folder, "--max_steps=2"]
    words += ["--drafter_kwargs", "{answers: data, max_steps: 2, max_eval_prompts: 2}"]
    output = tiny.python("-c", WITHOUT_EXTRAS, tmp_path / "site", *words, cwd=tmp_path, env=environment)
    assert "Held-out loss:" in output
    assert (tmp_path / "runs/quickstart/model.safetensors").exists()
    assert (tmp_path / "runs/quickstart/drafter/model.safetensors").exists()


def imported(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize("folder", ["scl_hf", "eval", "benchmarks", "tests"])
def test_every_package_that_is_imported_is_declared(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev" or folder != "scl_hf"]
    declared = {
        re.match(r"[\w-]+", line)[0].lower().replace("-", "_") for line in chain(project["dependencies"], *extras)
    }
    used = set(imported(folder)) - sys.stdlib_module_names - {"scl_hf", "benchmarks", "tests", "table6"}
    assert {DISTRIBUTIONS.get(name, name) for name in used} - declared == set()


def test_ci_runs_on_the_oldest_torch_that_is_allowed():
    (oldest,) = re.findall(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert f" torch=={oldest}.0 " in (ROOT / "Makefile").read_text()
