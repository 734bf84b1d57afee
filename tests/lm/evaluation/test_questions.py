import json
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from scl_hf.errors import InputError
from scl_hf.lm.evaluation import protocol, questions, sources
from tests.lm.evaluation import exams


def options_of(question):
    return dict(line.split(". ", 1) for line in question.text.splitlines()[1:-1])


def test_an_mmlu_prompt_is_the_heading_five_dev_rows_and_the_question(tmp_path):
    def row(text, subject="human_aging"):
        return {"question": text, "subject": subject, "choices": ["p", "q", "r", "s"], "answer": 2}

    exams.write_mmlu(tmp_path, [row("No?", "anatomy"), row("Why?")], [row("No?", "anatomy"), *map(row, "123456")])
    exam = questions.mmlu("human_aging", str(tmp_path))
    shots = "".join(f"{number}\nA. p\nB. q\nC. r\nD. s\nAnswer: C\n\n" for number in "12345")
    assert exam.preamble == f"The following are multiple choice questions (with answers) about  human aging.\n\n{shots}"
    assert exam.questions == [("Why?\nA. p\nB. q\nC. r\nD. s\nAnswer:", "C")]


@pytest.mark.parametrize(("shots", "preamble"), [(0, ""), (2, "a\nAnswer: 1\n\nb\nAnswer: 2\n\n")])
def test_bbh_shots_are_the_first_rows_and_are_not_scored(tmp_path, shots, preamble):
    exams.write_bbh(tmp_path, "snarks", [("a", "1"), ("b", "2"), ("c", "3")])
    exam = questions.bbh("snarks", str(tmp_path), shots)
    assert exam.preamble == preamble
    assert exam.questions == [("a\nAnswer:", "1"), ("b\nAnswer:", "2"), ("c\nAnswer:", "3")][shots:]


def test_crass_shuffles_by_seed_drops_empty_options_and_keeps_the_gold(tmp_path):
    folder = exams.write_crass(tmp_path, exams.crass_rows(63))
    first, again, other = (questions.crass(folder, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert [len(options_of(question)) for question in first.questions] == [4, 3] * 30
    assert {options_of(question)[question.gold] for question in first.questions + other.questions} == {"right"}
    assert {question.gold for question in first.questions} == set("ABCD")


def test_crass_takes_shots_from_a_file_or_else_from_rows_that_it_does_not_score(tmp_path):
    folder = exams.write_crass(tmp_path, exams.crass_rows(5))
    without = questions.crass(folder, 0)
    shot = {"premise": "P.", "question": "Q?", "options": ["x", "", "y"], "answer": "y"}
    (tmp_path / "crass/fewshot.jsonl").write_text(f"{json.dumps(shot)}\n" * 3)
    with_file = questions.crass(folder, 0)
    assert with_file.preamble == "P. Q?\nA. x\nB. y\nAnswer: B\n\n" * 3
    assert (len(without.shots), without.shots + without.questions) == (3, with_file.questions)
    assert (with_file.shots_from, without.shots_from) == ("fewshot.jsonl", "the first rows, left out of the score")


def test_crass_reads_a_byte_order_mark_and_a_canary_column(tmp_path):
    rows = exams.crass_rows(6)
    saved = exams.write_crass(tmp_path / "a", [f"{row};canary" for row in rows], f"\ufeff{exams.HEADER};Canary")
    assert questions.crass(saved, 0) == questions.crass(exams.write_crass(tmp_path / "b", rows), 0)


@pytest.mark.parametrize(
    ("rows", "header", "message"),
    [
        (["1;;P;Q;;b;c;"], exams.HEADER, "row 2: CorrectAnswer is missing"),
        (["1;;P;Q;a;;;"], exams.HEADER, "row 2: a question needs from 2 to 4 options"),
        (["1;;P;Q;a;b;c;"], exams.HEADER.replace("Answer2", "Other"), "no column Answer2"),
        (exams.crass_rows(3), exams.HEADER, "none is left after 3 shots"),
        ([], exams.HEADER, "has no questions"),
    ],
)
def test_a_bad_crass_table_is_refused_with_its_place(tmp_path, rows, header, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        questions.crass(exams.write_crass(tmp_path, rows, header), 0)


def test_an_empty_bbh_target_is_refused_since_every_reply_starts_with_it(tmp_path):
    exams.write_bbh(tmp_path, "snarks", [("a", "1"), ("b", " ")])
    with pytest.raises(InputError, match="example 2: target"):
        questions.bbh("snarks", str(tmp_path), 0)


@pytest.mark.parametrize(("reply", "right"), [(" B\n", 1), ("\n\nB. yes", 1), (" A B", 0), (" b", 0), ("", 0)])
def test_a_reply_is_right_if_it_starts_with_the_gold_string(reply, right):
    assert protocol.score({"gold": "B"}, [reply]) == {"acc": right}


def test_without_a_data_folder_the_files_are_downloaded(data_dir, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.DOWNLOADED_DATASETS_PATH", tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=data_dir)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        public = {name: f"http://127.0.0.1:{server.server_port}/{name}" for name in sources.PUBLIC}
        monkeypatch.setattr(sources, "PUBLIC", public)
        try:
            assert questions.mmlu("anatomy", None) == questions.mmlu("anatomy", data_dir)
            assert questions.bbh("snarks", None, 0) == questions.bbh("snarks", data_dir, 0)
            with pytest.raises(InputError, match=r"CRASS_FTM_main_data_set.csv cannot be downloaded.*--data_dir"):
                questions.crass(None, 0)
        finally:
            server.shutdown()


def test_the_task_files_cover_every_real_question(real_data):
    mmlu = [questions.mmlu(subject, real_data) for subject in exams.subjects("mmlu")]
    bbh = [questions.bbh(name, real_data, 0) for name in exams.subjects("bbh")]
    assert [(len(part), sum(len(exam.questions) for exam in part)) for part in (mmlu, bbh)] == [(57, 14042), (27, 6511)]
    crass = questions.crass(real_data, 0)
    assert Counter(len(options_of(question)) for question in crass.questions) == {3: 230, 4: 44}
    table = Path(real_data, "crass/crass_rebuilt.csv").read_text(encoding="utf-8").splitlines()[1:]
    assert [options_of(question)[question.gold] for question in crass.questions] == [r.split(";")[4] for r in table]
