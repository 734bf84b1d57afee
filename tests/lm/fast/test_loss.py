import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import Linear
from torch.nn.functional import cross_entropy, mse_loss, rms_norm, silu

from scl_hf.core import GaussianNoise, fold, time_embedding
from scl_hf.lm.fast import loss
from scl_hf.lm.fast.loss import FusedLoss, LogitTransform
from tests import tiny


def capped(logits, cap):
    return logits if cap is None else cap * torch.tanh(logits / cap)


def fused_and_literal(projection, first, second, labels, cap, scale=1.0):
    terms = FusedLoss(projection, LogitTransform(scale, cap))
    fused = 0.7 * terms.cross_entropy(first, labels).total + 1.3 * terms.logit_mse(first, second)
    bias = 0 if projection.bias is None else projection.bias
    with torch.autocast("cpu", enabled=False):
        one, two = (capped(scale * (z.double() @ projection.weight.double().T + bias), cap) for z in (first, second))
    return fused, 0.7 * cross_entropy(one, labels, reduction="sum") + 1.3 * (one - two).square().mean(1).sum()


@given(
    st.integers(0, 40),
    st.sampled_from([None, 1.5]),
    st.booleans(),
    st.sampled_from([50, 200, 10**6]),
    st.booleans(),
    st.sampled_from([1.0, 0.3]),
)
def test_fused_terms_and_gradients_match_the_literal_formula_in_float64(tokens, cap, frozen, chunk, bias, scale):
    torch.manual_seed(tokens)
    projection = Linear(12, 37, bias=bias, dtype=torch.float64).requires_grad_(not frozen)
    first, second = (torch.randn(tokens, 12, dtype=torch.float64, requires_grad=True) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss, "CPU_CHUNK_ELEMENTS", chunk)
        patch.setattr(loss, "CPU_TILE_ELEMENTS", 100)
        fused, literal = fused_and_literal(projection, first, second, torch.randint(37, (tokens,)), cap, scale)
    inputs = [first, second] + ([] if frozen else list(projection.parameters()))
    torch.testing.assert_close(fused, literal, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(
        torch.autograd.grad(3 * fused, inputs), torch.autograd.grad(3 * literal, inputs), rtol=1e-9, atol=1e-10
    )


@pytest.mark.parametrize("tokens", [20, 300])
def test_bf16_keeps_the_loss_and_its_gradients_within_one_percent(tokens, monkeypatch):
    monkeypatch.setattr(loss, "CPU_CHUNK_ELEMENTS", 1000)
    torch.manual_seed(0)
    projection = Linear(64, 500, bias=False)
    first = torch.randn(tokens, 64, requires_grad=True)
    second = (first.detach() + 0.01 * torch.randn(tokens, 64)).requires_grad_()  # closer than bf16 can tell
    with torch.autocast("cpu", torch.bfloat16):
        fused, literal = fused_and_literal(projection, first, second, torch.randint(500, (tokens,)), None)
    assert fused.item() == pytest.approx(literal.item(), rel=1e-3)
    inputs = [first, second, projection.weight]
    for ours, exact in zip(torch.autograd.grad(fused, inputs), torch.autograd.grad(literal, inputs), strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


def test_a_very_unlikely_label_has_a_finite_loss():
    projection = Linear(1, 2, bias=False)
    projection.weight.data = torch.tensor([[1.0], [-1.0]])
    assert (
        FusedLoss(projection, LogitTransform()).cross_entropy(torch.tensor([[200.0]]), torch.tensor([1])).total == 400
    )


def test_a_frozen_vocabulary_that_is_reloaded_gets_a_new_gram_matrix():
    projection = Linear(4, 9, bias=False).requires_grad_(False)
    first, second = torch.randn(2, 5, 4)
    terms = FusedLoss(projection, LogitTransform())
    before = terms.logit_mse(first, second)
    projection.load_state_dict({"weight": 2 * projection.weight})
    torch.testing.assert_close(terms.logit_mse(first, second), 4 * before)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("tied", [False, True])
def test_the_models_loss_and_every_gradient_match_the_papers_formula_in_float64(passes, tied):
    model, batch = tiny.model(tie_word_embeddings=tied).double().train(), tiny.batch((30, 9))
    model.config.update({"label_passes": passes, "label_weight": 0.7, "consistency_weight": 2.0})
    # Llama's own norm rounds to float32.
    for module in model.modules():
        if type(module).__name__ == "LlamaRMSNorm":
            module.forward = lambda x, module=module: rms_norm(x, (32,), module.weight, 1e-6)
    keys = torch.tensor([11, 22])
    fused = model(**batch, noise_keys=keys, loss_only=True).loss

    states = model.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
    rows, columns = (batch["labels"] != -100).nonzero(as_tuple=True)
    z, labels, head = states[0][rows, columns - 1], batch["labels"][rows, columns], model.scl_head
    logits = []
    for which in (0, 1):
        token_keys = fold(fold(keys[rows], columns + 1), which)
        [(hint, _)] = GaussianNoise().draw(model.embed_labels(labels), token_keys[None], 0.5)
        time = (time_embedding(hint.t, 128) - time_embedding(torch.tensor([1000]), 128)).double() @ head.time.T
        u, (gate, up) = hint.value + time, head.hint.chunk(2)
        update = silu(rms_norm(z, (32,), eps=1e-6) @ head.state.T + u @ gate.T) * (u @ up.T)
        logits.append((z + update @ head.down.T) @ model.lm_head.weight.T)
    label_terms = cross_entropy(logits[0], labels) + cross_entropy(logits[passes - 1], labels)
    literal = 0.7 * label_terms + 2.0 * mse_loss(*logits)

    weights = list(model.parameters())
    torch.testing.assert_close(fused, literal, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(
        torch.autograd.grad(fused, weights), torch.autograd.grad(literal, weights), rtol=1e-7, atol=1e-10
    )


def test_hints_are_centred_embeddings_of_fixed_length():
    model = tiny.model(vocab_size=512)
    table = model.get_input_embeddings().weight.detach()
    expected = table[[5, 9]] - table.mean(0)
    torch.testing.assert_close(model.embed_labels(torch.tensor([5, 9])), 24 * expected / expected.norm(dim=1)[:, None])
