import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scl_hf import SCLForCausalLM
from scl_hf.lm.fast import attention as packed_attention
from scl_hf.lm.fast import cpu_attention
from scl_hf.lm.fast.prefixes import shared_prefixes
from tests import tiny

LENGTHS = (11, 1, 8)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
IDS = tiny.batch([sum(LENGTHS)])["input_ids"]


def one_at_a_time(model):
    return torch.cat([model(input_ids=part).logits for part in IDS.to(model.device).split(LENGTHS, dim=1)], dim=1)


@pytest.mark.parametrize("architecture", tiny.DENSE)
@pytest.mark.parametrize("attention", [None, "eager"])
def test_documents_in_one_sequence_give_the_logits_and_gradients_of_each_alone(architecture, attention, monkeypatch):
    monkeypatch.setattr(packed_attention, "QUERY_BLOCK", 4)
    model = tiny.model(architecture, attn_implementation=attention)
    expected = one_at_a_time(model)
    packed = model(input_ids=IDS, position_ids=POSITIONS, attention_mask=torch.ones_like(IDS)).logits
    torch.testing.assert_close(packed, expected, rtol=1e-4, atol=1e-5)
    weight = model.model.layers[0].input_layernorm.weight if architecture != "olmo2" else model.model.norm.weight
    gradients = [torch.autograd.grad(logits.square().mean(), weight) for logits in (packed, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("architecture", tiny.DENSE)
def test_a_shared_beginning_runs_once_and_changes_no_loss_or_gradient(architecture):
    texts = [[5, 6, 7, 8, 9, 10, 11, 12], [5, 6, 7, 13, 9], [14, 6, 7], [5, 6, 7, 8], [5, 6, 7, 13, 9]]
    model, seen = tiny.model(architecture).eval(), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape[-2]))
    ids, positions = torch.tensor([[token for text in texts for token in text]]), [torch.arange(len(t)) for t in texts]
    shared = model(input_ids=ids, position_ids=torch.cat(positions)[None], labels=ids, loss_only=True).loss
    assert seen[-1] == 8 + 1 + 2  # a last token predicts nothing, and only the longest document keeps it
    alone = sum(
        torch.nn.functional.cross_entropy(model(input_ids=text[None]).logits[0, :-1], text[1:], reduction="sum")
        for text in map(torch.tensor, texts)
    ) / (ids.numel() - len(texts))
    torch.testing.assert_close(shared, alone)
    gradients = [torch.autograd.grad(loss, list(model.model.parameters())) for loss in (shared, alone)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=7))
def test_tokens_are_merged_exactly_when_all_up_to_them_is_equal(texts):
    beginnings = [tuple(text[: end + 1]) for text in texts for end in range(len(text))]
    prefixes = shared_prefixes(torch.tensor([token for text in texts for token in text]), list(map(len, texts)))
    if prefixes is None:
        assert len(set(beginnings)) >= 0.97 * len(beginnings)
    else:
        assert [beginnings[place] for place in prefixes.distinct[prefixes.source]] == beginnings
        assert len(prefixes.distinct) == len(set(beginnings))
        assert [[place for span in spans for place in span] for spans in prefixes.spans] == [
            part.tolist() for part in prefixes.source.split(list(map(len, texts)))
        ]
        assert prefixes.own_offsets.diff().tolist() == prefixes.own_lengths
        last = [
            text[: end + 1]
            for text, own in zip(texts, prefixes.own_lengths, strict=True)
            for end in range(len(text) - own, len(text))
        ]
        assert [beginnings[place] for place in prefixes.distinct] == list(map(tuple, last))


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 12)), min_size=1, max_size=3), max_size=4),
    st.sampled_from([6, 2, 1]),
    st.sampled_from([0, 100]),
    st.sampled_from([None, 1, 3, 8, 13]),
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.01), (torch.float64, 1e-10)])
def test_cpu_attention_on_a_tree_of_beginnings_is_pytorchs_in_float64(dtype, tolerance, runs, groups, key_bias, window):
    texts = [[token for token, count in text for _ in range(count)] for text in runs] + [[0] * 25, [0] * 9 + [1]]
    tree = shared_prefixes(torch.tensor([token for text in texts for token in text]), list(map(len, texts)))
    nodes = [tuple(text[: end + 1]) for text in texts for end in range(len(text))]
    nodes = [nodes[place] for place in tree.distinct]
    seen = torch.tensor([[a[: len(b)] == b and len(a) - len(b) < (window or 99) for b in nodes] for a in nodes])
    generator = torch.Generator().manual_seed(0)
    q, grad = torch.randn(2, 1, 6, len(nodes), 16, generator=generator)
    k, v = torch.randn(2, 1, groups, len(nodes), 16, generator=generator)
    q, k, v = inputs = [x.to(dtype).requires_grad_() for x in (q, k + key_bias, v)]
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), seen, scale=0.3, enable_gqa=True
    )
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"BLOCK": 8, "BF16_BLOCK": 8, "KEPT_BYTES": 12 * dtype.itemsize}.items():
            patch.setattr(cpu_attention, name, value)
        with torch.autocast("cpu", torch.bfloat16):
            output = cpu_attention.cpu_attention(q, k, v, tree.spans, tree.own_lengths, 0.3, window).transpose(1, 2)
        results = [(x, *torch.autograd.grad(x, inputs, grad.to(x.dtype))) for x in (output, exact)]
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() <= tolerance * expected.norm() + 1e-9


