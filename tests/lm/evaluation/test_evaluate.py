import importlib
import json
import os
import pickle
import re
import runpy
import shutil
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from lm_eval.api.model import CacheHook
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from scl_hf import SCLForCausalLM
from scl_hf.cli.main import main
from scl_hf.errors import InputError
from scl_hf.lm.adapters import add_adapter
from scl_hf.lm.evaluation.catalog import TASK_FILES
from scl_hf.lm.evaluation.harness import SharingLM
from scl_hf.report.results import Result, results_in
from tests import tiny
from tests.lm.evaluation import exams

ROOT = Path(__file__).parents[3]
SOME = ("scl_mmlu_anatomy", "scl_bbh_causal_judgement", "crass")


def replies(results):
    return {(answer.task, answer.index): answer.answer for result in results for answer in result.answers}


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def generated(monkeypatch):
    """Each answer that the model, and not the cache, has given."""
    answers, keep = [], CacheHook.add_partial

    def counting(self, kind, request, answer):
        answers.append(answer)
        keep(self, kind, request, answer)

    monkeypatch.setattr(CacheHook, "add_partial", counting)
    return answers


def test_the_command_saves_each_answer_and_the_protocol_in_the_models_folder(scl_folder, data_dir, tmp_path, capsys):
    model = shutil.copytree(scl_folder, tmp_path / "model")
    main(["evaluate", str(model), "--tasks", "crass,scl_bbh_causal_judgement", "--data_dir", data_dir, "--bbh_shots=3"])
    crass, bbh = results_in(model / "_evaluation")
    assert (len(crass.answers), len(bbh.answers)) == (9, 4)
    origin = "the first rows, left out of the score"
    assert crass.protocol == {"shots": 3, "shots_from": origin, "crass_seed": 0, "limit": None}
    assert crass.first_prompt.startswith("It is 0. What if?\nA. ")
    assert crass.first_prompt.endswith(f"\n\n{crass.answers[0].question}")
    assert bbh.first_prompt.count("\nAnswer:") == 4
    assert "| crass " in capsys.readouterr().out


@pytest.mark.slow
def test_mmlu_is_averaged_over_questions_and_bbh_over_tasks(evaluate, backbone_folder, monkeypatch):
    monkeypatch.setattr(SharingLM, "_generate", lambda self, requests: [" A."] * len(requests))
    mmlu, bbh = evaluate(backbone_folder, "mmlu", "bbh")

    def means(result):
        tasks = {answer.task for answer in result.answers}
        right = [[answer.gold == "A" for answer in result.answers if answer.task == task] for task in tasks]
        return len(tasks), np.mean(np.concatenate(right)), np.mean([np.mean(task) for task in right])

    for result, count, which in ((mmlu, 57, 0), (bbh, 27, 1)):
        tasks, *both = means(result)
        assert both[0] != pytest.approx(both[1])
        assert (tasks, result.metrics["acc"].value) == (count, pytest.approx(both[which]))
        assert result.sample("acc").mean == pytest.approx(both[which])


