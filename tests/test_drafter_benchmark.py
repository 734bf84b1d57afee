import json

import pytest

from benchmarks.drafter import agreement
from benchmarks.drafter.__main__ import main
from benchmarks.drafter.cases import DATA
from tests import tiny


@pytest.mark.slow
def test_one_command_makes_every_table_and_a_second_run_measures_nothing_again(tmp_path, monkeypatch, capsys):
    model = tiny.backbone()
    model.generation_config.eos_token_id = list(range(1, tiny.VOCABULARY, 4))  # so that answers end
    model.save_pretrained(tmp_path / "tiny")
    tiny.tokenizer().save_pretrained(tmp_path / "tiny")
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows(12))
    for kind in ("gsm8k", "instructions"):
        monkeypatch.setitem(DATA, kind, ("rows.jsonl", slice(8), slice(8, None)))
    words = [f"--cases={tmp_path / 'tiny'}:gsm8k", f"--data_dir={tmp_path}", f"--output_dir={tmp_path}"]
    words += ["--seeds=1", "--trial_steps=2", "--max_new_tokens=12", "--lookup_tokens=3", "--long_prompt=99"]
    words += ["--dtype=bfloat16", "--drafter_kwargs", json.dumps({"max_steps": 2, "max_new_tokens": 8})]
    main([*words, f"--picture={tmp_path / 'speed.png'}"])
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    first = capsys.readouterr().out
    targets = first[first.index("Targets, on") :]
    for measure in (
        "over DFlash",
        "over the control",
        "best prompt lookup",
        "a batch of 16",
        "epochs of the fine-tune",
    ):
        assert measure in targets
    assert "largest gap" in first
    assert "nan" not in targets
    main(words)
    assert capsys.readouterr().out.endswith(targets)


def test_a_gsm8k_answer_is_scored_by_its_last_result():
    reference = {"content": "She sold 48/2 = 24 clips.\nShe sold 48+24 = 1,072 clips in 2 months."}
    assert agreement.score("gsm8k", {"content": "It is 1000 + 72 = $1072."}, reference)
    assert not agreement.score("gsm8k", {"content": "It is 48/2 = 24."}, reference)


def test_a_tool_call_is_scored_by_its_name_and_arguments_and_not_its_id():
    def message(id, amount):
        return {"tool_calls": [{"id": id, "function": {"name": "tip", "arguments": {"amount": amount}}}]}

    assert agreement.score("tools", message("", 5), message("call00001", 5))
    assert not agreement.score("tools", message("", 6), message("call00001", 5))
    assert not agreement.score("tools", {"content": "5"}, message("call00001", 5))
