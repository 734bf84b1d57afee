import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, pipeline

from scl_hf import SCLForCausalLM, SCLTrainer
from scl_hf.errors import InputError
from tests import tiny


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


def test_the_adapter_holds_the_lora_weights_and_the_trained_head_only(saved, tmp_path):
    weights = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    others = {name.removeprefix("base_model.model.") for name in weights if "lora_" not in name}
    assert others == {"scl_head.state", "scl_head.hint", "scl_head.time", "scl_head.down"}
    assert weights["base_model.model.scl_head.down"].any()
    assert len(weights) == 4 + 2 * 7 * 2


@pytest.mark.parametrize("loader", [SCLForCausalLM, AutoModelForCausalLM])
def test_an_adapter_reloads_with_its_logits_and_settings(saved, tmp_path, loader):
    loaded = loader.from_pretrained(tmp_path / "adapter")
    assert torch.equal(tiny.logits(loaded), tiny.logits(saved.model))
    assert loaded.config.hint_dropout == 0.25
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(tiny.logits(loader.from_pretrained(tmp_path / "again")), tiny.logits(loaded))


def test_an_adapter_runs_in_the_pipeline(saved, tmp_path):
    settings = {"max_new_tokens": 6, "do_sample": False, "denoising_steps": 3}
    result = pipeline("text-generation", str(tmp_path / "adapter"), device="cpu")("Hi", return_tensors=True, **settings)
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
    torch.testing.assert_close(tiny.logits(run.model), tiny.logits(tiny.model()))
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
    assert torch.equal(tiny.logits(resumed.model), tiny.logits(unbroken.model))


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
        (LoraConfig(target_modules=["q_proj", "lm_head"]), "lm_head"),
        (LoraConfig(target_modules=["qproj"]), "qproj"),
        (PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "virtual tokens"),
    ],
)
def test_adapters_that_the_loss_cannot_see_are_refused(backbone_folder, tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        trainer(backbone_folder, tmp_path, config)


def test_a_peft_model_that_would_lose_the_head_is_refused(tmp_path):
    with pytest.raises(InputError, match="neither train nor save scl_head"):
        trainer(get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj"])), tmp_path)


def test_no_loader_can_follow_an_adapter_to_the_backbone_and_lose_the_head(saved, tmp_path):
    with pytest.raises(OSError, match="load it with scl_hf"):
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")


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
