"""The study's script, on a tiny model."""

import json
import shutil
from pathlib import Path

import pytest

from benchmarks import study
from tests import tiny


def test_both_objectives_get_as_many_trials_and_scl_keeps_its_hints():
    control, scl = (sum(map(len, keys.values())) for keys in study.ALTERNATIVES.values())
    assert control == scl
    assert len(study.FINALISTS["supervised"]) == len(study.FINALISTS["scl"])
    assert min(study.ALTERNATIVES["scl"]["consistency_weight"]) > 0
    assert max(study.ALTERNATIVES["scl"]["hint_dropout"]) < 1


@pytest.mark.slow
def test_the_study_runs_in_pieces_and_keeps_its_splits_apart(backbone_folder, data_dir, tmp_path, monkeypatch, capsys):
    data, out = Path(shutil.copytree(data_dir, tmp_path / "data")), tmp_path / "study"
    (data / study.FILES[0]).parent.mkdir(parents=True)
    for name, count in zip(study.FILES, (20, 30), strict=True):  # the files overlap
        tiny.write_rows(data / name, [{"instruction": f"Say {n}", "input": "", "output": f"{n}"} for n in range(count)])
    monkeypatch.setattr(study, "ALTERNATIVES", {name: {"learning_rate": (1e-2,)} for name in study.START})
    monkeypatch.setattr(study, "FINALISTS", {name: ({"learning_rate": 3e-3},) for name in study.START})
    monkeypatch.setattr(study, "SEEDS", (1, 2))
    monkeypatch.setattr(study, "QUESTIONS", {"crass": 2})
    words = ["--model", backbone_folder, "--data_dir", str(data), "--output_dir", str(out), "--tokens=400"]
    words += ["--validation_rows=6", "--test_rows=6", "--few_rows=4", "--epochs=2"]

    study.main([*words, "--max_jobs=2"])
    assert "not finished" in capsys.readouterr().out
    first = {path: path.stat().st_mtime_ns for path in out.glob("*.json")}
    study.main(words)
    printed = capsys.readouterr().out
    assert len(first) == 2
    assert first == {path: path.stat().st_mtime_ns for path in first}
    assert "crass, 2 questions" in printed

    splits = [next(out.glob(f"{name}-*")).read_text().splitlines() for name in ("train", "validation", "test")]
    assert len(set().union(*splits)) == sum(map(len, splits))
    runs = [record for path in out.glob("*.json") if "nll" in (record := json.loads(path.read_text()))]
    assert len(runs) == 4 + 2 + 4 + 2 + 2
    for run in runs:
        judge = Path(run["settings"]["eval_dataset_name"]).name
        assert judge.startswith("validation" if run["settings"]["seed"] == study.TUNING_SEED else "test")
