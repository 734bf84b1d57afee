from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from scl_hf.compat import prepacked_linear as prepacking
from scl_hf.compat.modules import replaced_forward
from scl_hf.compat.prepacked_linear import prepacked_linear
from scl_hf.drafter import generate
from tests.drafter import drafting

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="oneDNN's layouts are for x86")


@pytest.fixture
def calls(monkeypatch):
    calls, forward = [], prepacking._forward
    monkeypatch.setattr(prepacking, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(prepacking, "_forward", lambda *args: calls.append(1) or forward(*args))
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(64,), (1, 1, 64), (3, 5, 64), (1, 0, 64)])
@torch.no_grad()
def test_a_prepacked_layer_gives_the_product_in_float64_up_to_rounding(calls, dtype, shape):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 50, dtype=dtype), torch.randn(*shape[:-1], 128, dtype=dtype)[..., ::2]
    with prepacked_linear(layer):
        output = layer(x)
    expected = (x.double() @ layer.weight.double().T + layer.bias.double()).to(dtype)
    torch.testing.assert_close(output, expected, atol=8 * torch.finfo(dtype).eps, rtol=0)
    assert calls


@pytest.mark.parametrize("exponent", [-40, -9, 0, 14, 30])
@torch.no_grad()
def test_a_group_of_bf16_weights_of_any_size_is_multiplied_to_float32s_precision(calls, monkeypatch, exponent):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    torch.manual_seed(0)
    group, x = tuple(nn.Linear(64, size, dtype=torch.bfloat16) for size in (50, 7)), torch.randn(3, 64)
    for weight in nn.ModuleList(group).parameters():
        weight.copy_(torch.randn(weight.shape) * 2.0 ** (exponent - torch.randint(30, weight.shape)))
    expected = torch.cat([x.double() @ layer.weight.double().T + layer.bias.double() for layer in group], 1)
    with prepacked_linear(nn.ModuleList(group), [group]) as products:
        assert (products[group](x) - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data[7, 3].add_(1),
        lambda layer: layer.weight.data.copy_(layer.weight.data.flip(0)),
        lambda layer: layer.weight.data.neg_(),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(60, 64))),
    ],
)
@torch.no_grad()
def test_a_weight_that_changed_between_two_uses_is_copied_again(calls, change):
    layer, x = nn.Linear(64, 50, bias=False), torch.randn(2, 64)
    with prepacked_linear(layer):
        change(layer)
    with prepacked_linear(layer):
        torch.testing.assert_close(layer(x), x @ layer.weight.T)
    assert calls


@torch.no_grad()
def test_a_bias_that_changed_between_two_uses_is_copied_again(calls):
    layer, x = nn.Linear(64, 50), torch.randn(2, 64)
    with prepacked_linear(layer):
        layer.bias.data.add_(1)
    with prepacked_linear(layer):
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    assert calls


@torch.no_grad()
def test_a_merged_adapter_that_is_disabled_leaves_no_trace_in_the_copies(calls):
    model, x = nn.Sequential(nn.Linear(64, 50)), torch.randn(2, 64)
    expected = model(x)
    adapted = get_peft_model(model, LoraConfig(target_modules=["0"], init_lora_weights=False))
    adapted.merge_adapter()
    with prepacked_linear(adapted):
        assert not torch.allclose(adapted(x), expected, atol=1e-3)
    with adapted.disable_adapter(), prepacked_linear(adapted):
        torch.testing.assert_close(adapted(x), expected)
    assert calls


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_threads_that_replace_one_forward_may_finish_in_either_order(order):
    layer = nn.Linear(2, 2)
    uses = [replaced_forward(layer, forward) for forward in (torch.neg, torch.abs)]
    for use in uses:
        use.__enter__()
    for index in order:
        uses[index].__exit__(None, None, None)
    assert "forward" not in vars(layer)


def test_gradients_and_autocast_work_as_without_the_copies(calls):
    layer, x = nn.Linear(64, 50), torch.randn(2, 64)
    with prepacked_linear(layer):
        layer(x).sum().backward()
        with torch.no_grad(), torch.autocast("cpu"):
            assert layer(x).dtype == torch.bfloat16
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(50, -1))


@torch.no_grad()
def test_no_copy_is_made_when_memory_is_short(calls, monkeypatch):
    layer = nn.Linear(64, 50)
    monkeypatch.setattr(prepacking.psutil, "virtual_memory", lambda: SimpleNamespace(available=layer.weight.nbytes))
    with prepacked_linear(layer):
        layer(torch.randn(2, 64))
    assert not calls


def test_drafted_generation_uses_the_copies_and_leaves_the_model_as_it_was(calls):
    model, inputs = drafting.backbone("qwen2"), drafting.prompts(6) | {"max_new_tokens": 12}  # it has biases
    details = {"return_dict_in_generate": True, "output_logits": True}
    ours = generate(model, drafting.drafter(model), **inputs, **details, draft_tokens=3)
    assert calls
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(ours.logits, model.generate(**inputs, **details).logits, atol=1e-4, rtol=1e-4)
