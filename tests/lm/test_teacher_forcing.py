import pytest

from scl_hf import SCLForCausalLM
from scl_hf.lm.task import CausalLMTask
from scl_hf.training.diagnostics import diagnose
from tests import tiny

METRICS = CausalLMTask().metrics


def test_one_step_is_the_hint_free_nll():
    model, batch = tiny.model(), tiny.batch()
    assert diagnose(model, [batch], METRICS)["steps"][1]["loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def test_five_step_accuracy_is_that_of_greedy_decoding():
    model, prompt = tiny.model(), tiny.batch((4,))["input_ids"]
    ids = model.generate(prompt, denoising_steps=5, max_new_tokens=20, eos_token_id=None)
    labels = ids.clone()
    labels[:, :4] = -100
    steps = diagnose(model, [{"input_ids": ids, "attention_mask": ids >= 0, "labels": labels}], METRICS)["steps"]
    assert steps[1]["mean_token_accuracy"] < steps[5]["mean_token_accuracy"] == 1


def test_a_supervised_model_has_no_hinted_figures():
    curves = diagnose(SCLForCausalLM.from_backbone(tiny.backbone(), objective="supervised"), [tiny.batch()], METRICS)
    assert {kind: list(levels) for kind, levels in curves.items()} == {"steps": [1]}
