"""Tiny backbones with so few tokens that even a random drafter's tree is often right."""

from contextlib import contextmanager

import torch

from scl_hf.drafter import Drafter, DrafterConfig
from tests import tiny

VOCABULARY = 7


def backbone(architecture="llama", seed=0, **overrides):
    layers = 2 if architecture == "gemma3_text" else 3
    model = tiny.backbone(architecture, **{"vocab_size": VOCABULARY, "num_hidden_layers": layers} | overrides)
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.generation_config.eos_token_id = None
    return model


def counting_backbone(vocab_size=32):
    """Each token is followed by the next of the vocabulary, which a drafter can learn and prompt lookup cannot copy."""
    model = backbone(vocab_size=vocab_size, num_hidden_layers=2)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.roll(1, 0)
    return model


def drafter(model, seed=0, **settings):
    torch.manual_seed(seed)
    made = Drafter(DrafterConfig.for_backbone(model.config, **{"draft_vocab_size": 4, "block_size": 5} | settings))
    made.head.unembedding.normal_()
    made.head.tap_scale.copy_(2.0 ** torch.randint(-2, 2, made.head.tap_scale.shape))
    for weight in made.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return made.eval()


def prompts(*lengths, seed=0):
    """Left-padded."""
    ids = torch.randint(2, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


@contextmanager
def passes(model):
    """The shape of each pass's tokens."""
    shapes = []
    with model.get_output_embeddings().register_forward_hook(lambda _, inputs, out: shapes.append(out.shape[:2])):
        yield shapes
