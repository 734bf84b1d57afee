import base64
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from scl_hf.cli.main import main
from scl_hf.lm.evaluation import options
from scl_hf.report import plots
from scl_hf.report.held_out import measure
from scl_hf.report.page import write_report
from scl_hf.report.results import weight_files_hash
from scl_hf.report.runs import Run
from tests import tiny
from tests.lm.evaluation import exams


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def train(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(options, "MAX_NEW_TOKENS", 8)  # these models never stop

    def train(name, *words):
        main(["train", recipe, "--output_dir", str(tmp_path / name), *words])
        return tmp_path / name

    return train


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr(plots, "draw", lambda *_: [])


@pytest.fixture
def marked_up(tmp_path):
    """A report on two models whose names and questions hold markup, formulas and escape codes."""
    names = ["_<b>$a^$", "two\x1b[31m"]
    for name, right in zip(names, ([0] * 20, [1] * 15 + [0] * 5), strict=True):
        exams.result(name, right, exams.MARKUP).save(tmp_path / name / "_evaluation")
        log = [{"step": 1, "loss": 2.0}]
        (tmp_path / name / "trainer_state.json").write_text(json.dumps({"log_history": log}))
    return ["report", *(str(tmp_path / name) for name in names), "--output_dir", str(tmp_path / "report")]


def test_a_report_has_every_plot_inside_it_and_marks_the_hinted_ones(train, tmp_path):
    runs = [train("control", "--objective", "supervised"), train("scl")]
    report = write_report(list(map(str, runs)), tmp_path / "report", 500)
    html = report.path.read_text()
    images = [(tmp_path / f"report/{name}.png").read_bytes() for name in plots.NAMES]
    assert Page(html).sources == [f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in images]
    assert "(hinted: the model sees the true label)" in html
    assert not report.notes
    assert [group.title for group in report.sections[0].answers] == ["Regressions", "Improvements", "Unchanged"]
    for comparison, key in zip(report.sections[-1].comparisons, ["eval_loss", "eval_mean_token_accuracy"], strict=True):
        expected = [json.loads((run / "all_results.json").read_text())[key] for run in runs]
        assert [score.value for score in comparison.scores] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["scl", "supervised"])
def test_an_adapters_held_out_loss_is_the_trainers(train, objective):
    run = train("lora", "--use_peft", "--objective", objective, "--max_steps=2")
    held_out = measure(run)
    assert held_out.scores["loss"].mean == pytest.approx(
        json.loads((run / "all_results.json").read_text())["eval_loss"]
    )
    assert ("hinted" in held_out.curves) == (objective == "scl")


def test_a_task_of_ones_own_is_compared_by_its_own_metrics(tmp_path, undrawn):
    (tmp_path / "signs.yaml").write_text("task: tests.training.test_own_task:SignsTask\nlearning_rate: 0.05")
    runs = [tmp_path / "brief", tmp_path / "longer"]
    for run, steps in zip(runs, (1, 30), strict=True):
        main(["train", str(tmp_path / "signs.yaml"), "--output_dir", str(run), f"--max_steps={steps}"])
    loss, accuracy = write_report(list(map(str, runs)), tmp_path / "report", 500).sections[0].comparisons
    assert [loss.rows()[1][-1], accuracy.rows()[1][-1]] == ["Better", "Higher"]
    expected = json.loads((runs[1] / "all_results.json").read_text())["eval_accuracy"]
    assert accuracy.scores[1].value == pytest.approx(expected, abs=0.01)  # the run may have been in bf16


@pytest.mark.slow
def test_a_run_whose_data_has_changed_gets_a_note_in_place_of_scores(train, tmp_path, undrawn):
    run = train("run", "--max_steps=1")
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows(23)[::-1])
    report = write_report([str(run)], tmp_path / "report", 500)
    assert not report.sections
    assert "The data has changed" in Page(report.path.read_text()).text


def test_damaged_weights_are_named_and_do_not_stop_a_report(train, tmp_path, undrawn):
    run = train("run", "--max_steps=1")
    os.truncate(run / "model.safetensors", 1000)
    assert "weights are damaged" in write_report([str(run)], tmp_path / "report", 500).notes[0]
    with pytest.raises(SystemExit, match="weights are damaged"):
        main(["generate", str(run), "--prompt", "Hello"])


