"""The study's script, on a tiny model."""

import json
from pathlib import Path

import pytest

from benchmarks import study
from tests import tiny
from tests.lm.evaluation import exams


def test_the_control_gets_as_many_trials_as_scl():
    assert len(study.LEARNING_RATES) == len(study.CONSISTENCY_WEIGHTS)


@pytest.mark.slow
def test_the_study_runs_in_pieces_and_keeps_its_splits_apart(backbone_folder, tmp_path, monkeypatch, capsys):
    data, out = Path(exams.write_all(tmp_path)), tmp_path / "study"
    (data / study.FILES[0]).parent.mkdir(parents=True)
    for name, count in zip(study.FILES, (20, 30), strict=True):  # the files overlap
        tiny.write_rows(data / name, [{"instruction": f"Say {n}", "input": "", "output": f"{n}"} for n in range(count)])
    monkeypatch.setattr(study, "SEEDS", (1, 2))
    monkeypatch.setattr(study, "QUESTIONS", {"crass": 2})
    words = ["--model", backbone_folder, "--data_dir", str(data), "--output_dir", str(out), "--tokens=400"]
    words += ["--validation_rows=6", "--test_rows=6", "--few_rows=4", "--epochs=2"]
    words += ["--learning_rates", "1e-2", "3e-3", "--consistency_weights", "1", "4"]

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
    assert len(runs) == 4 + 4 + 1 + 2
    for run in runs:
        if run["settings"]["seed"] == study.TUNING_SEED:
            assert Path(run["settings"]["eval_dataset_name"]).name.startswith("validation")
        assert ("nll_by_row" in run) == (run["settings"]["seed"] != study.TUNING_SEED)
