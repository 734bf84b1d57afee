"""`scl predict`, `scl evaluate --dataset_name`, `scl generate --tools` and `scl report`, on a user's own files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scl_hf.cli.main import main
from scl_hf.lm.evaluation import answering
from scl_hf.report import plots
from scl_hf.report.page import write_report
from scl_hf.report.results import results_in
from tests import tiny

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLS = [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]


def chat(ask, reply=None, system=None, **columns):
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": ask}]
    reply = {"content": reply} if isinstance(reply, str) else reply and {"tool_calls": reply}
    return {"messages": turns + ([{"role": "assistant", **reply}] if reply else []), **columns}


LEARNED = [chat("Hi", "Hello!"), chat("Hi", "Yo.", system="Be cool"), chat("Hi", CALLS, tools=TOOLS), chat("2+2", "4")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that knows `LEARNED` by heart, and held out three of its copies. Its base model has no chat template."""
    folder = tmp_path_factory.mktemp("own")
    base = tiny.save_backbone(folder / "stock", max_position_embeddings=192, initializer_range=0.05)
    files = {"dataset_name": LEARNED, "eval_dataset_name": [*LEARNED[:2], chat("Bye", "Later.")]}
    words = [f"--{key}={tiny.write_rows(folder / f'{key}.jsonl', rows)}" for key, rows in files.items()]
    words += ["--model_name_or_path", base, "--eval_on_start=false", "--sample_prompts=[]", "--objective=supervised"]
    words += ["--max_steps=130", "--learning_rate=1e-2", "--logging_steps=50", "--bf16=false"]
    main(["train", "quickstart", "--train_drafter=false", *words, "--output_dir", str(folder / "mine")])
    return folder / "mine"


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "draw", lambda *_: [])
    return str(shutil.copytree(trained, tmp_path / "mine"))


@pytest.fixture
def asked(monkeypatch):
    """The text of each prompt that is answered."""
    prompts, generate_all = [], answering.generate_all

    def recording(model, inputs, *arguments, **options):
        for index, tokens in generate_all(model, inputs, *arguments, **options):
            prompts.append(tiny.tokenizer().decode(inputs[index]))
            yield index, tokens

    monkeypatch.setattr(answering, "generate_all", recording)
    return prompts


def predict(model, rows, *words, name="rows.jsonl"):
    main(["predict", model, name if rows is None else tiny.write_rows(Path(name), rows), "--dtype=float32", *words])
    return [json.loads(line) for line in Path(f"predictions/{name}.answers.jsonl").read_text().splitlines()]


def evaluate(model, rows, *words):
    main(["evaluate", model, "--dataset_name", tiny.write_rows(Path("test.jsonl"), rows), *words])
    return max(results_in(Path(model, "_evaluation")), key=lambda result: len(result.answers))


def test_predict_answers_any_format_in_order_with_each_examples_tools_and_system_prompt(run, asked):
    rows = [chat("Hi", tools=TOOLS), {"instruction": "2+2", "output": "SECRET"}, chat("Hi", "SECRET", "Be cool")]
    rows += [{"prompt": "Hi", "id": 7}]
    lines = predict(run, rows)
    assert [line["example"] for line in lines] == rows
    assert [line["answer"] for line in lines] == ["", "4", "Yo.", "Hello!"]
    assert [call["function"] for call in lines[0]["tool_calls"]] == [CALLS[0]["function"]]
    assert {line["finish_reason"] for line in lines} == {"stop"}
    assert len(asked) == 4
    assert "SECRET" not in "".join(asked)


def test_predict_reads_a_table_of_prompts_alone_and_says_when_answers_are_cut(run, capsys):
    Path("rows.csv").write_text("\ufeffMy questions\nID;Question\n1;Hi\n2;2+2\n")
    lines = predict(run, None, "--max_new_tokens=3", "--dataset_columns={instruction: question}", name="rows.csv")
    assert [(line["answer"], line["finish_reason"]) for line in lines] == [("Hel", "length"), ("4", "stop")]
    assert "1 of them did not end within 3 tokens" in capsys.readouterr().out


