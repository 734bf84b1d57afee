import copy

import pytest
import torch
from peft import LoraConfig

from scl_hf.lm.adapters import add_adapter
from scl_hf.lm.fast.lean_layers import lean_layers
from tests import tiny


def gradients(model, bf16):
    """Of a batch whose rows begin alike, and the bytes that are kept for the backward pass."""
    batch, kept = tiny.batch((40, 25, 31)), {}
    batch["input_ids"][:, :6] = batch["input_ids"][0, :6]

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autocast("cpu", enabled=bf16), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        loss = model.train()(**batch, noise_keys=torch.arange(3), loss_only=True).loss
    return torch.autograd.grad(loss, list(model.model.parameters())), sum(kept.values())


@pytest.mark.parametrize("architecture", tiny.DENSE)
def test_every_gradient_is_about_as_close_to_float32s_as_with_stock_layers(architecture):
    model = tiny.model(architecture, initializer_range=0.05)
    for name, weight in model.model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("norm" in name)
    (exact, _), (stock, _) = gradients(model, False), gradients(model, True)
    with lean_layers(model.model):
        lean, _ = gradients(model, True)
    for ours, theirs, expected in zip(lean, stock, exact, strict=True):
        assert (ours - expected).norm() < 2 * (theirs - expected).norm() + 0.01 * expected.norm()


def test_less_is_kept_and_the_model_is_as_before_in_evaluation_and_afterwards():
    model = tiny.model(num_hidden_layers=8)
    before, stock_bytes = gradients(model, True)
    with torch.autocast("cpu"):
        logits = tiny.logits(model)
    with lean_layers(model.model):
        assert gradients(model, True)[1] < 0.9 * stock_bytes
        with torch.autocast("cpu"):
            assert torch.equal(tiny.logits(model), logits)
    torch.testing.assert_close(gradients(model, True)[0], before, rtol=0, atol=0)


def test_a_float32_adapter_on_bf16_weights_and_a_copy_of_it_run_without_autocast_between_steps():
    adapted = add_adapter(tiny.model().bfloat16(), LoraConfig(r=2, init_lora_weights=False))
    expected = tiny.logits(adapted)
    with lean_layers(adapted.get_base_model().model):
        with torch.autocast("cpu"):
            adapted.train()(**tiny.batch(), loss_only=True).loss.backward()
        snapshot = copy.deepcopy(adapted)
        assert torch.equal(tiny.logits(adapted), expected)
    assert torch.equal(tiny.logits(snapshot), expected)
