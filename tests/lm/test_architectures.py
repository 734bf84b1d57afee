"""Every kind of backbone, against the stock model."""

import copy
import re
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file

from scl_hf import SCLForCausalLM
from scl_hf.lm.adapters import add_adapter
from tests import tiny
from tests.lm import architectures

# The quick tests take one of each kind.
QUICK = ("llama", "gemma2", "gpt_oss", "mistral3", "lfm2", "qwen3_moe")
EACH = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in architectures.ALL]
)


def without_dropout(model):
    """Training mode, in which the router loss counts."""
    for module in model.modules():
        module.training = module is model
    return model


def gradients(loss, model):
    weights = {name: weight for name, weight in model.named_parameters() if not name.startswith("scl_head")}
    found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return {name: grad for name, grad in zip(weights, found, strict=True) if grad is not None}


@EACH
def test_the_supervised_loss_and_gradients_are_the_stock_models_and_documents_stay_apart(name):
    stock, batch = architectures.backbone(name), tiny.batch()
    batch["input_ids"][1, :4] = batch["input_ids"][0, :4]
    batch["labels"][1, 3] = batch["input_ids"][1, 3]
    model = without_dropout(SCLForCausalLM.from_backbone(copy.deepcopy(stock), objective="supervised"))
    balanced = {"output_router_logits": True} if "router_aux_loss_coef" in architectures.ALL[name] else {}
    expected, loss = stock(**batch, **balanced, use_cache=False).loss, model(**batch, loss_only=True).loss
    assert (model.runner.packing_obstacle is None) == (name in architectures.FAST), model.runner.packing_obstacle
    assert model.runner.transform is not None
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(loss, model), gradients(expected, stock), rtol=1e-3, atol=2e-5)

    lengths, ids = (11, 1, 4, 8), tiny.batch([24])["input_ids"]
    with torch.no_grad():
        packed = model.eval()(input_ids=ids, position_ids=torch.cat([torch.arange(n) for n in lengths])[None]).logits
        alone = torch.cat([stock(input_ids=part, use_cache=False).logits for part in ids.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(packed, alone, rtol=1e-4, atol=1e-4)


def train(model, steps=4):
    batch, weights = tiny.batch(), [weight for weight in model.parameters() if weight.requires_grad]
    before, optimizer = model.eval()(**batch, loss_only=True).loss, torch.optim.Adam(weights, 3e-3)
    with model.while_training():
        for step in range(steps):
            optimizer.zero_grad()
            model.train()(**batch, noise_keys=torch.arange(3) + 3 * step, loss_only=True).loss.backward()
            assert not [name for name, x in model.named_parameters() if x.requires_grad and x.grad is None]
            optimizer.step()
    assert model.eval()(**batch, loss_only=True).loss < before - 0.02
    assert model.scl_head.down.any()


@EACH
def test_scl_trains_and_the_saved_folder_is_the_stock_model_with_our_logits(name, tmp_path):
    stock = architectures.backbone(name)
    stock.save_pretrained(tmp_path / "base")
    model = SCLForCausalLM.from_backbone(tmp_path / "base")
    train(model)
    model.save_pretrained(tmp_path / "out")
    ours, theirs = (load_file(tmp_path / folder / "model.safetensors") for folder in ("out", "base"))
    assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in theirs.items()}
    assert torch.equal(tiny.logits(type(stock).from_pretrained(tmp_path / "out")), tiny.logits(model))

    settings = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "denoising_steps": 2}
    settings |= {"input_ids": tiny.batch()["input_ids"][:1], "output_scores": True, "return_dict_in_generate": True}
    scores = SCLForCausalLM.from_pretrained(tmp_path / "out").generate(**settings).scores
    torch.testing.assert_close(scores, model.generate(**settings).scores)
    assert not torch.equal(scores[0], model.generate(**settings | {"denoising_steps": 1}).scores[0])


@EACH
def test_lora_trains_the_text_side_with_its_experts_and_stock_peft_gives_our_logits(name, tmp_path):
    stock = architectures.backbone(name)
    stock.save_pretrained(tmp_path / "base")
    model = add_adapter(SCLForCausalLM.from_backbone(tmp_path / "base"), LoraConfig(r=4, lora_dropout=0.05))
    train(model)
    model.save_pretrained(tmp_path / "out")
    saved = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert all("lora_" in key and "visual" not in key and "vision" not in key for key in saved)
    has_experts = any(".experts." in key for key in stock.state_dict())
    assert any(".experts." in key and "lora_B" in key and saved[key].any() for key in saved) == has_experts
    loader = AutoPeftModel if "vision_config" in architectures.ALL[name] else AutoPeftModelForCausalLM
    reloaded = loader.from_pretrained(str(tmp_path / "out"))
    torch.testing.assert_close(tiny.logits(reloaded), tiny.logits(model))
    merged = SCLForCausalLM.from_pretrained(tmp_path / "out").merge_and_unload()
    torch.testing.assert_close(tiny.logits(merged), tiny.logits(model), rtol=1e-3, atol=1e-3)


def test_the_docs_name_the_path_of_each_architecture():
    text = (Path(__file__).parents[2] / "docs" / "method.md").read_text()
    for path, names in (("fast", architectures.FAST), ("general", architectures.GENERAL)):
        assert set(re.findall(r"`(\w+)`", re.search(rf"^\| {path} \|.*", text, re.MULTILINE)[0])) == set(names)
    assert len(architectures.ALL) >= 30
