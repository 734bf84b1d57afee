"""Under LoRA, a token that the data teaches is trained and saved, and no other."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from scl_hf import SCLForCausalLM, SCLTrainer
from scl_hf.lm.export import export
from scl_hf.lm.fast.loss import FusedLoss, LogitLoss
from tests import tiny

END, START = tiny.VOCABULARY, tiny.VOCABULARY + 1
CHATS = [{"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "ok"}]} for n in range(8)]


def trained(model, folder, tokenizer=None, lora=None, **overrides):
    run = SCLTrainer(model, tiny.arguments(folder, **overrides), None, CHATS, None, tokenizer, peft_config=lora)
    run.train()
    run.save_model()
    return run


def changed_rows(model, base):
    """Of the input and of the output embeddings."""
    layers = [(x.get_input_embeddings().weight, x.get_output_embeddings().weight) for x in (model, base)]
    return [(ours != theirs).any(1).nonzero()[:, 0].tolist() for ours, theirs in zip(*layers, strict=True)]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("resized_by", ["the trainer", "the caller", "the caller, with get_peft_model"])
def test_new_rows_are_trained_and_every_loader_gives_the_same_logits(tied, resized_by, tmp_path):
    model, lora = tiny.save_backbone(tmp_path / "base", tie_word_embeddings=tied), LoraConfig(target_modules=["q_proj"])
    if resized_by != "the trainer":
        model = AutoModelForCausalLM.from_pretrained(model)
        model.resize_token_embeddings(tiny.VOCABULARY + 2)
    if "get_peft_model" in resized_by:
        model, lora = get_peft_model(model, lora), None
    run = trained(model, tmp_path / "out", tiny.chat_tokenizer(), lora)
    assert isinstance(run.model.runner.losses(), FusedLoss)
    rows = [x for name, x in load_file(tmp_path / "out" / "adapter_model.safetensors").items() if "lora_" not in name]
    assert [x.shape for x in rows] == [(2, 32)] * (1 if tied else 2)
    assert all((x[0] - x[1]).abs().max() > 0.01 for x in rows)  # they start alike

    export(str(tmp_path / "out"), tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == tied
    loaded = [loader.from_pretrained(str(tmp_path / "out")) for loader in (SCLForCausalLM, AutoPeftModelForCausalLM)]
    ids = torch.tensor([[0, START, 40, END, START]])
    for other in (*loaded, merged):
        torch.testing.assert_close(
            other(input_ids=ids).logits, run.model.eval()(input_ids=ids).logits, rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("tokens", ["new, in spare rows", "there, but never trained"])
def test_the_model_learns_to_stop_and_only_the_taught_rows_change(tied, tokens, tmp_path):
    base = tiny.backbone(vocab_size=tiny.VOCABULARY + 6, tie_word_embeddings=tied)
    for layer in (base.model.embed_tokens, base.lm_head):
        layer.weight.data[tiny.VOCABULARY :] = layer.weight.data[-1]
    base.save_pretrained(tmp_path / "base")
    new = tokens.startswith("new")
    (tiny.tokenizer() if new else tiny.chat_tokenizer("<|unused|>")).save_pretrained(tmp_path / "base")
    run = trained(
        str(tmp_path / "base"), tmp_path / "out", tiny.chat_tokenizer() if new else None, LoraConfig(), max_steps=40
    )
    export(str(tmp_path / "out"), tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert changed_rows(merged, base) == [[END, START]] * 2
    prompt = run.processing_class.apply_chat_template(
        CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    answer = merged.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
    assert run.processing_class.decode(answer) == "ok<|end|>"
    for name in ("config.json", "generation_config.json"):
        assert sorted(json.loads((tmp_path / "merged" / name).read_text())["eos_token_id"]) == [1, END]


def test_a_model_that_knows_its_template_gets_a_lora_adapter_alone(tmp_path):
    tiny.backbone(vocab_size=tiny.VOCABULARY + 2, eos_token_id=[1, END]).save_pretrained(tmp_path / "base")
    tiny.chat_tokenizer().save_pretrained(tmp_path / "base")
    trained(str(tmp_path / "base"), tmp_path / "out", lora=LoraConfig(), max_steps=1)
    assert all("lora_" in name for name in load_file(tmp_path / "out" / "adapter_model.safetensors"))


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_fused_loss_gives_the_rows_the_gradients_of_the_plain_logits(architecture, tied, tmp_path, monkeypatch):
    lora = LoraConfig(init_lora_weights=False)
    given = tiny.model(architecture, tie_word_embeddings=tied)
    model = SCLTrainer(
        given, tiny.arguments(tmp_path), None, CHATS, None, tiny.chat_tokenizer(), peft_config=lora
    ).model
    weights, batch = [x for x in model.train().parameters() if x.requires_grad], tiny.batch()
    for name, weight in model.named_parameters():
        weight.data += torch.randn_like(weight) * ("trainable_tokens_delta" in name)
    batch["input_ids"][0, 4:6] = batch["labels"][0, 4:6] = torch.tensor([END, START])

    def loss_and_gradients():
        loss = model(**batch, noise_keys=torch.arange(3), loss_only=True).loss
        return loss, torch.autograd.grad(loss, weights)

    fused = loss_and_gradients()
    monkeypatch.setattr(model.runner, "losses", lambda: LogitLoss(model.project))
    torch.testing.assert_close(fused, loss_and_gradients(), rtol=1e-3, atol=1e-4)


def test_taught_rows_resume_exactly_and_train_further(backbone_folder, tmp_path):
    settings = {"lora": LoraConfig(), "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    unbroken = trained(backbone_folder, tmp_path / "a", tiny.chat_tokenizer(), **settings)
    args = tiny.arguments(tmp_path / "b", max_steps=4)
    resumed = SCLTrainer(backbone_folder, args, None, CHATS, None, tiny.chat_tokenizer(), peft_config=LoraConfig())
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    assert torch.equal(tiny.logits(resumed.model), tiny.logits(unbroken.model))
    further = trained(str(tmp_path / "a"), tmp_path / "c")
    assert changed_rows(further.model, unbroken.model) == [[END, START]] * 2


def test_new_rows_under_lora_on_the_embeddings_are_saved(backbone_folder, tmp_path):
    run = trained(
        backbone_folder, tmp_path, tiny.chat_tokenizer(), LoraConfig(target_modules=["embed_tokens", "lm_head"])
    )
    assert torch.equal(tiny.logits(SCLForCausalLM.from_pretrained(tmp_path)), tiny.logits(run.model))


def test_padding_with_the_stop_token_does_not_freeze_its_embedding(tmp_path):
    examples = [{"input_ids": [0, 40, 1, 41, 1], "labels": [-100, 40, 1, 41, 1]}]
    for name, pad in (("unset", None), ("saved", 1)):
        base = tiny.save_backbone(tmp_path / name, pad_token_id=pad)
        run = SCLTrainer(base, tiny.arguments(tmp_path / name / "out"), None, examples)
        before = run.model.get_input_embeddings().weight[1].clone()
        run.train()
        run.save_model()
        assert run.processing_class.pad_token_id == run.model.generation_config.pad_token_id == 1
        assert not torch.equal(run.model.get_input_embeddings().weight[1], before)
        assert AutoModelForCausalLM.from_pretrained(tmp_path / name / "out").config.pad_token_id == pad
