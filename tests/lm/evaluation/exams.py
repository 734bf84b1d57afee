"""Small benchmark files in the layouts of the real ones."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from scl_hf.report.results import Answer, Metric, Provenance, Result

HEADER = "PCTID;BatchID;Premise;QCC;CorrectAnswer;Answer1;Answer2;PossibleAnswer3"
MARKUP = '<script>document.title="run"</script><img src=x> $x^$ {{7*7}}'
OWN_TASKS = """\
dataset_path: json
dataset_kwargs: {{data_files: {{test: {rows}}}}}
test_split: test
"""


def subjects(benchmark):
    from scl_hf.lm.evaluation.catalog import TASK_FILES

    return sorted(path.stem for path in (TASK_FILES / benchmark).glob("[!_]*.yaml"))


def write_mmlu(folder, test, dev):
    (folder / "mmlu/all").mkdir(parents=True, exist_ok=True)
    for split, rows in {"test": test, "dev": dev}.items():
        pq.write_table(pa.Table.from_pylist(rows), folder / f"mmlu/all/{split}-00000-of-00001.parquet")


def write_bbh(folder, name, examples):
    (folder / "bbh").mkdir(parents=True, exist_ok=True)
    content = {"canary": "", "examples": [{"input": text, "target": target} for text, target in examples]}
    (folder / f"bbh/{name}.json").write_text(json.dumps(content))


def write_crass(folder, rows, header=HEADER):
    (folder / "crass").mkdir(parents=True, exist_ok=True)
    (folder / "crass/table.csv").write_text("\n".join([header, *rows]) + "\n")
    return str(folder)


def crass_rows(count):
    return [f"{n};;It is {n}.;What if{' so' * (n % 5)}?;right;wrong;false;{'odd' * (n % 2)}" for n in range(count)]


def write_all(folder):
    """Every subject, with questions of uneven length and tasks of uneven size."""
    draw = random.Random(0)

    def text():
        return "".join(draw.choices("abcdefgh ", k=draw.randint(1, 24))) + "?"

    def rows(size):
        return [
            {"question": text(), "subject": subject, "choices": list("wxyz"), "answer": draw.randrange(4)}
            for index, subject in enumerate(subjects("mmlu"))
            for _ in range(size(index))
        ]

    write_mmlu(folder, rows(lambda index: 7 if index < 2 else 2), rows(lambda _: 5))
    for index, name in enumerate(subjects("bbh")):
        write_bbh(folder, name, [(text(), draw.choice("AB")) for _ in range(7 if index < 2 else 2)])
    write_crass(folder, crass_rows(12))

    (folder / "tasks").mkdir()
    lines = [{"text": text() * 3, "options": ["a", "b", "cd", "cde"], "label": draw.randrange(4)} for _ in range(9)]
    (folder / "tasks/rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    own = {
        "choice": "output_type: multiple_choice\ndoc_to_text: text\ndoc_to_choice: options\ndoc_to_target: label\n"
        "description: Pick one of them.\nnum_fewshot: 2\nfewshot_split: test",
        "rolling": "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: '{{text * 9}}'",
        "risky": "doc_to_text: text\ndoc_to_target: text\nunsafe_code: true\ngeneration_kwargs: {until: []}",
    }
    for name, body in own.items():
        source = OWN_TASKS.format(rows=folder / "tasks/rows.jsonl")
        (folder / f"tasks/{name}.yaml").write_text(f"task: {name}\n{source}{body}\n")
    return str(folder)


def result(model, right, question="Why?", questions_hash="same", weight_files_hash=None):
    """A result with one question for each entry of `right`."""
    answers = [
        Answer(task="quiz", index=index, question=question, gold="A", answer="BA"[ok], scores={"acc": float(ok)})
        for index, ok in enumerate(right)
    ]
    return Result(
        benchmark="quiz",
        provenance=Provenance(
            model=model,
            model_hash=str(sum(map(ord, model))),
            weight_files_hash=weight_files_hash,
            denoising_steps=1,
            dtype="float32",
        ),
        protocol={"shots": 0, "limit": None},
        questions_hash=questions_hash,
        first_prompt=question,
        metrics={"acc": Metric(value=sum(right) / len(right), higher_is_better=True, by_task={})},
        answers=answers,
    )
