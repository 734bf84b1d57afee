"""`make gpu-check` runs, on a CPU and at a tiny shape. Nothing here depends on how long it takes."""

import os
import re
from pathlib import Path

import pytest

from tests import tiny


@pytest.mark.slow
def test_every_part_runs_and_fills_its_table(tmp_path):
    words = ["--use_cpu", "--models=tiny", "--tokens=200", "--warmup=1", "--steps=1", "--ranks=2"]
    words += ["--tests=tests/cuda/test_fake.py", "--output", tmp_path / "check.md"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    tiny.python("-m", "benchmarks.gpu_check", *words, cwd=Path(__file__).parents[1], env=environment)
    text = (tmp_path / "check.md").read_text(encoding="utf-8")
    assert "No part failed." in text
    assert "10 passed, 0 failed" in text
    assert len(re.findall(r"(?m)^\| tiny .*\| [\d.e+-]+ +\|$", text)) == 6  # four trainers, decoding and ZeRO-3
    assert str(tmp_path) not in text
    assert os.listdir(tmp_path) == ["check.md"]
