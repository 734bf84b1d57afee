"""What a drafter is trained on: blocks at random places in the answers, scored against the backbone's own choices."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from scl_hf.core import GuessNoise, Hint, T, Terms, fold
from scl_hf.core.randomness import uniform
from scl_hf.drafter.copying import prompt_lookup
from scl_hf.drafter.head import Blocks
from scl_hf.drafter.model import Drafter, Embed

BLOCKS_PER_SEQUENCE = 40
SLOT_DECAY = 0.8  # a later slot counts only if all before it were accepted
AFTER_OTHER_TEXT = 0.25  # after a token that the backbone would not have chosen
AFTER_WRONG_HINT = 0.3  # such a slot can only supply the next hint
BODY_WEIGHT = 0.3  # stock engines run the body alone


class Lesson(NamedTuple):
    """Right-padded sequences, with the backbone's view of them."""

    tokens: Tensor  # [batch, length]
    learned: Tensor  # [batch, length], true in the answers
    states: Tensor  # [batch, length, taps * hidden]
    top_tokens: Tensor  # [batch, length, k]: the backbone's choices for this position, best first
    top_chances: Tensor  # [batch, length, k]


class Targets(NamedTuple):
    anchors: Tensor  # [batch, blocks]
    text: Tensor  # [batch, blocks, slots]
    tokens: Tensor  # [batch, blocks, slots, k]
    chances: Tensor  # [batch, blocks, slots, k]
    weights: Tensor  # [batch, blocks, slots], which add up to 1 in a sequence


def draw_targets(lesson: Lesson, keys: Tensor, slots: int) -> Targets:
    """Choose the anchors of each sequence by its key."""
    length = lesson.tokens.shape[1]
    usable = F.pad(lesson.learned[:, 2:], (1, 1))  # a block needs a state before its anchor, and a label after it
    draws, anchors = (uniform(keys, (length,)) * usable).topk(int(usable.sum(1).max().clamp(1, BLOCKS_PER_SEQUENCE)))
    anchors, offsets = anchors.clamp(min=1), torch.arange(slots, device=keys.device)
    positions = anchors[..., None] + 1 + offsets
    at = torch.arange(len(keys), device=keys.device)[:, None, None], positions.clamp(max=length - 1)
    text, tokens = lesson.tokens[at], lesson.top_tokens[at]
    valid = (lesson.learned[at] & (positions < length) & (draws > 0)[..., None]).cumprod(-1)
    weights = valid * SLOT_DECAY**offsets * AFTER_OTHER_TEXT ** _count_before(text != tokens[..., 0])
    return Targets(anchors, text, tokens, lesson.top_chances[at], weights / weights.sum((1, 2), True).clamp(min=1e-6))


def encode_lesson(drafter: Drafter, embed: Embed, lesson: Lesson, anchors: Tensor) -> Blocks:
    positions = torch.arange(lesson.tokens.shape[1], device=anchors.device)
    return drafter.encode(embed, lesson.tokens, drafter.read(embed, lesson.tokens, lesson.states, positions), anchors)


def body_loss(blocks: Blocks, targets: Targets) -> Tensor:
    """DFlash's loss, over the draft vocabulary: one value a sequence."""
    outcomes, known = _outcomes(blocks, targets), blocks.body_logits.shape[-1]
    scores = blocks.body_logits.log_softmax(-1, dtype=torch.float32).gather(-1, outcomes.clamp(max=known - 1))
    return -((scores * targets.chances * (outcomes < known)).sum(-1) * targets.weights).sum((1, 2))


def drafter_loss(drafter: Drafter, embed: Embed, lesson: Lesson, keys: Tensor) -> Terms:
    """The loss, summed over sequences. Where no label may be used, `label` has one value a sequence."""
    config, slots = drafter.config, drafter.config.block_size - 1
    targets = draw_targets(lesson, fold(keys, 0), slots)
    blocks = encode_lesson(drafter, embed, lesson, targets.anchors)
    outcomes, output_weight = _outcomes(blocks, targets), drafter.head.output_weight()
    start = prompt_lookup(lesson.tokens, blocks.recent, targets.anchors, slots)

    def denoise(hint: Tensor) -> tuple[Tensor, Tensor]:
        hint = hint.view_as(start)
        weights = targets.weights * torch.where(_count_before(hint != targets.text) > 0, AFTER_WRONG_HINT, 1.0)
        return drafter.denoise(embed, blocks, hint, output_weight), weights

    def label_loss(prediction: tuple[Tensor, Tensor]) -> Tensor:
        chances, weights = prediction
        return -(((chances.gather(-1, outcomes) + 1e-9).log() * targets.chances).sum(-1) * weights).sum((1, 2))

    def denoise_hint(hint: Hint) -> tuple[Tensor, Tensor]:
        return denoise(hint.value)

    def text_with_mistakes(guess: Tensor, t: Tensor, keys: Tensor) -> Tensor:
        return GuessNoise(guess, schedule=config.noise_schedule).corrupt(targets.text.flatten(0, 1), t, keys)

    if config.objective == "scl" and drafter.training:
        block_keys = fold(fold(keys, 1)[:, None], targets.anchors).flatten()
        terms = config.scl_objective().from_first_guess(
            Hint(start.flatten(0, 1), torch.full_like(block_keys, T)),
            block_keys,
            denoise=denoise_hint,
            choose=lambda prediction: drafter.best(blocks, prediction[0], 1)[0].view(-1, slots),
            corrupt=text_with_mistakes,
            label_loss=lambda prediction: label_loss(prediction).sum(),
            consistency_loss=lambda first, second: ((first[0] - second[0]).square().sum(-1) * targets.weights).sum(),
        )
    else:
        label = label_loss(denoise(start))
        terms = Terms(2 * config.label_weight * label.sum(), label, label.new_zeros(()), torch.ones_like(keys).bool())
    return terms._replace(loss=terms.loss + BODY_WEIGHT * body_loss(blocks, targets).sum())


def _outcomes(blocks: Blocks, targets: Targets) -> Tensor:
    """A target that is neither in the draft vocabulary nor before the anchor is "another token"."""
    another = blocks.body_logits.shape[-1]
    outcomes = blocks.outcome_of.gather(1, targets.tokens.flatten(1)).view_as(targets.tokens)
    return outcomes.masked_fill(outcomes > another + targets.anchors[..., None, None], another)


def _count_before(flags: Tensor) -> Tensor:
    return flags.cumsum(-1) - flags.long()
