"""Fitting a new drafter to its backbone and its examples."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from scl_hf.drafter.backbone import signature
from scl_hf.drafter.model import Drafter
from scl_hf.drafter.teacher import Example, Teacher
from scl_hf.training.model import IGNORE

MIN_VOCABULARY, MAX_VOCABULARY = 64, 8192
SCALE_EXAMPLES = 16


def draft_vocabulary(examples: Sequence[Example], mask_token: int) -> Tensor:
    """The tokens that several answers use. The rest are left to copying, which also serves those never seen."""
    counts = Counter(token for example in examples for token in sorted(set(example["labels"]) - {IGNORE}))
    common = enumerate(counts.most_common(MAX_VOCABULARY))
    tokens = [token for rank, (token, count) in common if count > 1 or rank < MIN_VOCABULARY]
    # With tied embeddings a slot's state leans to its own token, and only a loss that knows that token corrects it.
    return torch.tensor(list(dict.fromkeys([*tokens, mask_token])))


@torch.no_grad()
def initialize(drafter: Drafter, teacher: Teacher, vocabulary: Tensor, examples: Sequence[Example]) -> None:
    head = drafter.head
    head.vocabulary.copy_(vocabulary)
    rows = _output_weight(teacher.backbone, drafter.config.hidden_size)[vocabulary].float()
    head.unembedding.copy_(rows - rows.mean(0))  # the same softmax, with logits that stay small
    drafter.body.norm.weight.fill_(2 / rows.std(0, correction=0).norm().clamp(min=1e-3))
    # A few channels of a residual stream dwarf the rest, and far more so at the first token.
    states = torch.cat([teacher.recall(example).states[1:].cpu() for example in examples[:SCALE_EXAMPLES]]).float()
    head.tap_scale.copy_(states.square().mean(0).sqrt().clamp(min=1e-6).log2().round().neg().exp2())
    drafter.config.backbone_signature = signature(teacher.backbone, drafter).tolist()


def _output_weight(backbone: Any, hidden_size: int) -> Tensor:
    """Read through the module, which may be quantised, offloaded or under an adapter. A row of zeros finds its bias."""
    like = backbone.get_input_embeddings().weight
    basis = F.pad(torch.eye(hidden_size, dtype=like.dtype, device=like.device), (0, 0, 0, 1))
    columns: Tensor = backbone.get_output_embeddings()(basis)
    return (columns[:-1] - columns[-1]).T
