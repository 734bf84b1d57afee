"""The baseline: our body alone, trained on DFlash's loss for as long as the whole drafter, with no wasted work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from scl_hf.drafter import Drafter, body
from scl_hf.drafter.loss import Lesson, draw_targets
from scl_hf.drafter.replay import DRAFT_TOKENS, count_passes
from scl_hf.drafter.teacher import Example, Teacher
from scl_hf.drafter.tree import DraftTree, Path, likeliest_chain


def slot_states(drafter: Drafter, teacher: Teacher, lesson: Lesson, anchors: Tensor) -> Tensor:
    context = body.fuse(drafter.body, lesson.states.float() * drafter.head.tap_scale)
    context = body.keys_and_values(drafter.body, context, torch.arange(context.shape[1], device=anchors.device))
    tokens = F.pad(lesson.tokens.gather(1, anchors)[..., None], (0, 1), value=drafter.config.mask_token_id)
    return body.slot_states(drafter.body, context, teacher.embed(tokens), anchors)


def loss(drafter: Drafter, teacher: Teacher, lesson: Lesson, keys: Tensor) -> Tensor:
    targets, vocabulary = draw_targets(lesson, keys, drafter.config.block_size - 1), drafter.head.vocabulary
    outcome_of = vocabulary.new_full((drafter.config.vocab_size,), -1)
    outcomes = outcome_of.index_copy(0, vocabulary, torch.arange(len(vocabulary), device=keys.device))[targets.tokens]
    logits = F.linear(slot_states(drafter, teacher, lesson, targets.anchors), drafter.head.unembedding)
    scores = logits.log_softmax(-1, dtype=torch.float32).gather(-1, outcomes.clamp(min=0))
    return -((scores * targets.chances * (outcomes >= 0)).sum(-1) * targets.weights).sum() / len(keys)


@torch.no_grad()
def passes(
    drafter: Drafter, teacher: Teacher, examples: Sequence[Example], chain: bool, stock: bool = False
) -> list[int]:
    """With `stock`, through the backbone's whole `lm_head` as engines do. Otherwise over the draft vocabulary."""
    lesson, lm_head = teacher.lesson(examples), teacher.backbone.get_output_embeddings()
    anchors = torch.arange(lesson.tokens.shape[1], device=teacher.device).expand_as(lesson.tokens)
    states = torch.cat([slot_states(drafter, teacher, lesson, part) for part in anchors.split(256, 1)], 1)

    def paths(prediction: Any) -> list[Path]:
        tree = DraftTree(unhinted_discount=1.0)  # its slots do not depend on each other
        tree.add([0], prediction)
        nodes = tree.likeliest(len(prediction[0]) if chain else DRAFT_TOKENS)
        return [node.path for node in (likeliest_chain(nodes) if chain else nodes)]

    def draft(rows: list[int], starts: list[int]) -> list[list[Path]]:
        slots = states[rows, starts]
        logits = lm_head(slots.to(lm_head.weight.dtype)) if stock else F.linear(slots, drafter.head.unembedding)
        chances, tokens = logits.softmax(-1, dtype=torch.float32).topk(1 if chain else 8)
        tokens = tokens if stock else drafter.head.vocabulary[tokens]
        return list(map(paths, zip(tokens.tolist(), chances.tolist(), strict=True)))

    return count_passes(examples, draft)
