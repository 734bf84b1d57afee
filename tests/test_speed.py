"""The speed benchmark runs. Nothing here depends on how long it takes."""

import os
from pathlib import Path

import pytest

from benchmarks import predict
from benchmarks.measuring import Target
from benchmarks.speed.generation import operations
from benchmarks.speed.inputs import steps_of
from scl_hf.lm.data import templates
from tests import tiny


def test_five_steps_at_7b_add_the_head_and_the_projection_four_times_to_one_backbone_pass():
    width, vocabulary = 4096, 32_000
    backbone = 2 * 32 * (4 * width**2 + 3 * width * 11_008)
    first, later = 2 * vocabulary * width, 2 * (4 * width + 128 + vocabulary) * width
    count, passes = operations(5)
    assert passes == 1
    assert count == pytest.approx(backbone + first + 4 * later, rel=1e-3)
    assert count < 1.15 * (backbone + first)


def test_a_target_counts_the_cases_that_meet_it():
    assert Target("a", "b", least=2).row([1.5, 2.25, 2])[2:] == ("2 or more", "1.50 to 2.25", "2 of 3")
    assert Target("a", "b", most=1).row([1.2])[2:] == ("1 or less", "1.20", "0 of 1")


def test_the_cases_have_the_prompts_and_the_sequences_that_the_docs_describe(tmp_path):
    model = tiny.save_backbone(tmp_path / "model")
    (step,) = steps_of(model, "ten system prompts", None, 0, 1)
    assert len(step) == 32
    assert 5 < len({tuple(row["input_ids"][:400]) for row in step}) <= 10
    assert all(set(row["labels"][:400]) == {-100} != set(row["labels"]) for row in step)
    (step,) = steps_of(model, "reasoning chats", None, 0, 1)
    texts = [tiny.tokenizer().decode(row["input_ids"]) for row in step]
    assert sorted(text.count("assistant\n") for text in texts) == sorted([*range(1, 7)] * 2)


@pytest.mark.slow
def test_the_benchmark_runs_on_a_random_model_with_no_network_and_no_data(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "SCL_DATA_DIR"}
    words = ["--only", "training", "generation", "tasks", "--models=tiny", "--tokens=200", "--steps=1", "--no_compile"]
    words += ["--cases=gsm8k-lora", "--controls", "--try=uncompiled", "--peers=1", "--sides", "defaults"]
    words += ["--tasks", "5 particles", f"--cache_dir={tmp_path}"]
    output = tiny.python("-m", "benchmarks.speed", *words, cwd=Path(__file__).parents[1], env=environment)
    for measure in ("the fastest tuned peer", "speed over TRL's", "time over stock generate", "share of time lost"):
        assert measure in output.rpartition("cases met")[2]


def test_the_benchmark_of_predict_finds_the_pipelines_answers(tmp_path, monkeypatch, capsys):
    tokenizer, model = tiny.tokenizer(), tiny.save_backbone(tmp_path / "model")
    tokenizer.chat_template, tokenizer.pad_token = templates.BOS + templates.INSTRUCTION, tokenizer.eos_token
    tokenizer.save_pretrained(model)
    file = tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows(5))
    monkeypatch.setattr("sys.argv", ["predict", model, file, "--max_new_tokens=4", "--batch_sizes", "2", "4"])
    predict.main()
    assert "5 of 5" in capsys.readouterr().out
