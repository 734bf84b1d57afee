"""What differs between backbones: the checks, the general path, experts and images."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from scl_hf import SCLForCausalLM, SCLTrainer
from scl_hf.cli.main import main
from scl_hf.lm.fast.packing import PackedBatch
from tests import tiny
from tests.lm import architectures


def saved(name, folder):
    architectures.backbone(name).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def trainer(model, folder, lora=None, **overrides):
    data = tiny.rows(8), tiny.rows(3, seed=1), tiny.tokenizer()
    return SCLTrainer(model, tiny.arguments(folder, **overrides), None, *data, peft_config=lora)


def test_the_checks_leave_the_generator_and_the_model_alone_and_run_once():
    model, calls = tiny.model("gpt2").train(), []
    model.transformer.h[0].register_forward_hook(lambda *_: calls.append(1))
    before = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    for _ in range(2):
        assert model.runner.packing_obstacle is None
        assert model.runner.transform == (1.0, None)
    assert len(calls) == 4
    torch.testing.assert_close((torch.get_rng_state(), model.state_dict()), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert model.backbone.config._attn_implementation == "sdpa"


@pytest.mark.slow
def test_rounding_does_not_send_a_pretrained_model_in_bf16_down_the_general_path():
    model = SCLForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M").bfloat16()
    assert model.runner.packing_obstacle is None


def test_the_faintest_leak_between_documents_is_found_and_logged_once(caplog):
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 1e-20 * output.cumsum(1))
    for _ in range(2):
        model(**tiny.batch(), loss_only=True)
    assert caplog.text.count("takes the general path, on padded batches: its layers carry state") == 1


def test_attention_in_chunks_that_are_longer_than_the_check_takes_the_general_path():
    stock = tiny.backbone("llama4_text", **architectures.ALL["llama4_text"] | {"attention_chunk_size": 8192})
    assert "only a mask can say" in SCLForCausalLM.from_backbone(stock).runner.packing_obstacle


class Banning(LlamaForCausalLM):
    def forward(self, *args, labels=None, **kwargs):
        outputs = super().forward(*args, **kwargs)
        outputs.logits = outputs.logits.index_fill(-1, torch.tensor([0]), -torch.inf).sinh().clamp(max=9)
        return outputs


def test_logits_that_the_fused_loss_cannot_make_come_from_the_model():
    stock, batch = Banning(tiny.backbone().config).eval(), tiny.batch()
    model, logits = SCLForCausalLM.from_backbone(stock), stock(**batch).logits
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])
    torch.testing.assert_close(model(**batch, loss_only=True).loss, expected)
    assert model.runner.transform is None
    loss = model.train()(**batch, loss_only=True).loss
    torch.testing.assert_close(loss, 2 * expected)
    assert torch.autograd.grad(loss, model.scl_head.down)[0].isfinite().all()


@given(st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=6), min_size=1, max_size=4))
def test_the_general_path_gives_each_document_a_sequence_with_bounded_padding(sequences):
    positions = [torch.cat([torch.arange(length) for length in lengths]) for lengths in sequences]
    positions = torch.nn.utils.rnn.pad_sequence(positions, batch_first=True, padding_value=-1)
    batch, lengths = PackedBatch.of(positions >= 0, positions), [length for each in sequences for length in each]
    groups, places = batch.padded_groups(4, 0)
    assert sorted(length for _, mask in groups for length in mask.sum(1).tolist()) == sorted(lengths)
    assert all((positions.flatten()[index] == torch.arange(index.shape[1]))[mask].all() for index, mask in groups)
    assert torch.equal(torch.cat([index.flatten() for index, _ in groups])[places], batch.index)
    # No worse than the best split in two, and no split at all if a pass costs more than any padding.
    ordered = sorted(lengths)
    halves = min((n + 1) * length + (len(ordered) - n - 1) * ordered[-1] for n, length in enumerate(ordered))
    assert sum(mask.numel() for _, mask in groups) <= halves
    assert len(groups) == min(4, len(set(lengths)))
    assert len(batch.padded_groups(4, 60 * len(lengths))[0]) == 1


@pytest.mark.parametrize("lora", [None, LoraConfig()])
def test_the_callers_model_is_a_stock_model_again_after_training(lora, tmp_path):
    def traces(model):
        modules = [x for x in model.modules() if not type(x).__module__.startswith("peft")]
        hooks = sum(len(x._forward_hooks) + len(x._forward_pre_hooks) + ("forward" in vars(x)) for x in model.modules())
        ours = [x for x in modules if not type(x).__module__.startswith(("torch", "transformers"))]
        return hooks, ours, model.config._attn_implementation, model.config.use_cache

    stock = tiny.backbone()
    before, logits = traces(stock), tiny.logits(stock)
    run = trainer(stock, tmp_path, lora, bf16=True, max_steps=1)
    run.train()
    run.evaluate()
    assert run.model.backbone is stock
    assert traces(stock) == before
    assert not torch.equal(tiny.logits(stock), logits)


@pytest.mark.parametrize(("objective", "factor"), [("supervised", 1), ("scl", 2)])
def test_each_micro_batchs_router_loss_counts_by_its_labels(objective, factor):
    stock, parts = architectures.backbone("mixtral"), [tiny.batch((12, 7)), tiny.batch((5,), seed=1)]
    model = SCLForCausalLM.from_backbone(copy.deepcopy(stock), objective=objective, router_aux_loss_coef=0.7).train()
    outputs = [stock(**part, output_router_logits=True) for part in parts]
    means = [output.loss + (0.7 - 0.3) * output.aux_loss for output in outputs]
    loss = sum(model(**part, loss_only=True, num_items_in_batch=15).loss for part in parts)
    torch.testing.assert_close(loss, factor * (13 * means[0] + 2 * means[1]) / 15)
    torch.testing.assert_close(model.eval()(**parts[0], loss_only=True).loss, stock(**parts[0]).loss)


def test_a_recipe_sets_the_router_loss_and_the_adapted_parameters(recipe, tmp_path):
    words = ["--model_name_or_path", saved("qwen3_moe", tmp_path / "base"), "--objective=supervised", "--max_steps=1"]
    words += ["--use_peft", "--lora_target_modules=q_proj", "--lora_target_parameters=experts.down_proj"]
    main(["train", recipe, *words, "--router_aux_loss_coef=5"])
    first = json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"][0]
    assert first["loss"] - first["label_loss"] == pytest.approx(5 * 2, rel=0.2)  # 2 experts a token, about balanced
    adapted = {name.split(".")[-3] for name in load_file(tmp_path / "out" / "adapter_model.safetensors")}
    assert adapted == {"q_proj", "experts"}


@pytest.mark.parametrize("name", ["llama", "mixtral", "mistral3"])
def test_resuming_and_the_best_model_restore_every_weight_and_the_head(name, tmp_path):
    base, steps = saved(name, tmp_path / "base"), {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    unbroken, resumed = (trainer(base, tmp_path / folder, **steps) for folder in "ab")
    unbroken.train()
    resumed.train(str(tmp_path / "a" / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)

    worst = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    best = trainer(base, tmp_path / "c", **steps, **worst)
    best.train()
    first = SCLForCausalLM.from_pretrained(tmp_path / "a" / "checkpoint-1")
    torch.testing.assert_close(best.model.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_multimodal_checkpoint_trains_its_text_side_and_is_saved_whole(tmp_path):
    base = saved("qwen3_5", tmp_path / "base")
    (tmp_path / "base" / "preprocessor_config.json").write_text('{"patch_size": 16}')
    run = trainer(base, tmp_path / "out", max_steps=1, weight_decay=0.5)
    run.train()
    run.save_model()
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("base", "out"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) == ("visual" in name) for name in before if "proj" in name)
    assert (tmp_path / "out" / "preprocessor_config.json").read_text() == '{"patch_size": 16}'
    torch.testing.assert_close(
        tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), tiny.logits(run.model)
    )
    assert all(weight.requires_grad for weight in run.model.parameters())
