"""Models of format 1, whose head is a part of the hint-free logits."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from scl_hf import SCLForCausalLM, SCLTrainer
from scl_hf.errors import InputError
from scl_hf.lm import format1
from scl_hf.lm.export import export
from tests import tiny

STORED = Path(__file__).parents[1] / "stored" / "format-1"
EXAMPLES = [{"input_ids": ids, "labels": ids} for ids in tiny.batch([9] * 16)["input_ids"].tolist()]


def saved_model(folder, architecture="llama", **overrides):
    model = tiny.model(architecture, **overrides)
    format1.use_head(model)
    for weight in model.scl_head.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize(("kind", "lora"), [("model", None), ("adapter", LoraConfig(r=2))])
def test_a_stored_checkpoint_resumes_to_the_logits_of_its_unbroken_run(kind, lora, tmp_path):
    args, folder = tiny.arguments(tmp_path, max_steps=4), STORED / "resuming"
    run = SCLTrainer(str(folder / "base"), args, None, EXAMPLES, None, tiny.tokenizer(), peft_config=lora)
    run.train(str(folder / kind))
    run.save_model()
    expected = json.loads((folder / "expected.json").read_text())[kind]
    for model in (run.model, SCLForCausalLM.from_pretrained(tmp_path)):
        assert tiny.logits(model)[0, -1, :8].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_a_stored_model_exports_with_its_recorded_logits(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)  # the adapter names its base by a relative path
    SCLForCausalLM.from_pretrained(kind).save_pretrained(tmp_path / "again")
    tiny.tokenizer().save_pretrained(tmp_path / "again")
    export(str(tmp_path / "again"), tmp_path / "stock")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    assert type(stock).__name__ == "LlamaForCausalLM"
    expected = json.loads(Path("expected.json").read_text())[kind]["logits"]
    assert stock(torch.tensor([[0, 40, 41, 42]])).logits[0, -1, :8].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", format1.FOLDABLE)
def test_the_head_folds_into_one_more_layer(architecture, tmp_path):
    model = saved_model(tmp_path / "scl", architecture, hidden_act="gelu")
    export(str(tmp_path / "scl"), tmp_path / "stock")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    assert (stock.config.model_type, stock.config.num_hidden_layers) == (architecture, 3)
    torch.testing.assert_close(tiny.logits(stock), tiny.logits(model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("architecture", ["gemma2", "cohere"])
def test_the_head_acts_before_the_final_norm_and_cannot_be_folded_into_any_layer(architecture, tmp_path):
    head = saved_model(tmp_path / "scl", architecture).scl_head
    model, stock, batch = SCLForCausalLM.from_pretrained(tmp_path / "scl"), tiny.backbone(architecture), tiny.batch()
    stock.model.norm.register_forward_pre_hook(lambda module, inputs: head(inputs[0]))
    torch.testing.assert_close(tiny.logits(model), tiny.logits(stock))
    torch.testing.assert_close(model(**batch, loss_only=True).loss, stock(**batch).loss)
    assert [len(model(batch["input_ids"], output_hidden_states=True).hidden_states) for _ in range(2)] == [3, 3]
    with pytest.raises(InputError, match=f"not of {architecture}"):
        export(str(tmp_path / "scl"), tmp_path / "stock")


@pytest.mark.parametrize("objective", ["scl", "supervised"])
@pytest.mark.parametrize("lora", [None, LoraConfig(r=2)])
def test_it_trains_further_with_its_head(objective, lora, tmp_path):
    start = saved_model(tmp_path / "start")
    args = tiny.arguments(tmp_path / "out", objective=objective)
    run = SCLTrainer(str(tmp_path / "start"), args, None, EXAMPLES, EXAMPLES, peft_config=lora)
    torch.testing.assert_close(tiny.logits(run.model), tiny.logits(start))
    before = run.evaluate()["eval_loss"]
    run.train()
    run.save_model()
    assert run.evaluate()["eval_loss"] < before
    assert torch.equal(tiny.logits(SCLForCausalLM.from_pretrained(tmp_path / "out")), tiny.logits(run.model))
