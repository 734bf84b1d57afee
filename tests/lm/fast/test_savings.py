"""All the work that a training step skips, at once, against the stock model on each document alone."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, rms_norm
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from scl_hf import SCLForCausalLM
from scl_hf.lm import running
from scl_hf.lm.adapters import add_adapter
from scl_hf.lm.data import Collator
from scl_hf.lm.fast import attention, cpu_attention
from scl_hf.lm.fast.lean_adapters import lean_adapters
from tests import tiny
from tests.lm import architectures

SYSTEM, OTHER = list(range(10, 24)), list(range(30, 39))
# Each one's prompt, its answer and tokens after that: two turns of a chat, a copy, and examples under two prompts.
PARTS = [
    ([*SYSTEM, 50], [60, 61, 62, 63], []),
    ([*OTHER, 51], [64, 65], [2, 3]),
    ([*SYSTEM, 50, 62, 63, 52], [66, 67, 68, 69, 70, 71], []),
    ([*SYSTEM, 50], [60, 61, 62, 63], []),
    ([*OTHER, 53, 54], list(range(80, 92)), [2]),
    ([*SYSTEM[:5], 55], [], []),
]
EXAMPLES = [{"input_ids": a + b + c, "labels": [-100] * len(a) + b + [-100] * len(c)} for a, b, c in PARTS]
BATCH = Collator(0)(EXAMPLES)


def in_float64(model):
    """For the reference, since the stock norms round to float32."""
    for norm in model.modules():
        if type(norm).__name__.endswith("RMSNorm"):
            norm.forward = lambda x, norm=norm: rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
    return model


def each_alone(stock):
    total = 0
    for example in EXAMPLES:
        ids, labels = (torch.tensor(example[name]) for name in ("input_ids", "labels"))
        total += cross_entropy(stock(input_ids=ids[None], use_cache=False).logits[0, :-1], labels[1:], reduction="sum")
    return total / (BATCH["labels"] != -100).sum()


def assert_same_step(ours, stock, expected, tolerance=1e-10, lora=None):
    """`ours` is a stock model, which is wrapped here."""
    in_float64(getattr(ours.model, "norm", torch.nn.Identity()))  # the layers' norms are replaced in training
    model = SCLForCausalLM.from_backbone(ours, objective="supervised").train()
    if lora is not None:
        add_adapter(model, lora).double().train()
        ours.load_state_dict(stock.state_dict())
    with model.while_training():
        loss = model(**BATCH, loss_only=True).loss
        loss.backward()
    expected.backward()
    torch.testing.assert_close(loss, expected, rtol=tolerance, atol=tolerance)
    gradients = [{name: x.grad for name, x in each.named_parameters() if x.requires_grad} for each in (ours, stock)]
    torch.testing.assert_close(*gradients, rtol=100 * tolerance, atol=tolerance)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("architecture", "long"), [("llama", False), ("llama", True), ("qwen2", False)])
def test_loss_and_gradients_are_the_stock_models_in_float64(architecture, long, lora, checkpointing, monkeypatch):
    """Qwen 2 has biases, and a sliding window in its last layer. Long documents take PyTorch's attention."""
    monkeypatch.setattr(cpu_attention, "BLOCK", 4)
    monkeypatch.setattr(attention, "QUERY_BLOCK", 4)
    monkeypatch.setattr(attention, "LONG_DOCUMENT", 0 if long else 99)
    ours = tiny.backbone(architecture).double()
    stock = in_float64(copy.deepcopy(ours))
    config = LoraConfig(r=3, rank_pattern={"k_proj": 2}, target_modules="all-linear", init_lora_weights=False)
    if lora:
        get_peft_model(stock, copy.deepcopy(config)).double()
    if checkpointing:
        ours.activation_checkpointing_enable()
    assert_same_step(ours, stock, each_alone(stock), lora=config if lora else None)