def test_results_of_earlier_weights_are_left_out(scl_folder, tmp_path, undrawn):
    run = Path(shutil.copytree(scl_folder, tmp_path / "run"))
    exams.result("old", [0, 0], weight_files_hash=weight_files_hash(run)).save(run / "_evaluation")
    tiny.model(hidden_size=16).save_pretrained(run)
    exams.result("new", [1, 0], weight_files_hash=weight_files_hash(run)).save(run / "_evaluation")
    report = write_report([str(run)], tmp_path / "report", 0)
    assert [score.value for score in report.sections[0].comparisons[0].scores] == [0.5]
    assert "other weights" in report.notes[0]


def test_only_answers_to_the_same_prompts_are_paired(tmp_path, undrawn):
    for model, questions in {"a": "first", "b": "first", "c": "second"}.items():
        exams.result(model, [1, 0], questions_hash=questions).save(tmp_path / model)
    sections = write_report([str(tmp_path / model) for model in "bca"], tmp_path / "report", 0).sections
    assert [[score.label for score in s.comparisons[0].scores] for s in sections] == [["b", "a"], ["c"]]


def test_users_text_stays_text_in_the_page_the_plots_and_the_terminal(marked_up, tmp_path, capsys):
    main(marked_up)
    page, printed = Page((tmp_path / "report/report.html").read_text()), capsys.readouterr().out
    assert exams.MARKUP in page.text
    assert "_<b>$a^$" in page.text
    assert "script" not in page.tags
    assert len(page.sources) == 2  # as a formula, the name would have stopped both plots
    assert "\x1b" not in printed
    assert "Better" in printed


@pytest.mark.slow
def test_a_browser_shows_a_data_sets_markup_as_text(marked_up, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    main(marked_up)
    flags = ["headless", "disable-gpu", "disable-background-networking", "disable-component-update", "no-first-run"]
    flags += ["disable-sync", "disable-quic", "dump-dom", f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *(f"--{flag}" for flag in flags), (tmp_path / "report/report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
    assert exams.MARKUP in page.text
    assert "script" not in page.tags


def test_a_report_replaces_an_earlier_one_but_no_file_of_the_users(tmp_path, monkeypatch):
    exams.result("model", [1, 0]).save(tmp_path / "run")
    words = ["report", str(tmp_path / "run"), "--output_dir", str(tmp_path)]
    for drawn in ([plots.Plot("loss", "", "", b"ours")], []):
        monkeypatch.setattr(plots, "draw", lambda *_, drawn=drawn: drawn)
        main(words)
        assert (tmp_path / "loss.png").exists() == bool(drawn)
    (tmp_path / "loss.png").write_text("mine")
    with pytest.raises(SystemExit, match=r"loss\.png was not written by scl-hf"):
        main(words)
    assert (tmp_path / "loss.png").read_text() == "mine"


def test_a_report_of_format_1_is_replaced_with_its_plots(tmp_path, undrawn):
    exams.result("model", [1, 0]).save(tmp_path / "run")
    (tmp_path / "report.html").write_text('<meta name="generator" content="scl report, format 1"><figure id="loss">')
    (tmp_path / "loss.png").write_text("ours")
    assert "quiz" in write_report([str(tmp_path / "run")], tmp_path, 0).path.read_text()
    assert not (tmp_path / "loss.png").exists()


@pytest.mark.parametrize(("state", "message"), [(None, "no log and no results"), ("{", "is damaged")])
def test_a_folder_that_is_no_run_is_refused(tmp_path, state, message):
    if state:
        (tmp_path / "trainer_state.json").write_text(state)
    with pytest.raises(SystemExit, match=message):
        main(["report", str(tmp_path), "--output_dir", str(tmp_path / "report")])


@pytest.mark.parametrize(("frozen", "words"), [(False, "vit fine-tuned"), (True, "vit with a new head, trained")])
def test_a_frozen_backbone_is_not_called_fine_tuned(frozen, words):
    assert Run("run", None, None, {"model_name_or_path": "vit", "freeze_backbone": frozen}).summary() == words
