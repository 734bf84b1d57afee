from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from peft import LoraConfig, get_peft_model

from scl_hf.compat import prepacked_linear as prepacking
from scl_hf.drafter import generate
from scl_hf.drafter.lean_llama import LeanLlama, is_plain_llama, linear_groups
from tests.drafter import drafting
from tests.drafter.drafting import prompts
from tests.drafter.test_decoding import compare

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 8}
MODELS = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "rms_norm_eps": 0.1}),
    ("llama", {"rope_parameters": YARN, "max_position_embeddings": 32}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen3", {"head_dim": 16}),
]


@pytest.fixture(autouse=True)
def tiny_weights_are_copied(monkeypatch):
    monkeypatch.setattr(prepacking, "MIN_WEIGHTS", 0)


@contextmanager
def lean(model):
    with torch.inference_mode(), prepacking.prepacked_linear(model, linear_groups(model)) as products:
        yield LeanLlama(model, [0, 1], products)


@pytest.mark.parametrize(("architecture", "settings"), MODELS)
def test_logits_and_states_are_the_stock_models(architecture, settings):
    model, (ids, mask) = drafting.backbone(architecture, **settings), prompts(9, 4).values()
    positions, shown = mask.cumsum(1) - 1, mask.bool()
    stock = model(input_ids=ids, attention_mask=mask, position_ids=positions.clamp(min=0), output_hidden_states=True)
    assert is_plain_llama(model)
    with lean(model) as passes:
        logits, states = passes.read_prompts(ids, positions)
    torch.testing.assert_close(logits, stock.logits[:, -1:], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(states[shown], torch.cat(stock.hidden_states[1:3], -1)[shown], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "settings"), MODELS)
@pytest.mark.parametrize("lengths", [(9,), (3, 11, 1)])
def test_greedy_output_is_stocks(architecture, settings, lengths):
    assert compare(drafting.backbone(architecture, **settings), prompts(*lengths)) > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("copies", [True, False])
def test_half_precision_is_as_near_to_float64_as_stocks(monkeypatch, dtype, copies):
    monkeypatch.setattr(prepacking, "MIN_WEIGHTS", 0 if copies else 2**30)
    model, ids = drafting.backbone("qwen3").to(dtype), prompts(*[12] * 64)["input_ids"]
    with lean(model) as passes:
        ours = passes.read_prompts(ids, torch.arange(12).expand_as(ids))[0]
    stock, exact = (model.to(each)(input_ids=ids).logits[:, -1:] for each in (dtype, torch.float64))
    assert ours.dtype == dtype
    assert (ours - exact).norm() < 1.3 * (stock - exact).norm()


@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_threads_that_share_a_model_get_stocks_answers_and_leave_it_as_it_was(architecture):
    model = drafting.backbone(architecture)
    drafter, calls = drafting.drafter(model), [prompts(6, seed=seed) | {"max_new_tokens": 6} for seed in range(12)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda inputs: generate(model, drafter, **inputs).tolist(), calls))
    assert not any("forward" in vars(module) for module in model.modules())
    assert answers == [model.generate(**inputs).tolist() for inputs in calls]


def test_an_adapter_on_some_layers_of_a_group_is_applied():
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(drafting.backbone(), lora).eval()
    assert is_plain_llama(model.get_base_model())
    assert compare(model, prompts(6)) > 0


@pytest.mark.parametrize(
    "name",
    ["", ".norm", ".layers.1", ".layers.1.mlp", ".layers.1.mlp.act_fn", ".layers.1.self_attn.k_proj"],
)
def test_a_users_hook_is_called_in_every_pass(name):
    model, calls = drafting.backbone(), []
    model.get_submodule(f"model{name}").register_forward_hook(lambda *_: calls.append(1))
    with drafting.passes(model) as shapes:
        generate(model, drafting.drafter(model), **prompts(6), max_new_tokens=8, draft_tokens=3)
    assert len(calls) == len(shapes) > 1


@pytest.mark.parametrize(
    ("architecture", "settings"), [("mistral", {}), ("qwen2", {}), ("granite", {}), ("llama", {"hidden_act": "gelu"})]
)
def test_a_model_that_computes_something_else_runs_its_own_forward(architecture, settings):
    assert not is_plain_llama(drafting.backbone(architecture, **settings))