def test_an_interrupted_prediction_answers_only_what_is_left(run, asked, monkeypatch):
    recording = answering.generate_all

    def interrupted(*arguments, **options):
        yield next(recording(*arguments, **options))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(answering, "generate_all", interrupted)
        with pytest.raises(SystemExit):
            predict(run, LEARNED)
    (journal,) = Path("predictions").rglob("*.jsonl")
    journal.write_text(journal.read_text() + '["cut by a kill", [1')
    assert [line["answer"] for line in predict(run, LEARNED)] == ["Hello!", "Yo.", "", "4"]
    assert len(asked) == 4
    assert not journal.parent.exists()


@pytest.mark.parametrize(
    ("command", "row", "message"),
    [
        (["predict", "rows.jsonl"], chat("x" * 300), r"rows.jsonl, \w+ 2: the prompt has 3\d\d tokens"),
        (["predict", "rows.jsonl"], {"colour": "red"}, r"rows.jsonl, \w+ 2: the columns"),
        (["predict", "rows.jsonl", "--max_new_tokens=0"], chat("Hi"), "must be 1 or more"),
        (["evaluate", "--dataset_name=rows.jsonl"], chat("Hi"), "no answers to compare with"),
        (["evaluate", "--dataset_name=rows.jsonl", "--split=dev"], chat("Hi"), "has no split 'dev'"),
        (["evaluate", "--max_new_tokens=5"], chat("Hi"), "applies only with --dataset_name"),
        (["generate", "--prompt=Hi", "--tools=rows.jsonl"], chat("Hi"), "--tools"),
    ],
)
def test_bad_input_is_named_before_any_answer(run, asked, command, row, message):
    tiny.write_rows(Path("rows.jsonl"), [chat("Hi"), row])
    with pytest.raises(SystemExit, match=message):
        main([command[0], run, *command[1:]])
    assert not asked


@pytest.mark.parametrize("tools", [json.dumps(TOOLS), "tools.json"])
def test_generate_offers_tools_and_shows_the_call(run, capsys, tools):
    Path("tools.json").write_text(json.dumps(TOOLS, indent=2))
    main(["generate", run, "--prompt", "Hi", "--tools", tools, "--dtype=float32"])
    assert '{"name": "f", "arguments": {"x": 1}}' in capsys.readouterr().out


def test_evaluate_shows_the_metrics_that_apply_and_the_stock_models_nll(run, capsys):
    other_call = [{"type": "function", "function": {"name": "f", "arguments": {"x": 2}}}]
    rows = [*LEARNED, chat("Hi", "Good day"), chat("Hi", other_call, tools=TOOLS)]
    values = {name: metric.value for name, metric in evaluate(run, rows).metrics.items()}

    model, tokenizer = AutoModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
    losses = []
    for row in rows:
        settings = {"tools": row.get("tools"), "return_dict": False}
        start = len(tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, **settings))
        ids = torch.tensor(tokenizer.apply_chat_template(row["messages"], **settings)[:-2])  # less the blank line
        losses += torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none"
        ).tolist()
    expected = {
        "tool_calls": 1 / 2,
        "tool_names": 1,
        "exact_match": 3 / 4,
        "nll": sum(losses) / len(losses),
        "stopped": 1,
    }
    assert values == pytest.approx(expected, rel=1e-4)
    assert list(values) == list(expected)
    assert "75.00%" in capsys.readouterr().out


def test_each_turn_is_a_question_but_a_chat_is_one_item_of_an_interval(run, asked):
    longer = {"messages": LEARNED[0]["messages"] + chat("Well?", "SECRET")["messages"]}
    result = evaluate(run, [longer, LEARNED[3]], "--max_new_tokens=9")
    assert [answer.scores["exact_match"] for answer in result.answers] == [1, 0, 1]
    sample = result.sample("exact_match")
    assert (sample.values.tolist(), sample.weights.tolist()) == ([0.5, 1], [2, 1])
    assert "SECRET" not in "".join(asked)


def test_plain_text_gets_an_nll_over_all_its_tokens_however_long(run, asked):
    result = evaluate(run, [{"text": "a" * 500}, {"text": "Hello"}])
    assert list(result.metrics) == ["nll"]
    assert [answer.weights["nll"] for answer in result.answers] == [500, 5]
    assert not asked


def test_scores_on_the_training_file_are_marked(run, trained, capsys):
    main(["evaluate", run, "--dataset_name", str(trained.with_name("dataset_name.jsonl"))])
    assert "The model trained on this data" in capsys.readouterr().out


