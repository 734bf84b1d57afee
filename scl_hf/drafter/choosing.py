"""Choosing the backbone's own tokens, with `generate`'s processors and stopping criteria."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from scl_hf.drafter.backbone import to_device
from scl_hf.drafter.tree import Path

# These read nothing of the text.
WARPERS = (
    *(hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper),
    *(hf.TypicalLogitsWarper, hf.EpsilonLogitsWarper, hf.EtaLogitsWarper, hf.SuppressTokensLogitsProcessor),
    *(hf.InfNanRemoveLogitsProcessor, hf.LogitNormalization),
)
LIMITS = (hf.MaxLengthCriteria, hf.EosTokenCriteria)


def allow_uneven_batches(processors: Any, criteria: Any, mask: Tensor | None) -> bool:
    """Whether these give the same result when the sequences of a batch grow at different rates, and leave it."""
    kinds = {type(criterion) for criterion in criteria}
    return (
        all(type(processor) in WARPERS or _penalizes_all_but_padding(processor, mask) for processor in processors)
        and kinds <= {*LIMITS, hf.StopStringCriteria, hf.MaxTimeCriteria}
        and (hf.EosTokenCriteria in kinds or hf.StopStringCriteria not in kinds)  # else a stopped sequence goes on
    )


def _penalizes_all_but_padding(processor: Any, mask: Tensor | None) -> bool:
    if type(processor) is not hf.RepetitionPenaltyLogitsProcessor:
        return False
    ignored = torch.as_tensor(0 if processor.prompt_ignore_length is None else processor.prompt_ignore_length).cpu()
    return bool((ignored == (0 if mask is None else (mask == 0).sum(1).cpu())).all())


@dataclass(eq=False)
class Text:
    """One sequence of the batch."""

    row: int
    padding: list[int]
    tokens: list[int]
    room: int  # how many more tokens it may get
    generator: torch.Generator | None = None
    ended: bool = False


class Chooser:
    """Every token is chosen from the backbone's logits as in stock `generate`. Drafts only supply those logits early.

    For one sequence, each processor and criterion is called once a token and in order, so it may keep state.
    """

    def __init__(
        self, input_ids: Tensor, mask: Tensor | None, processors: Any, criteria: Any, config: Any, streamer: Any
    ) -> None:
        self.input_ids, self.processors, self.config, self.streamer = input_ids, processors, config, streamer
        self.criteria = hf.StoppingCriteriaList(c for c in criteria if type(c) not in LIMITS)
        self.eos = {t for c in criteria if type(c) is hf.EosTokenCriteria for t in c.eos_token_id.flatten().tolist()}
        room = min(c.max_length for c in criteria if isinstance(c, hf.MaxLengthCriteria)) - input_ids.shape[1]
        pads = [0] * len(input_ids) if mask is None else (mask == 0).sum(1).tolist()
        rows = enumerate(zip(input_ids.tolist(), pads, strict=True))
        self.texts = [Text(row, tokens[:pad], tokens[pad:], room) for row, (tokens, pad) in rows]
        if len(self.texts) > 1:  # a batch's rows come without their padding, which `generate`'s penalty would skip
            penalty = hf.RepetitionPenaltyLogitsProcessor
            self.processors = hf.LogitsProcessorList(
                penalty(p.penalty) if type(p) is penalty else p for p in processors
            )
        if config.do_sample and len(self.texts) > 1:  # so that a seed's result does not depend on what is drafted
            for text, seed in zip(self.texts, torch.randint(2**62, (len(self.texts),)).tolist(), strict=True):
                text.generator = torch.Generator(input_ids.device).manual_seed(seed)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.reads_text = any(type(processor) not in WARPERS for processor in processors)

    def follow(self, texts: list[Text], trees: list[list[Path]], logits: Tensor) -> list[list[int]]:
        """Extend each text for as long as the chosen token is a draft, and say which nodes it passed.

        A draft is accepted only by being the token that was chosen without regard to it, so sampling keeps the
        backbone's distribution.
        """
        plain = not (self.config.do_sample or self.processors or self.config.return_dict_in_generate)
        best = logits.argmax(-1).tolist() if plain else []
        passed, walking = [[0] for _ in texts], list(range(len(texts)))
        while walking:
            nodes, group = [passed[index][-1] for index in walking], [texts[index] for index in walking]
            if plain:
                tokens = [best[index][node] for index, node in zip(walking, nodes, strict=True)]
            else:
                rows = [logits[index, node] for index, node in zip(walking, nodes, strict=True)]
                tokens = self._choose(group, torch.stack(rows).to(self.input_ids.device, torch.float32))
            self._append(group, tokens)
            for index, node, token in zip(walking.copy(), nodes, tokens, strict=True):
                path = (*trees[index][node], token)
                if path in trees[index] and not texts[index].ended:
                    passed[index].append(trees[index].index(path))
                else:
                    walking.remove(index)
        return passed

    def sequences(self) -> Tensor:
        rows = [text.padding + text.tokens for text in self.texts]
        pad, length = self.config.pad_token_id, max(map(len, rows))
        if pad is None:  # as in `generate`
            pad = next(iter(torch.as_tensor(self.config.eos_token_id or 0).flatten().tolist()))
        return self.input_ids.new_tensor([row + [pad] * (length - len(row)) for row in rows])

    def _choose(self, texts: list[Text], logits: Tensor) -> list[int]:
        if self.logits is not None:
            self.logits += (logits,)
        scores = self.processors(self._input_ids(texts) if self.reads_text else self.input_ids[: len(texts)], logits)
        if self.scores is not None:
            self.scores += (scores,)
        if not self.config.do_sample:
            return list(scores.argmax(-1).tolist())
        rows = zip(scores.softmax(-1), texts, strict=True)
        return torch.cat([torch.multinomial(chances, 1, generator=text.generator) for chances, text in rows]).tolist()

    def _append(self, texts: list[Text], tokens: list[int]) -> None:
        for text, token in zip(texts, tokens, strict=True):
            text.tokens.append(token)
            text.room -= 1
            text.ended = text.room <= 0 or token in self.eos
        if self.streamer is not None:
            self.streamer.put(torch.tensor(tokens))
        if self.criteria:
            for text, stop in zip(texts, self.criteria(self._input_ids(texts), self.scores).tolist(), strict=True):
                text.ended = text.ended or stop

    def _input_ids(self, texts: list[Text]) -> Tensor:
        """Shorter rows repeat their first token, which changes neither their set of tokens nor their end."""
        rows = [text.tokens if len(self.texts) > 1 else text.padding + text.tokens for text in texts]
        length = max(map(len, rows))
        return to_device([row[:1] * (length - len(row)) + row for row in rows], self.input_ids.device)
