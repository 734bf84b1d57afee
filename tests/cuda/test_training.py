from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from scl_hf import SCLTrainer
from scl_hf.core import GaussianNoise, Objective
from scl_hf.lm.fast.loss import FusedLoss, LogitTransform
from tests import tiny


def loss_and_gradient(model, device, bf16):
    batch = tiny.batch((12, 7, 9)) | {"noise_keys": torch.arange(3)}
    batch["input_ids"][:, :3] = 5  # a shared beginning
    model.to(device).train()
    with model.while_training():
        with torch.autocast(device, torch.bfloat16) if bf16 else nullcontext():
            loss = model(**{name: value.to(device) for name, value in batch.items()}, loss_only=True).loss
        loss.backward()
    assert model.runner.packing_obstacle is None
    return loss.item(), torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()


@pytest.mark.parametrize(
    ("architecture", "head_dim", "bf16"),
    [("llama", 64, True), ("mistral", 64, True), ("gemma3_text", 256, True), ("llama", 64, False)],
)
def test_loss_and_gradient_are_those_of_the_cpu_in_float32(cuda, architecture, head_dim, bf16):
    reference, model = (tiny.model(architecture, head_dim=head_dim, initializer_range=0.05) for _ in range(2))
    expected_loss, expected = loss_and_gradient(reference, "cpu", False)
    with cuda:
        loss, gradient = loss_and_gradient(model, "cuda", bf16)
    assert loss == pytest.approx(expected_loss, rel=1e-2 if bf16 else 1e-4)
    assert (gradient - expected).norm() < (0.05 if bf16 else 1e-3) * expected.norm()
    if cuda.fake:
        assert ("varlen_attn" in cuda.fake.launches) == bf16


@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=2, target_modules="all-linear")], ids=["full", "lora"])
def test_a_step_of_two_micro_batches_waits_for_the_device_once(cuda, tmp_path, peft_config):
    seen = []

    class Count(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            seen.append(waits())

    settings = {"max_steps": 2, "gradient_accumulation_steps": 2, "logging_steps": 100, "bf16": True}
    model, data = (
        tiny.model(num_hidden_layers=1),
        {"train_dataset": tiny.rows(16), "processing_class": tiny.tokenizer()},
    )
    with cuda:
        args = tiny.arguments(tmp_path, **settings, per_device_train_batch_size=2)
        trainer = SCLTrainer(model, args, **data, peft_config=peft_config, callbacks=[Count()])
        with cuda.counting_waits() as waits:
            trainer.train()
        assert model.device.type == "cuda"
    assert len(second_step := seen[1][len(seen[0]) :]) == 1, second_step


def test_both_hints_take_few_launches(fake_cuda):
    with fake_cuda:
        labels, keys = torch.zeros(5, 8, device="cuda"), torch.arange(5, device="cuda")
        terms = {"denoise": lambda hint: hint.value, "label_loss": torch.sum, "consistency_loss": torch.dist}
        fake_cuda.fake.launches.clear()
        Objective()(labels, keys, noise=GaussianNoise(), **terms)
    assert 0 < len(fake_cuda.fake.launches) <= 125


def test_a_chunk_of_the_loss_takes_few_launches(fake_cuda):
    with fake_cuda:
        losses = FusedLoss(torch.nn.Linear(8, 64, bias=False).to("cuda"), LogitTransform())
        hidden, labels = torch.ones(5, 8, device="cuda", requires_grad=True), torch.arange(5, device="cuda")
        fake_cuda.fake.launches.clear()
        with torch.autocast("cuda", torch.bfloat16):
            losses.cross_entropy(hidden, labels)
    assert 0 < len(fake_cuda.fake.launches) <= 25
