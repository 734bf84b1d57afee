import json
from pathlib import Path

import pytest
import torch
import yaml
from accelerate import FullyShardedDataParallelPlugin
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, pipeline

from scl_hf import SCLForCausalLM, SCLTrainer
from scl_hf.errors import InputError
from tests import tiny
from tests.hub import TOKEN


def trainer(model, folder, lora=None, **overrides):
    return SCLTrainer(
        model,
        tiny.arguments(folder, **overrides),
        train_dataset=tiny.rows(16),
        eval_dataset=tiny.rows(5, seed=1),
        processing_class=tiny.tokenizer(),
        peft_config=lora,
    )


@pytest.fixture
def saved(backbone_folder, tmp_path):
    run = trainer(backbone_folder, tmp_path / "adapter", LoraConfig(r=4, task_type="CAUSAL_LM"), hint_dropout=0.25)
    run.train()
    run.save_model()
    return run


def test_the_adapter_is_a_plain_one_on_its_real_base_with_the_head_beside_it(saved, backbone_folder, tmp_path):
    weights = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert len([name for name in weights if "lora_" in name]) == len(weights) == 2 * 7 * 2
    assert load_file(tmp_path / "adapter" / "scl" / "head.safetensors")["down"].any()
    assert LoraConfig.from_pretrained(str(tmp_path / "adapter")).base_model_name_or_path == backbone_folder
    for loader in (AutoModelForCausalLM, AutoPeftModelForCausalLM):
        stock = loader.from_pretrained(str(tmp_path / "adapter"))
        assert not [module for module in stock.modules() if type(module).__module__.startswith("scl_hf")]
        assert torch.equal(tiny.logits(stock), tiny.logits(saved.model))


def test_an_adapter_reloads_with_its_logits_head_and_settings(saved, tmp_path):
    loaded = SCLForCausalLM.from_pretrained(tmp_path / "adapter")
    assert torch.equal(loaded.scl_head.down, saved.model.scl_head.down)
    assert torch.equal(tiny.logits(loaded), tiny.logits(saved.model))
    assert loaded.config.hint_dropout == 0.25
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(tiny.logits(SCLForCausalLM.from_pretrained(tmp_path / "again")), tiny.logits(loaded))


def test_sharded_checkpoints_are_refused_only_where_they_would_lose_the_head(backbone_folder, tmp_path):
    shipped = yaml.safe_load((Path(__file__).parents[2] / "accelerate_configs/fsdp2.yaml").read_text())["fsdp_config"]
    whole, sharded = (
        FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
        for kind in (shipped["fsdp_state_dict_type"], "SHARDED_STATE_DICT")
    )
    trainer(backbone_folder, tmp_path, LoraConfig(), objective="supervised").model.prepare_for_fsdp(sharded)
    model = trainer(backbone_folder, tmp_path, LoraConfig()).model
    model.prepare_for_fsdp(whole)
    with pytest.raises(InputError, match="would lack the head"):
        model.prepare_for_fsdp(sharded)


def test_an_adapter_runs_in_the_pipeline(saved, tmp_path):
    settings = {"max_new_tokens": 6, "do_sample": False, "denoising_steps": 3}
    result = pipeline(
        "text-generation",
        SCLForCausalLM.from_pretrained(tmp_path / "adapter"),
        tokenizer=tiny.tokenizer(),
        device="cpu",
    )("Hi", return_tensors=True, **settings)
    expected = saved.model.cpu().eval().generate(**tiny.tokenizer()("Hi", return_tensors="pt"), **settings)
    assert result[0]["generated_token_ids"] == expected[0].tolist()


@pytest.mark.slow
def test_an_adapter_reloads_in_a_new_process(saved, tmp_path):
    script = "import sys, torch, scl_hf; from tests import tiny\n"
    script += "torch.save(tiny.logits(scl_hf.SCLForCausalLM.from_pretrained(sys.argv[1])), sys.argv[2])"
    tiny.python("-c", script, tmp_path / "adapter", tmp_path / "logits.pt")
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), tiny.logits(saved.model))


def test_an_adapter_trains_further(saved, tmp_path):
    further = trainer(str(tmp_path / "adapter"), tmp_path / "further")
    before = further.evaluate()["eval_loss"]
    assert before == pytest.approx(saved.evaluate()["eval_loss"])
    trainable = [{name for name, p in run.model.named_parameters() if p.requires_grad} for run in (saved, further)]
    assert trainable[0] == trainable[1]
    further.train()
    further.save_model()
    assert further.evaluate()["eval_loss"] < before
    assert torch.equal(tiny.logits(SCLForCausalLM.from_pretrained(tmp_path / "further")), tiny.logits(further.model))


def test_an_adapter_over_an_scl_checkpoint_starts_from_its_head(tmp_path):
    tiny.model().save_pretrained(tmp_path / "full")
    run = trainer(str(tmp_path / "full"), tmp_path / "adapter", LoraConfig())
    assert torch.equal(run.model.scl_head.down, tiny.model().scl_head.down)
    run.train()
    run.save_model()
    assert torch.equal(tiny.logits(SCLForCausalLM.from_pretrained(tmp_path / "adapter")), tiny.logits(run.model))


