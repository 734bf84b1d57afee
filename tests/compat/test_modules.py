"""The private names that the language model relies on still exist upstream, and do what it expects."""

from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import LogitsProcessorList

from scl_hf.compat import causal_lm
from scl_hf.compat.hub_files import find_file
from scl_hf.compat.modules import MODEL_ATTRIBUTES, replaced_forward, view
from scl_hf.compat.peft_tokens import add_trainable_tokens
from tests import tiny


def test_a_view_shares_the_weights_and_leaves_the_model_as_it_is():
    model, ids = tiny.backbone(), tiny.batch()["input_ids"]
    other = view(model, {"model.norm": torch.nn.Identity()})
    assert other.lm_head is model.lm_head
    before_the_norm = other(ids, output_hidden_states=True).hidden_states
    after_it = model(ids, output_hidden_states=True).hidden_states
    assert len(before_the_norm) == len(after_it) == 3
    torch.testing.assert_close(model.model.norm(before_the_norm[-1]), after_it[-1])


def test_a_replaced_forward_is_put_back():
    layer = torch.nn.ReLU()
    with replaced_forward(layer, abs):
        assert layer(torch.tensor(-1)) == 1
    assert layer(torch.tensor(-1)) == 0


def test_transformers_sets_each_attribute_that_the_wrapper_takes_over():
    folder = Path(transformers.__file__).parent
    files = [folder / "modeling_utils.py", folder / "integrations" / "accelerate.py", *folder.glob("quantizers/*.py")]
    source = "".join(path.read_text() for path in files)
    assert not [name for name in MODEL_ATTRIBUTES if f".{name}" not in source and f'"{name}"' not in source]


def test_the_attention_is_read_and_set_where_transformers_keeps_it():
    model = tiny.backbone(attn_implementation="eager")
    assert causal_lm.attention_name(model.config) == "eager"
    assert causal_lm.has_attention_interface(model)
    assert not causal_lm.has_attention_interface(tiny.backbone("bloom"))
    causal_lm.set_attention_name(model.config, "sdpa")
    assert not model(tiny.batch()["input_ids"], output_attentions=True).attentions


def test_generate_runs_the_wrapped_processors():
    model, seven = tiny.backbone(), torch.eye(tiny.VOCABULARY)[[7]]
    causal_lm.wrap_logits_processors(model, lambda *_: LogitsProcessorList([lambda ids, scores: seven]))
    assert model.generate(torch.tensor([[0]]), max_new_tokens=2).tolist() == [[0, 7, 7]]


def test_a_tensors_version_and_the_softmax_gradient():
    x, grad = torch.randn(2, 3, 5)
    assert causal_lm.version(x) < causal_lm.version(x.add_(1))
    probabilities = x.requires_grad_().softmax(-1)
    torch.testing.assert_close(
        causal_lm.softmax_backward(grad, probabilities), *torch.autograd.grad(probabilities, x, grad)
    )


def test_a_missing_file_is_none(backbone_folder):
    assert find_file(backbone_folder, "config.json").is_file()
    assert find_file(backbone_folder, "scl/config.json") is None


def test_added_trainable_tokens_are_those_of_a_new_adapter():
    indices = {"model.embed_tokens": [3, 4]}
    ours = get_peft_model(tiny.backbone(tie_word_embeddings=True), LoraConfig())
    add_trainable_tokens(ours, indices)
    stock = get_peft_model(tiny.backbone(tie_word_embeddings=True), LoraConfig(trainable_token_indices=indices))
    assert [(name, x.requires_grad) for name, x in ours.named_parameters(remove_duplicate=False)] == [
        (name, x.requires_grad) for name, x in stock.named_parameters(remove_duplicate=False)
    ]
