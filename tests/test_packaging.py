import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["deepspeed", "bitsandbytes", "lm_eval", "trl"]))
sys.modules.update(dict.fromkeys(["chszlablib", "timm", "torchvision"]))
import scl_hf.cli.main
assert scl_hf.__file__.startswith(sys.argv[1])
scl_hf.cli.main.main(sys.argv[2:])
"""


@pytest.mark.slow
def test_the_wheel_runs_the_quickstart_outside_the_checkout_with_no_extra_or_compiler(backbone_folder, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/scl_hf/py.typed").exists()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PATH": "", "CXX": "absent"}
    words = ["train", "quickstart", "--model_name_or_path", backbone_folder]
    output = tiny.python("-c", WITHOUT_EXTRAS, tmp_path / "site", *words, cwd=tmp_path, env=environment)
    assert "Held-out loss:" in output
    assert (tmp_path / "runs/quickstart/model.safetensors").exists()