def test_a_supervised_adapter_reloads(backbone_folder, tmp_path):
    run = trainer(backbone_folder, tmp_path, LoraConfig(), objective="supervised")
    run.train()
    run.save_model()
    assert not any("scl_head" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert torch.equal(tiny.logits(SCLForCausalLM.from_pretrained(tmp_path)), tiny.logits(run.model))
    assert trainer(str(tmp_path), tmp_path / "further").model.config.objective == "supervised"


def test_activation_checkpointing_gives_the_same_gradients(backbone_folder, tmp_path):
    runs = [trainer(backbone_folder, tmp_path, LoraConfig(), activation_checkpointing=on) for on in (False, True)]
    plain, checkpointed = (tiny.logged((run.train(), run.state.log_history)[1], "grad_norm") for run in runs)
    assert checkpointed == pytest.approx(plain, rel=1e-5)


def test_the_best_checkpoint_is_chosen_by_eval_loss(backbone_folder, tmp_path):
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    run = trainer(
        backbone_folder, tmp_path, LoraConfig(), load_best_model_at_end=True, greater_is_better=True, **every_step
    )
    run.train()
    losses = tiny.logged(run.state.log_history, "eval_loss")
    assert max(losses) > losses[-1]
    assert run.evaluate()["eval_loss"] == pytest.approx(max(losses))


def test_an_adapter_resumes_exactly(backbone_folder, tmp_path):
    settings = {"lora": LoraConfig(lora_dropout=0.1), "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    unbroken = trainer(backbone_folder, tmp_path / "a", **settings)
    unbroken.train()
    resumed = trainer(backbone_folder, tmp_path / "b", **settings)
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_learns_and_saves_added_tokens(tmp_path, tied):
    tokenizer, base = tiny.tokenizer(), tiny.save_backbone(tmp_path / "base", tie_word_embeddings=tied)
    tokenizer.add_tokens(["green"])
    run = SCLTrainer(
        base, tiny.arguments(tmp_path / "out"), None, tiny.rows(16), None, tokenizer, peft_config=LoraConfig()
    )
    before = tiny.logits(run.model)
    run.train()
    run.save_model()
    after = tiny.logits(SCLForCausalLM.from_pretrained(tmp_path / "out"))
    assert before.shape[-1] == tiny.VOCABULARY + 1
    assert torch.equal(after, tiny.logits(run.model))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoraConfig(target_modules=["qproj"]), "qproj"),
        (PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "virtual tokens"),
    ],
)
def test_adapters_that_do_not_fit_are_refused(backbone_folder, tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        trainer(backbone_folder, tmp_path, config)


@pytest.mark.parametrize(
    ("wrapped", "options"),
    [(False, {"task_type": "CAUSAL_LM"}), (True, {}), (True, {"modules_to_save": ["scl_head"]})],
)
def test_a_model_from_get_peft_model_trains_and_saves_a_plain_adapter(backbone_folder, tmp_path, wrapped, options):
    base = (SCLForCausalLM.from_backbone if wrapped else AutoModelForCausalLM.from_pretrained)(backbone_folder)
    given = get_peft_model(base, LoraConfig(target_modules=["q_proj", "lm_head"], **options))
    kind, before = type(given), tiny.logits(given)
    run = trainer(given, tmp_path)
    run.train()
    run.save_model()
    assert type(given) is kind
    assert not torch.allclose(tiny.logits(given), before, atol=0.01)
    assert torch.equal(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(str(tmp_path))), tiny.logits(given))
    assert SCLForCausalLM.from_pretrained(tmp_path).scl_head.down.any()


def test_a_base_in_the_home_folder_is_named_in_full_but_not_in_a_push(connected_hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = trainer(tiny.save_backbone(tmp_path / "base"), tmp_path / "out", LoraConfig()).model
    model.push_to_hub("owner/tuned", token=TOKEN)
    files = connected_hub.repos["owner/tuned"]
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "~/base"
    assert "scl/head.safetensors" in files
    assert not [name for name, content in files.items() if str(tmp_path).encode() in content]
    model.save_pretrained(tmp_path / "out")
    assert LoraConfig.from_pretrained(str(tmp_path / "out")).base_model_name_or_path == str(tmp_path / "base")


def test_an_adapter_refuses_a_base_whose_weights_have_changed(tmp_path):
    run = trainer(tiny.save_backbone(tmp_path / "base"), tmp_path / "adapter", LoraConfig())
    run.save_model()
    assert SCLForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.bfloat16).dtype == torch.bfloat16
    tiny.save_backbone(tmp_path / "base", initializer_range=0.1)
    with pytest.raises(InputError, match="no longer has the weights"):
        SCLForCausalLM.from_pretrained(tmp_path / "adapter")


def test_an_adapter_over_weights_that_were_never_saved_is_refused(backbone_folder, tmp_path):
    full = trainer(backbone_folder, tmp_path)
    full.train()
    with pytest.raises(InputError, match="Save the model"):
        trainer(full.model, tmp_path, LoraConfig())


def test_a_model_is_not_trained_into_an_adapters_folder(saved, backbone_folder, tmp_path):
    with pytest.raises(InputError, match="both a model and an adapter"):
        trainer(backbone_folder, tmp_path / "adapter").train()
