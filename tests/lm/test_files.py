"""Users' files, from the command line to the tokens that are learned."""

import shutil
from pathlib import Path

import pytest

from tests import small


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/runs/base", tmp_path / "base")
    (tmp_path / "recipe.yaml").write_text("{model_name_or_path: base, output_dir: out, bf16: false, use_cpu: true}")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "words", "learned"),
    [
        ("story.txt", "Once, there was a fox.\n", [], "⟦Once, there was a fox."),
        ("a.csv", "Quiz, week 1\n\nInstruction;Output\nSum 1, 2;3\n", [], "⟦3"),
        ("a.csv", "Quiz\nQ;A\nSum 1, 2;3\n", ["--dataset_columns={instruction: q, output: a}"], "⟦3"),
    ],
    ids=["plain text", "a title", "a title and other names"],
)
def test_a_file_as_people_save_it_is_learned(capsys, name, content, words, learned):
    Path(name).write_text(content)
    small.scl("train", "recipe.yaml", "--dataset_name", name, "--dry_run", *words)
    assert learned in capsys.readouterr().out


def test_the_best_checkpoint_is_not_chosen_on_the_test_split():
    Path("data").mkdir()
    for split in ("train", "test"):
        Path(f"data/{split}.txt").write_text(split)
    best = ("--load_best_model_at_end", "--eval_strategy=epoch", "--save_strategy=epoch")
    with pytest.raises(SystemExit, match="must not select the checkpoint"):
        small.scl("train", "recipe.yaml", "--dataset_name=data", "--dataset_test_split=test", *best)
