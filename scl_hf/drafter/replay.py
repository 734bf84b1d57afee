"""Counting the passes that answers would take, by drafting along them. No backbone runs, so load does not matter."""

from collections.abc import Callable, Sequence

import torch
from transformers.generation import PromptLookupCandidateGenerator

from scl_hf.drafter.model import Drafter
from scl_hf.drafter.proposer import propose
from scl_hf.drafter.teacher import Example, Teacher
from scl_hf.drafter.tree import Path, likeliest_chain
from scl_hf.training.model import IGNORE

DRAFT_TOKENS = 15

Draft = Callable[[list[int], list[int]], Sequence[Sequence[Path]]]
"""From some examples' indices and their anchors, the drafts for each."""


def count_passes(examples: Sequence[Example], draft: Draft) -> list[int]:
    """The passes that each example's last answer takes, the one over the prompt included."""
    texts, anchors = [example["input_ids"] for example in examples], list(map(answer_start, examples))
    passes = [1] * len(texts)
    while live := [index for index, text in enumerate(texts) if anchors[index] < len(text) - 1]:
        for index, paths in zip(live, draft(live, [anchors[index] for index in live]), strict=True):
            rest = texts[index][anchors[index] + 1 :]
            anchors[index] += 1 + max((len(path) for path in paths if list(path) == rest[: len(path)]), default=0)
            passes[index] += 1
    return passes


def answer_start(example: Example) -> int:
    """Where the last run of learned tokens begins."""
    learned = [label != IGNORE for label in example["labels"]]
    return max((at for at in range(1, len(learned)) if learned[at] and not learned[at - 1]), default=0)


def answer_length(example: Example) -> int:
    return len(example["input_ids"]) - answer_start(example)


@torch.no_grad()
def drafter_passes(
    drafter: Drafter,
    teacher: Teacher,
    examples: Sequence[Example],
    steps: int | None = None,
    count: int = DRAFT_TOKENS,
    chain: bool = False,
) -> list[int]:
    """`examples` end with the backbone's own answers. With `chain`, only one branch of each tree is verified."""
    lesson, weight = teacher.lesson(examples), drafter.head.output_weight()
    positions = torch.arange(lesson.tokens.shape[1], device=teacher.device)
    features = drafter.read(teacher.embed, lesson.tokens, lesson.states, positions)

    def draft(rows: list[int], starts: list[int]) -> list[list[Path]]:
        anchors, length = torch.tensor(starts, device=teacher.device)[:, None], max(starts) + 1
        blocks = drafter.encode(teacher.embed, lesson.tokens[rows, :length], features[rows, :length], anchors)
        trees = propose(
            drafter,
            teacher.embed,
            blocks,
            anchors,
            weight,
            steps=steps or drafter.config.denoising_steps,
            count=count,
        )
        return [[node.path for node in (likeliest_chain(nodes) if chain else nodes)] for nodes in trees]

    return count_passes(examples, draft)


def lookup_passes(examples: Sequence[Example], ngram: int = 3, count: int = DRAFT_TOKENS) -> list[int]:
    """The same for stock prompt lookup."""
    texts = [torch.tensor([example["input_ids"]]) for example in examples]
    lookup = PromptLookupCandidateGenerator(num_output_tokens=count, max_matching_ngram_size=ngram, max_length=2**31)

    def draft(rows: list[int], anchors: list[int]) -> list[list[Path]]:
        ends = [(lookup.get_candidates(texts[row][:, : at + 1])[0], at) for row, at in zip(rows, anchors, strict=True)]
        chains = [text[0, at + 1 :].tolist() for text, at in ends]
        return [[tuple(chain[: length + 1]) for length in range(len(chain))] for chain in chains]

    return count_passes(examples, draft)
