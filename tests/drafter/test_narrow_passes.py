import pytest
import torch

from scl_hf.drafter import generate, narrow_passes
from tests.drafter import drafting


@pytest.mark.parametrize("faster", [True, False])
def test_the_other_order_is_used_where_it_is_faster_and_changes_nothing(monkeypatch, faster):
    calls, weight_first = [], narrow_passes.weight_first
    monkeypatch.setattr(narrow_passes, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(narrow_passes, "_PAYS", {})
    monkeypatch.setattr(narrow_passes, "weight_first", lambda *inputs: calls.append(1) or weight_first(*inputs))
    monkeypatch.setattr(
        narrow_passes.NarrowPasses, "_seconds", lambda _, way, n: 1 + ((way is torch.nn.Linear.forward) == faster)
    )
    model, inputs = drafting.backbone("qwen2"), drafting.prompts(6) | {"max_new_tokens": 12}  # it has biases
    details = {"return_dict_in_generate": True, "output_logits": True}
    ours = generate(model, drafting.drafter(model), **inputs, **details, draft_tokens=3)
    assert bool(calls) == faster
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(ours.logits, model.generate(**inputs, **details).logits, atol=1e-4, rtol=1e-4)
