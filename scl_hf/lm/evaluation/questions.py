"""The questions of MMLU, BBH and CRASS, worded as in INSTRUCTEVAL, which the paper uses."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from scl_hf.data.arrow_reader import read_parquet
from scl_hf.data.columns import find_column
from scl_hf.data.csv_reader import read_csv
from scl_hf.data.hashing import hash_file
from scl_hf.data.json_reader import read_json
from scl_hf.errors import InputError
from scl_hf.lm.evaluation.sources import CRASS_SHOTS, find_crass, find_file

LETTERS = "ABCD"
MMLU_SHOTS = 5
CRASS_SHOT_COUNT = 3
CRASS_COLUMNS = ("Premise", "QCC", "CorrectAnswer", "Answer1", "Answer2", "PossibleAnswer3")


class Question(NamedTuple):
    text: str  # ends in "Answer:"
    gold: str


class TaskQuestions(NamedTuple):
    """The questions of one task, and what comes before each of them."""

    questions: list[Question]
    shots: list[Question]
    shots_from: str
    heading: str = ""

    @property
    def preamble(self) -> str:
        return self.heading + "".join(f"{shot.text} {shot.gold}\n\n" for shot in self.shots)


def mmlu(subject: str, data_dir: str | None) -> TaskQuestions:
    def questions(split: str, least: int) -> list[Question]:
        path = find_file("mmlu", f"all/{split}-00000-of-00001.parquet", data_dir)
        found = _mmlu_by_subject(path, hash_file(path)).get(subject, [])
        if len(found) < least:
            raise InputError(f"{path} has {len(found)} questions on {subject}, and needs {least}. Use the whole file.")
        return found

    # The two spaces before the subject are INSTRUCTEVAL's.
    heading = f"The following are multiple choice questions (with answers) about  {subject.replace('_', ' ')}.\n\n"
    return TaskQuestions(questions("test", 1), questions("dev", MMLU_SHOTS)[:MMLU_SHOTS], "the dev split", heading)


@lru_cache(maxsize=2)
def _mmlu_by_subject(path: str, content_hash: str) -> dict[str, list[Question]]:
    """All 57 subjects read the same two files."""
    subjects = defaultdict(list)
    for number, row in read_parquet(path):
        place = f"{path}, row {number}"
        question = _multiple_choice(_text(row, "question", place), row.get("choices"), row.get("answer"), place)
        subjects[_text(row, "subject", place)].append(question)
    return dict(subjects)


def bbh(name: str, data_dir: str | None, shots: int) -> TaskQuestions:
    path = find_file("bbh", f"{name}.json", data_dir)
    _, content = next(read_json(path), (0, {}))
    examples = content.get("examples")
    if not isinstance(examples, list) or not all(isinstance(example, dict) for example in examples):
        raise InputError(f'{path} must hold {{"examples": [{{"input": ..., "target": ...}}, ...]}}.')
    questions = [
        Question(f"{_text(example, 'input', place)}\nAnswer:", _text(example, "target", place).strip())
        for number, example in enumerate(examples, 1)
        for place in [f"{path}, example {number}"]
    ]
    return _first_as_shots(questions, shots, path)


def crass(data_dir: str | None, seed: int) -> TaskQuestions:
    table, shots_file = find_crass(data_dir)
    questions = read_crass(table, seed)
    if shots_file is None:
        return _first_as_shots(questions, CRASS_SHOT_COUNT, table)
    shots = [_crass_shot(row, f"{shots_file}, row {number}") for number, row in read_json(shots_file)]
    if len(shots) != CRASS_SHOT_COUNT:
        raise InputError(f"{shots_file} has {len(shots)} rows. Give {CRASS_SHOT_COUNT}, or remove the file.")
    return TaskQuestions(questions, shots, CRASS_SHOTS)


def read_crass(path: str, seed: int) -> list[Question]:
    """The table has the correct answer first, so each row's options are shuffled."""
    questions, order = [], random.Random(seed)
    for number, row in read_csv(path, [CRASS_COLUMNS]):
        place = f"{path}, row {number}"
        cells = {name: row[find_column(row, [name], path)].strip() for name in CRASS_COLUMNS}
        premise, question, correct = (_text(cells, name, place) for name in CRASS_COLUMNS[:3])
        options = [cells[name] for name in CRASS_COLUMNS[2:] if cells[name]]
        order.shuffle(options)
        questions.append(_multiple_choice(f"{premise} {question}", options, options.index(correct), place))
    if not questions:
        raise InputError(f"{path} has no questions. It needs a header with {', '.join(CRASS_COLUMNS)}, and rows.")
    return questions


def _crass_shot(row: Mapping[str, Any], place: str) -> Question:
    premise, question, answer = (_text(row, name, place).strip() for name in ("premise", "question", "answer"))
    listed = row.get("options")
    options = [str(option).strip() for option in listed if option is not None] if isinstance(listed, list) else []
    options = [option for option in options if option]
    if answer not in options:
        raise InputError(f"{place}: options must be a list that holds the answer, {answer!r}.")
    return _multiple_choice(f"{premise} {question}", options, options.index(answer), place)


def _first_as_shots(questions: list[Question], shots: int, path: str) -> TaskQuestions:
    if len(questions) <= shots:
        raise InputError(f"{path} has {len(questions)} questions, so none is left after {shots} shots. Add some.")
    return TaskQuestions(questions[shots:], questions[:shots], "the first rows, left out of the score" if shots else "")


def _multiple_choice(text: str, options: Sequence[str] | None, correct: Any, place: str) -> Question:
    if not isinstance(options, list) or not 2 <= len(options) <= len(LETTERS):
        raise InputError(f"{place}: a question needs from 2 to {len(LETTERS)} options. Correct or remove the row.")
    if not isinstance(correct, int) or correct not in range(len(options)):
        raise InputError(f"{place}: the answer is {correct!r}, but must be a number from 0 to {len(options) - 1}.")
    lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
    return Question("\n".join([text, *lines, "Answer:"]), LETTERS[correct])


def _text(row: Mapping[str, Any], name: str, place: str) -> str:
    # An empty gold answer would make every reply right.
    if row.get(name) is None or not str(row[name]).strip():
        raise InputError(f"{place}: {name} is missing or empty. Fill it in, or remove the row.")
    return str(row[name])