def test_scores_on_the_training_folder_are_marked_unless_it_has_a_test_split(run, capsys):
    Path("data").mkdir()
    Path(run, "recipe.yaml").write_text("dataset_name: data")
    for name, is_marked in (("chats.jsonl", True), ("test.jsonl", False)):
        tiny.write_rows(Path("data", name), LEARNED[:1])
        main(["evaluate", run, "--dataset_name", "data"])
        assert ("The model trained on this data" in capsys.readouterr().out) == is_marked


def test_one_run_is_compared_with_its_base_on_the_same_prompts_and_only_once(run, asked, capsys):
    evaluate(
        run, [chat("Hi" if n % 2 else "2+2", "Hello!" if n % 2 else "4", id=n) for n in range(12)], "--max_new_tokens=9"
    )
    tuned = sorted(asked)
    Path(run, "drafter").mkdir()
    Path(run, "drafter/all_results.json").write_text(
        '{"eval_tokens_per_pass": 2.5, "eval_lookup_tokens_per_pass": 1.8}'
    )
    for _ in range(2):
        main(["report", run])
        assert sorted(asked[len(tuned) :]) == tuned
    assert "Better: mine against base, on test.jsonl. exact_match is 100.00% against 0.00%" in capsys.readouterr().out
    page = Path("runs/report/report.html").read_text()
    parts = [
        "stock fine-tuned on dataset_name.jsonl",
        "2.50 tokens a forward pass",
        "95% interval +",
        "in the chat template of mine",
        "<b>reference",
    ]
    assert [page.index(part) for part in parts] == sorted(page.index(part) for part in parts)


def test_without_a_test_set_the_held_out_examples_are_answered(run):
    section = write_report([run], Path("report"), 500).sections[0]
    assert [(score.label, score.value) for score in section.comparisons[0].scores] == [("base", 0), ("mine", 2 / 3)]


@pytest.mark.slow
def test_the_base_of_an_adapter_borrows_a_template_whose_tokens_it_lacks(recipe, tmp_path, monkeypatch, asked):
    monkeypatch.setattr(plots, "draw", lambda *_: [])
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    (tmp_path / "chat.jinja").write_text(turns + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}")
    main(["train", recipe, "--use_peft", "--max_steps=1", "--chat_template_path", str(tmp_path / "chat.jinja")])
    monkeypatch.chdir(tmp_path)
    evaluate("out", LEARNED[:2], "--max_new_tokens=2")
    report = write_report(["out"], Path("report"), 2)
    assert not report.notes
    assert "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n" in asked[-1]
    (nll,) = (comparison for comparison in report.sections[0].comparisons if comparison.metric == "nll")
    assert [score.sample.weights.tolist() for score in nll.scores] == [[len("Hello!") + 1, len("Yo.") + 1]] * 2


def test_a_changed_test_set_is_not_compared(run, asked):
    evaluate(run, LEARNED[:2], "--max_new_tokens=2")
    tiny.write_rows(Path("test.jsonl"), LEARNED[2:])
    assert "test.jsonl has changed" in write_report([run], Path("report"), 500).notes[0]
    assert len(asked) == 2


def test_a_model_that_never_learned_to_stop_is_cut_where_it_begins_another_turn(run, trained, monkeypatch):
    def rambling(model, inputs, *_, is_over, **__):
        tokens = tiny.tokenizer().encode("4\n\n### Instruction:\n3+3\n\n### Response:\n6", add_special_tokens=False)
        yield 0, next(tokens[:end] for end in range(len(tokens)) if is_over(tokens[:end]))

    monkeypatch.setattr(answering, "generate_all", rambling)
    (line,) = predict(str(trained.with_name("stock")), [chat("2+2")])
    assert (line["answer"], line["finish_reason"]) == ("4", "stop")


@pytest.mark.slow
def test_a_hub_id_is_a_run(run, trained, hub):
    hub.repos["someone/stock"] = {path.name: path.read_bytes() for path in trained.with_name("stock").iterdir()}
    evaluate(run, LEARNED, "--max_new_tokens=9")
    environment = hub.environment | {"PYTHONPATH": str(Path(__file__).parents[3])}
    assert "mine against someone/stock" in tiny.python("-m", "scl_hf", "report", "someone/stock", run, env=environment)
