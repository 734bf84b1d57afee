import json

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from scl_hf import SCLForCausalLM, SCLTrainer
from scl_hf.cli.main import main
from scl_hf.errors import InputError
from scl_hf.lm.export import export
from tests import tiny


def save(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def load_stock(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert type(model).__module__.startswith("transformers.")
    assert not list(folder.glob("*.py"))
    return model


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_model_is_cast_and_keeps_its_head(architecture, tmp_path):
    model = tiny.model(architecture)
    export(save(model, tmp_path / "scl"), tmp_path / "stock", "bfloat16")
    assert load_stock(tmp_path / "stock").dtype == torch.bfloat16
    exported = SCLForCausalLM.from_pretrained(tmp_path / "stock")
    torch.testing.assert_close(exported.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head"]},
    ],
)
def test_an_adapter_is_merged_even_if_it_trained_the_embeddings(tied, lora, tmp_path):
    base = tiny.save_backbone(tmp_path / "base", tie_word_embeddings=tied)
    run = SCLTrainer(base, tiny.arguments(tmp_path / "adapter"), None, tiny.rows(16), peft_config=LoraConfig(**lora))
    run.train()
    run.save_model()
    main(["export", str(tmp_path / "adapter"), str(tmp_path / "stock")])
    torch.testing.assert_close(tiny.logits(load_stock(tmp_path / "stock")), tiny.logits(run.model), rtol=0, atol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "stock").chat_template == run.processing_class.chat_template


@pytest.mark.slow
def test_qlora_trains_evaluates_saves_reloads_and_exports(recipe, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = tiny.save_backbone(tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=16)
    quantised = [
        "--model_name_or_path",
        base,
        "--use_peft",
        "--load_in_4bit",
        "--use_bnb_nested_quant",
        "--lora_dropout=0",
    ]
    main(["train", recipe, *quantised, "--eval_on_start", "--activation_checkpointing"])
    results = json.loads((tmp_path / "out" / "all_results.json").read_text())
    assert results["eval_loss"] < results["initial_eval_loss"] - 0.5

    main(["train", recipe, *quantised, "--output_dir", str(tmp_path / "unevaluated")])
    model = SCLForCausalLM.from_pretrained(tmp_path / "out")
    assert any(type(module).__name__ == "Linear4bit" for module in model.modules())
    torch.testing.assert_close(
        tiny.logits(model), tiny.logits(SCLForCausalLM.from_pretrained(tmp_path / "unevaluated"))
    )

    main(
        [
            "train",
            recipe,
            "--model_name_or_path",
            str(tmp_path / "out"),
            "--output_dir",
            str(tmp_path / "more"),
            "--eval_on_start",
        ]
    )
    reloaded = json.loads((tmp_path / "more" / "all_results.json").read_text())
    assert reloaded["initial_eval_loss"] == pytest.approx(results["eval_loss"], rel=1e-5)

    export(str(tmp_path / "out"), tmp_path / "stock")
    assert "quantization_config" not in (tmp_path / "stock" / "config.json").read_text()
    torch.testing.assert_close(tiny.logits(load_stock(tmp_path / "stock")), tiny.logits(model), rtol=0, atol=1e-3)


def test_a_folder_with_a_model_is_not_overwritten(tmp_path):
    with pytest.raises(InputError, match="already holds a model"):
        export(save(tiny.model(), tmp_path), tmp_path)


def test_a_model_that_decodes_from_noise_is_exported_with_a_warning(tmp_path, caplog):
    model = SCLForCausalLM.from_backbone(tiny.model(), start_from_noise=True)
    export(save(model, tmp_path / "scl"), tmp_path / "stock")
    assert "decode in one step from no hint" in caplog.text
    assert SCLForCausalLM.from_pretrained(tmp_path / "stock").config.start_from_noise