def test_an_interrupted_run_answers_only_what_is_left(evaluate, scl_folder, generated, monkeypatch, tmp_path):
    expected = evaluate(scl_folder, "crass", output_dir=str(tmp_path / "whole"))
    generated.clear()
    counting = CacheHook.add_partial

    def interrupted(*args, **kwargs):
        if len(generated) == 2:
            raise KeyboardInterrupt
        return counting(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(CacheHook, "add_partial", interrupted)
        with pytest.raises(KeyboardInterrupt):
            evaluate(scl_folder, "crass", batch_size=2)
    assert evaluate(scl_folder, "crass") == expected
    assert len(generated) == 9


def test_other_weights_steps_or_precision_share_neither_cache_nor_result(evaluate, generated, tmp_path):
    model = tiny.model()
    folder = saved(model, tmp_path / "model")
    for options in ({}, {"denoising_steps": 2}, {"dtype": "bfloat16"}):
        evaluate(folder, "crass", limit=1, **options)
    model.scl_head.down.data[0, 0] += 1e-3
    evaluate(saved(model, folder), "crass", limit=1)
    assert len(generated) == 4
    evaluate(folder.rename(tmp_path / "moved"), "crass", limit=1)
    assert len(generated) == len(results_in(tmp_path / "scores")) == 4


@pytest.mark.parametrize(
    ("native", "stored", "expected"),
    [(True, "bfloat16", "bfloat16"), (True, "float32", "float32"), (False, "bfloat16", "float32")],
)
def test_a_cpu_scores_in_bf16_only_if_it_and_the_checkpoint_have_it(
    evaluate, tmp_path, monkeypatch, native, stored, expected
):
    monkeypatch.setattr("scl_hf.lm.evaluation.evaluator.has_fast_bf16", lambda _: native)
    folder = saved(tiny.backbone().to(getattr(torch, stored)), tmp_path / "model")
    (result,) = evaluate(folder, "crass", limit=1, dtype=None)
    assert result.provenance.dtype == expected


def test_a_penalty_in_the_models_generation_config_changes_no_answer(evaluate, tmp_path):
    model = tiny.model()
    plain = replies(evaluate(saved(model, tmp_path / "plain"), "crass", limit=2))
    model.generation_config.update(repetition_penalty=0.01, no_repeat_ngram_size=1)
    assert replies(evaluate(saved(model, tmp_path / "other"), "crass", limit=2, output_dir=str(tmp_path))) == plain


def test_the_cache_holds_json_and_a_pickle_in_it_is_not_loaded(evaluate, scl_folder, tmp_path):
    (result,) = evaluate(scl_folder, "crass", limit=1)
    with closing(sqlite3.connect(next(tmp_path.glob("scores/cache/*.db")))) as database, database:
        assert json.loads(database.execute("select value from unnamed").fetchone()[0]) == result.answers[0].answer
        database.execute("update unnamed set value = ?", [pickle.dumps("A")])
    with pytest.raises(InputError, match="not JSON"):
        evaluate(scl_folder, "crass", limit=1)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("ours", [pytest.param(True, marks=pytest.mark.slow), False])
def test_an_adapter_answers_as_its_merged_model(evaluate, backbone_folder, tmp_path, ours):
    config = LoraConfig(r=2, init_lora_weights=False, modules_to_save=["embed_tokens"] if ours else None)
    if ours:
        base = saved(tiny.model(tie_word_embeddings=True), tmp_path / "base")
        adapter = add_adapter(SCLForCausalLM.from_pretrained(base), config)
        torch.nn.init.normal_(adapter.get_input_embeddings().weight)
    else:
        base = backbone_folder
        adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    adapter.save_pretrained(tmp_path / "adapter")  # with no tokenizer
    merged = saved(adapter.merge_and_unload(), tmp_path / "merged")
    found, expected, before = (replies(evaluate(m, "crass", limit=2)) for m in (tmp_path / "adapter", merged, base))
    assert found == expected != before


def test_a_plain_model_of_another_architecture_is_scored(evaluate, tmp_path):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 1.0, "bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    model, tokenizer = GPT2LMHeadModel(GPT2Config(vocab_size=tiny.VOCABULARY, **sizes)).eval(), tiny.tokenizer()
    (result,) = evaluate(saved(model, tmp_path / "gpt2"), "crass", limit=2)
    inputs = tokenizer(result.first_prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]
    assert result.answers[0].answer == tokenizer.decode(tokens, skip_special_tokens=True)


def test_in_a_chat_template_shots_are_turns_and_models_with_other_templates_are_paired(evaluate, tmp_path):
    results = []
    for name in ("one", "two"):
        tokenizer, folder = tiny.tokenizer(), saved(tiny.backbone(), tmp_path / name)
        turns = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
        tokenizer.chat_template = f"<s>{name}{turns}<assistant>"
        tokenizer.save_pretrained(folder)
        results += evaluate(folder, "choice", apply_chat_template=True, limit=2)
    (plain,) = evaluate(folder, "choice", limit=2)
    assert re.findall(r"<(\w\w+)>", results[1].first_prompt) == ["system", *["user", "assistant"] * 3]
    assert results[0].questions_hash == results[1].questions_hash != plain.questions_hash
    assert results[0].folder_name != results[1].folder_name

    ids = torch.tensor(tokenizer.encode(results[1].first_prompt + "a", add_special_tokens=False))
    expected = tiny.backbone()(ids[None]).logits[0, -2].log_softmax(-1)[ids[-1]].item()
    assert results[1].answers[0].answer[0][0] == pytest.approx(expected, abs=1e-4)


def test_other_tasks_keep_their_metrics_and_only_means_can_be_paired(evaluate, scl_folder):
    choice, rolling = evaluate(scl_folder, "choice", "rolling", num_fewshot=1, limit=4)
    assert (choice.protocol["shots"], list(choice.metrics)) == (1, ["acc", "acc_norm"])
    picked = [np.argmax([score for score, _ in answer.answer]) == int(answer.gold) for answer in choice.answers]
    assert choice.sample("acc").values.tolist() == picked
    assert rolling.metrics["word_perplexity"].higher_is_better is False
    assert rolling.sample("word_perplexity") is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--limit", "0"], "--limit must be 1 or more"),
        (["--tasks", ","], "names no task"),
        (["--data_dir", "nowhere"], "nowhere is not a folder"),
        (["--data_dir", "."], "CRASS_FTM_main_data_set.csv does not exist"),
        (["--denoising_steps", "5"], "not trained with hints"),
        (["--num_fewshot", "2"], "--bbh_shots"),
        (["--apply_chat_template"], "has no chat template"),
        (["--tasks", "risky"], "--confirm_run_unsafe_code"),
        pytest.param(["--tasks", "helaswag"], "Did you mean hellaswag", marks=pytest.mark.slow),
    ],
)
def test_bad_options_stop_the_command_before_any_answer(backbone_folder, data_dir, generated, words, message):
    usual = ["--tasks", "crass", "--data_dir", data_dir, "--include_path", f"{data_dir}/tasks"]
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", backbone_folder, *usual, *words])
    assert not generated


