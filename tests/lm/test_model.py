import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, pipeline

from scl_hf import SCLConfig, SCLForCausalLM
from scl_hf.errors import InputError
from tests import tiny


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "granite", "gpt2"])
def test_a_fresh_wrap_gives_its_backbones_logits_and_nll(architecture):
    backbone, batch = tiny.backbone(architecture, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0), tiny.batch()
    expected = backbone(**batch)
    model = SCLForCausalLM.from_backbone(copy.deepcopy(backbone))
    torch.testing.assert_close(model(**batch).logits, expected.logits, rtol=0, atol=1e-5)
    torch.testing.assert_close(model(**batch, loss_only=True).loss, expected.loss)
    torch.testing.assert_close(model.train()(**batch, loss_only=True).loss, 2 * expected.loss)
    # The fast path has renamed the attention by now, and ordinary batches must still get their mask.
    left_padded = {name: batch[name].flip(1) for name in ("input_ids", "attention_mask")}
    real = left_padded["attention_mask"].bool()
    torch.testing.assert_close(model.eval()(**left_padded).logits[real], backbone(**left_padded).logits[real])


@pytest.mark.parametrize("architecture", ["granite", "cohere", "gemma2"])
def test_the_consistency_term_sees_scaled_and_capped_logits(architecture):
    model = tiny.model(architecture)
    states, losses = torch.randn(2, 6, 32), model.runner.losses()
    backbone = tiny.backbone(architecture)
    backbone.lm_head.register_forward_pre_hook(lambda module, inputs: states)
    logits = backbone(input_ids=torch.zeros(2, 6, dtype=torch.long)).logits
    torch.testing.assert_close(losses.logit_mse(*states), (logits[0] - logits[1]).square().mean(1).sum())


@pytest.mark.parametrize("training", [False, True])
def test_changing_labels_never_changes_logits(training):
    model, batch = tiny.model().train(training), tiny.batch()
    unlabelled = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    assert torch.equal(model(**batch).logits, unlabelled)
    assert torch.equal(model(**batch | {"labels": tiny.batch(seed=1)["labels"]}).logits, unlabelled)


def test_the_evaluation_loss_is_the_nll_of_the_hint_free_logits():
    model, batch = tiny.model(), tiny.batch()
    output = model(**batch)
    expected = torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])
    torch.testing.assert_close(output.loss, expected)


def test_no_hint_is_a_zero_hint_at_the_last_time():
    model, state = tiny.model(), torch.randn(4, 32)
    assert torch.equal(model.denoise(state), model.denoise(state, model.noise().start(state, torch.arange(4))))


def test_hidden_states_end_with_the_input_of_lm_head():
    model = tiny.model()
    output = model(**tiny.batch(), output_hidden_states=True)
    assert len(output.hidden_states) == 3
    torch.testing.assert_close(output.hidden_states[-1] @ model.lm_head.weight.T, output.logits)


def test_a_batch_with_nothing_to_learn_gives_zero_loss_and_a_gradient_for_every_weight():
    model, batch = tiny.model().train(), tiny.batch(prompt=99)
    loss = model(**batch, loss_only=True).loss
    loss.backward()
    assert loss == 0
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