@pytest.mark.parametrize("architecture", tiny.DENSE)
def test_documents_stay_apart_in_bf16(architecture):
    model = tiny.model(architecture, initializer_range=0.05)
    expected = one_at_a_time(model)
    with torch.autocast("cpu", torch.bfloat16):
        packed = model(input_ids=IDS, position_ids=POSITIONS).logits
    assert (packed - expected).norm() < 0.03 * expected.norm()


def test_a_documents_first_token_is_not_predicted_from_the_document_before():
    totals = tiny.model()(input_ids=IDS, position_ids=POSITIONS, labels=IDS, loss_only=True).totals
    assert totals["num_labels"].tolist() == [10 + 0 + 7]


def test_no_layer_sees_padding_and_only_labelled_positions_are_projected():
    model, seen = tiny.model().train(), {}
    model(**tiny.batch(), loss_only=True)  # the checks of the backbone come first
    for name in ("model.layers.0.mlp", "lm_head"):
        model.get_submodule(name).register_forward_pre_hook(
            lambda module, inputs, name=name: seen.update({name: inputs[0].shape[-2]})
        )
    model.eval()(**tiny.batch((12, 7, 9), prompt=3), loss_only=True)
    assert seen == {"model.layers.0.mlp": 12 + 6 + 8, "lm_head": 19}


class Shapes(TorchDispatchMode):
    """Records the operators that run, and the size of the largest tensor that one makes."""

    def __init__(self):
        super().__init__()
        self.largest, self.operators = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.operators.add(str(function))
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@pytest.mark.parametrize(
    ("architecture", "bf16"), [("llama", True), ("llama", False), ("mistral", False), ("gemma2", False)]
)
@pytest.mark.slow
def test_memory_is_linear_up_to_8000_tokens(architecture, bf16):
    def measure(length):
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8192}
        model, kept = tiny.model(architecture, **sizes).train(), []
        saving = torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x.numel()), x)[1], lambda x: x)
        with Shapes() as shapes:
            with saving, torch.autocast("cpu", enabled=bf16):
                loss = model(**tiny.batch((length, 50)), loss_only=True).loss
            loss.backward()
        return torch.tensor([shapes.largest, sum(kept)])

    assert (measure(8000) < 2.2 * measure(4000)).all()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_attn_implementation_is_honoured(attention, backbone_folder):
    model = SCLForCausalLM.from_backbone(backbone_folder, attn_implementation=attention)
    with Shapes() as shapes:
        model(**tiny.batch(), loss_only=True)
    assert model.runner.packing_obstacle is None
    assert any("scaled_dot_product" in name for name in shapes.operators) == (attention == "sdpa")


@pytest.mark.slow
def test_flex_attention_keeps_documents_apart():
    with torch.no_grad():
        model = tiny.model(attn_implementation="flex_attention", head_dim=16)
        packed = model(input_ids=IDS, position_ids=POSITIONS).logits
        torch.testing.assert_close(packed, one_at_a_time(tiny.model(head_dim=16)), rtol=1e-4, atol=1e-4)