def test_a_model_without_a_tokenizer_is_refused(evaluate, tmp_path):
    tiny.backbone().save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="tokenizer"):
        evaluate(tmp_path / "bare", "crass")


def test_a_sharding_launcher_is_refused(evaluate, scl_folder, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(InputError, match=r"ddp\.yaml"):
        evaluate(scl_folder, "crass")


def test_a_missing_lm_eval_names_the_extra(scl_folder, monkeypatch):
    importlib.import_module("scl_hf.lm.evaluation.evaluator")
    monkeypatch.delitem(sys.modules, "scl_hf.lm.evaluation.evaluator")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(SystemExit, match=r'pip install "scl-hf\[eval\]"'):
        main(["evaluate", scl_folder])


def test_a_result_survives_saving_and_a_newer_or_damaged_one_is_refused(tmp_path):
    result = exams.result("model", [1, 0, 1], question="a\u2028b\nc")
    folder = result.save(tmp_path)
    assert Result.load(folder) == result
    for path in folder.iterdir():  # as format 1 was written
        text = re.sub(r',\s*"(weights|description|prompt_format)": ({}|"")', "", path.read_text())
        assert text != path.read_text()
        path.write_text(text.replace('"format_version": 2', '"format_version": 1'))
    assert Result.load(folder) == result
    (folder / "answers.jsonl").write_text("")
    with pytest.raises(InputError, match="0 of 3 answers"):
        Result.load(folder)
    (folder / "results.json").write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="newer scl-hf"):
        Result.load(folder)