def test_under_dropout_each_adapter_draws_the_mask_that_peft_draws():
    model, results = tiny.model(), []
    config = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    add_adapter(model, config).double().train()
    attention, x = model.model.layers[0].self_attn, torch.randn(1, 9, 32, dtype=torch.float64)
    for context in (model.while_training(), torch.enable_grad()):
        torch.manual_seed(0)
        with context:
            results.append([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_adapters_on_one_input_project_it_once_and_the_last_layer_runs_where_labels_are_predicted():
    model, tokens = tiny.model(), {}
    add_adapter(model, LoraConfig(r=3, target_modules="all-linear")).train()
    for number, layer in enumerate(model.model.layers):
        layer.mlp.act_fn.register_forward_hook(lambda _, __, out, n=number: tokens.update({n: out.shape[1]}))
    with model.while_training():
        model(**BATCH, loss_only=True)
        with torch.profiler.profile(record_shapes=True) as profile:
            model(**BATCH, loss_only=True)
    beginnings = {tuple((a + b)[:end]) for a, b, _ in PARTS if b for end in range(1, len(a + b))}
    longest = PARTS[2][0] + PARTS[2][1]
    assert tokens[0] == len({*beginnings, tuple(longest)})
    assert tokens[1] == len({tuple(a + b[:end]) for a, b, _ in PARTS for end in range(len(b))})
    ranks = [event.input_shapes[1][1] for event in profile.events() if event.name == "aten::mm"]
    assert [rank for rank in ranks if rank < 10] == [9, 3, 6, 3] * 2


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_in_bf16_an_adapters_gradients_are_about_as_close_to_float32s_as_pefts(dropout):
    model = tiny.model(initializer_range=0.05)
    config = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
    add_adapter(model, config).train()

    def gradient(bf16):
        with torch.autocast("cpu", enabled=bf16):
            loss = model(**BATCH, loss_only=True, noise_keys=torch.arange(len(PARTS))).loss
        weights = [weight for weight in model.model.parameters() if weight.requires_grad]
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, weights)])

    exact, stock = gradient(False), gradient(True)
    with lean_adapters(model.model):
        assert (gradient(True) - exact).norm() < 1.5 * (stock - exact).norm()


def test_a_model_that_loops_over_its_layers_runs_the_last_one_on_every_token():
    ours = tiny.backbone(num_hidden_layers=3).double()
    ours.model.layers[0] = ours.model.layers[2]
    stock = in_float64(copy.deepcopy(ours))
    assert_same_step(ours, stock, each_alone(stock))


def test_tokens_without_a_hint_cost_no_multiplication_in_the_head_or_the_consistency_term():
    def flops(**settings):
        model = tiny.model().train()
        model.config.update(settings)
        model(**BATCH, loss_only=True)
        with FlopCounterMode(display=False) as counter:
            model(**BATCH, loss_only=True, noise_keys=torch.arange(len(PARTS))).loss.backward()
        assert all(weight.grad is not None for weight in model.parameters())  # DDP waits for each
        return counter.get_total_flops()

    assert flops(hint_dropout=1.0) == flops(objective="supervised") < flops(hint_dropout=0.5) < flops(hint_dropout=0.0)


def test_a_router_loss_counts_a_shared_beginning_for_each_document_though_it_runs_once():
    config, tokens = architectures.backbone("mixtral").config, []
    ours = AutoModelForCausalLM.from_config(config, experts_implementation="eager").double()
    stock = in_float64(copy.deepcopy(ours))
    ours.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[1]))
    # The stock router works in float32.
    assert_same_step(ours, stock, stock(**BATCH, output_router_logits=True).loss.double(), tolerance=1e-6)
    texts = [example["input_ids"] for example in EXAMPLES]
    assert tokens[-1] == len({tuple(text[: end + 1]) for text in texts for end in range(len(text))})


def test_the_general_path_runs_documents_of_like_length_together(monkeypatch):
    monkeypatch.setattr(running, "CPU_PASS_TOKENS", 8)
    ours, shapes = architectures.backbone("lfm2").double(), []
    stock = copy.deepcopy(ours)
    ours.model.layers[0].register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[:2])))
    assert_same_step(ours, stock, each_alone(stock), tolerance=1e-6)  # its norms round to float32
    assert shapes[-4:] == [(2, 24), (2, 18), (1, 11), (1, 1)]