def test_a_model_that_predicts_no_tokens_is_refused(tmp_path):
    with pytest.raises(InputError, match="LlamaModel has no lm_head"):
        SCLForCausalLM.from_backbone(tiny.backbone().model)
    AutoConfig.for_model("vit").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="vit, which is no causal language model"):
        SCLForCausalLM.from_backbone(tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_the_saved_folder_is_the_backbone_with_the_head_beside_it(tied, tmp_path):
    model = tiny.model(tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")}
    assert files == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "scl/config.json",
        "scl/head.safetensors",
    }
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is LlamaForCausalLM
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
    assert torch.equal(tiny.logits(loaded), tiny.logits(model))

    SCLForCausalLM.from_backbone(model, objective="supervised").save_pretrained(tmp_path)
    assert SCLForCausalLM.from_pretrained(tmp_path).scl_head is None


@pytest.mark.slow
def test_a_saved_model_loads_in_a_process_without_the_package(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    script = "import sys, torch, transformers; sys.modules['scl_hf'] = None\n"
    script += "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=False)\n"
    script += "print(model(torch.tensor([[0, 5, 6]])).logits[0, -1, :8].tolist())"
    expected = tiny.model()(torch.tensor([[0, 5, 6]])).logits[0, -1, :8].tolist()
    assert json.loads(tiny.python("-c", script, tmp_path)) == pytest.approx(expected, abs=1e-5)


def test_loading_does_not_initialise_over_the_saved_head_and_wrapping_keeps_it(tmp_path):
    model = tiny.model()
    for weight in model.scl_head.parameters():
        torch.nn.init.constant_(weight, 0.5)
    model.save_pretrained(tmp_path)
    for source in (tmp_path, SCLForCausalLM.from_pretrained(tmp_path)):
        again = SCLForCausalLM.from_backbone(source)
        assert again.state_dict().keys() == model.state_dict().keys()
        assert all((weight == 0.5).all() for weight in again.scl_head.parameters())


def test_the_schedule_survives_loading_and_a_cast_to_bf16(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    level = SCLForCausalLM.from_pretrained(tmp_path).bfloat16().noise().alpha_bar(torch.tensor([1]))
    assert level.dtype == torch.float32
    assert level.item() == pytest.approx(0.9999, abs=1e-7)


def test_a_bf16_checkpoint_is_wrapped_in_float32(tmp_path):
    tiny.backbone().bfloat16().save_pretrained(tmp_path)
    assert SCLForCausalLM.from_backbone(tmp_path).dtype == torch.float32
    assert SCLForCausalLM.from_backbone(tmp_path, dtype="bfloat16").scl_head.down.dtype == torch.bfloat16


def test_a_newer_format_is_refused(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    path = tmp_path / "scl" / "config.json"
    config = json.loads(path.read_text())
    assert config["format_version"] == 2
    path.write_text(json.dumps(config | {"format_version": 3}))
    with pytest.raises(InputError, match="Upgrade scl-hf"):
        SCLForCausalLM.from_pretrained(tmp_path)
    path.write_text("{")
    with pytest.raises(InputError, match=r"scl/config\.json is damaged"):
        SCLForCausalLM.from_pretrained(tmp_path)


def test_pickled_weights_are_not_loaded(tmp_path):
    backbone = tiny.backbone()
    backbone.config.save_pretrained(tmp_path)
    torch.save(backbone.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        SCLForCausalLM.from_backbone(tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_an_added_token_can_be_a_label(tied, tmp_path):
    model, batch = tiny.model(tie_word_embeddings=tied), tiny.batch()
    model.resize_token_embeddings(tiny.VOCABULARY + 1)
    batch["labels"][0, 5] = tiny.VOCABULARY
    model.train()(**batch, loss_only=True).loss.backward()
    assert model.lm_head.weight.grad[-1].any()
    model.save_pretrained(tmp_path)
    assert tiny.logits(SCLForCausalLM.from_pretrained(tmp_path)).shape[-1] == tiny.VOCABULARY + 1


def test_the_text_generation_pipeline_denoises(tmp_path):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    model.save_pretrained(tmp_path)
    settings = {"max_new_tokens": 8, "do_sample": False, "denoising_steps": 5}
    result = pipeline("text-generation", SCLForCausalLM.from_pretrained(tmp_path), tokenizer=tokenizer, device="cpu")(
        "Hello", return_tensors=True, **settings
    )
    expected = model.generate(**tokenizer("Hello", return_tensors="pt"), **settings)
    assert result[0]["generated_token_ids"] == expected[0].tolist()


def test_the_head_adds_under_two_percent_to_llama_2_7b():
    with torch.device("meta"):
        model = SCLForCausalLM(SCLConfig(text_config=LlamaConfig()))
    head = sum(weight.numel() for weight in model.scl_head.parameters())
    assert model.num_parameters() - head == 6_738_415_616
    assert head < 0.02 * 6_738_415_616