def test_a_script_prints_scores_beside_the_papers(backbone_folder, scl_folder, data_dir, tmp_path, monkeypatch, capsys):
    models = ["--base", backbone_folder, "--scl", scl_folder, "--denoising_steps=2", "--limit=2"]
    monkeypatch.setattr(sys, "argv", ["crass.py", *models, "--data_dir", data_dir, "--output_dir", str(tmp_path)])
    monkeypatch.syspath_prepend(ROOT / "eval")
    runpy.run_path(str(ROOT / "eval/crass.py"))
    rows = [line.replace("|", " ").split() for line in capsys.readouterr().out.splitlines() if "%" in line][1:]
    scores = {r.provenance.denoising_steps: f"{r.metrics['acc'].value:.2%}" for r in results_in(tmp_path)}
    assert [(row[0], row[1], row[-1]) for row in rows] == [("base", scores[1], "37.59%"), ("scl", scores[2], "59.48%")]


@pytest.mark.slow
@pytest.mark.parametrize("scl", [False, True])
def test_each_answer_equals_that_of_the_lm_eval_command(evaluate, backbone_folder, scl_folder, data_dir, tmp_path, scl):
    model = scl_folder if scl else backbone_folder
    # The SCL model must load through its stub, so there no task file may import the package first.
    tasks, files = (["choice"], f"{data_dir}/tasks") if scl else ([*SOME[:2], "scl_crass"], TASK_FILES)
    words = ["--model", "hf", "--model_args", f"pretrained={model},dtype=float32,trust_remote_code={scl}"]
    words += ["--tasks", ",".join(tasks), "--include_path", files, "--metadata", json.dumps({"data_dir": data_dir})]
    words += ["--device", "cpu", "--batch_size", 3, "--log_samples", "--output_path", tmp_path / "stock"]
    tiny.python("-m", "lm_eval", *words, env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")})
    for task, result in zip(tasks, evaluate(model, *tasks), strict=True):
        lines = next(tmp_path.glob(f"stock/*/samples_{task}_*")).read_bytes().splitlines()
        stock = [json.loads(line) for line in lines]
        assert [answer.scores["acc"] for answer in result.answers] == [sample["acc"] for sample in stock]
        if scl:
            expected = [float(reply[0][0]) for sample in stock for reply in sample["resps"]]
            assert [s for answer in result.answers for s, _ in answer.answer] == pytest.approx(expected, abs=1e-3)
        else:
            assert [answer.answer for answer in result.answers] == [sample["resps"][0][0] for sample in stock]


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(evaluate, scl_folder, data_dir, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["--config_file", ROOT / "accelerate_configs/ddp.yaml", "--num_processes", 2]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    words = [scl_folder, "--tasks", ",".join([*SOME, "rolling"]), "--denoising_steps=2", "--data_dir", data_dir]
    words += ["--include_path", f"{data_dir}/tasks", "--output_dir", tmp_path / "two"]
    own = ["--dataset_name", tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows(5)), "--max_new_tokens=4"]
    words += own
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    environment["ACCELERATE_USE_CPU"] = "true"
    tiny.python("-m", "accelerate.commands.launch", *launcher, "-m", "scl_hf", "evaluate", *words, env=environment)
    assert len(list(tmp_path.glob("two/cache/*.db"))) == 2
    *generated, rolling = evaluate(scl_folder, *SOME, "rolling", denoising_steps=2)
    for result in generated:
        assert Result.load(tmp_path / "two" / result.folder_name) == result
    shared = Result.load(tmp_path / "two" / rolling.folder_name)
    assert shared.metrics["bits_per_byte"].value == pytest.approx(rolling.metrics["bits_per_byte"].value, 1e-5)
    main(["evaluate", scl_folder, *own, "--denoising_steps=2", "--output_dir", str(tmp_path / "one")])
    (alone,) = results_in(tmp_path / "one")
    shared = Result.load(tmp_path / "two" / alone.folder_name)
    assert [answer.answer for answer in shared.answers] == [answer.answer for answer in alone.answers]
    assert shared.metrics["nll"].value == pytest.approx(alone.metrics["nll"].value, 1e-5)
