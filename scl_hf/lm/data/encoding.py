"""From drafts to tokens. This is the one place where text is tokenised."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from scl_hf.errors import InputError
from scl_hf.lm.data.affixes import common_start
from scl_hf.lm.data.control_tokens import markers
from scl_hf.lm.data.examples import IGNORE, Draft, TokenSequence

# A private-use character, which merges with nothing.
_SEPARATOR = "\ue000"


def added_bos(tokenizer: Any) -> str:
    """The token that the tokenizer puts before a text, if any."""
    with_special, without = (tokenizer.encode("a", add_special_tokens=flag) for flag in (True, False))
    return tokenizer.bos_token if with_special[:1] == [tokenizer.bos_token_id] != without[:1] else ""


def _sequence(ids: list[int], labels: list[int]) -> TokenSequence:
    return TokenSequence(np.array(ids, dtype=np.int32), np.array(labels, dtype=np.int32))


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"{type(tokenizer).__name__} is not supported. Use a tokenizer with a tokenizer.json.")
        self.tokenizer = tokenizer
        self.bos_ids = [tokenizer.bos_token_id] if added_bos(tokenizer) else []
        # SentencePiece puts a space before a text, which an answer that continues a prompt must not get.
        alone, separator, joined = self.encode(["a", _SEPARATOR, _SEPARATOR + "a"])
        self.lead = _SEPARATOR if separator and joined[len(separator) :] != alone else ""
        self.lead_length = len(separator) if self.lead else 0

    def encode(self, texts: list[str]) -> list[list[int]]:
        backend = self.tokenizer.backend_tokenizer
        # Transformers leaves the settings of its last call on the backend, and sets them anew for its next.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        opening, closing = markers()
        return [
            self._encode_marked(text) if opening in text or closing in text else encoding.ids
            for text, encoding in zip(texts, backend.encode_batch_fast(texts, add_special_tokens=False), strict=True)
        ]

    def _encode_marked(self, text: str) -> list[int]:
        from transformers.utils.chat_template_utils import encode_marked_chat

        try:
            return encode_marked_chat(self.tokenizer, text)
        except ValueError as error:
            raise InputError(f"A message names a control token that cannot be kept as text. {error}.") from error

    def sequences(self, drafts: Sequence[Draft], stop_tokens: Sequence[str]) -> list[list[TokenSequence]]:
        """Give each context the tokens that it has as a prompt, and each answer the tokens that continue them."""
        texts = []
        for draft in drafts:
            # Text is tokenised differently at the start than after an end token, so that token is repeated.
            previous = ""
            for context, answer, _, _ in draft.exchanges:
                texts += [previous + context, previous + context + answer if answer else ""]
                previous = next((token for token in stop_tokens if answer.endswith(token)), "")
        encoded = iter(self.encode(texts))
        return [list(self._joined(draft, encoded)) for draft in drafts]

    def _joined(self, draft: Draft, encoded: Iterator[list[int]]) -> Iterator[TokenSequence]:
        ids = list(self.bos_ids) if draft.add_bos else []
        labels = [IGNORE] * len(ids)
        reread: list[int] = []
        for number, (context, answer, learn_from, learn_answer) in enumerate(draft.exchanges):
            context_ids, whole = next(encoded), next(encoded)
            repeated = min(number, 1)
            if reread and answer:
                # The last answer merges with its prompt once it is history, so the next one follows other tokens.
                yield _sequence(ids, labels)
                ids, labels, reread = reread, [IGNORE] * len(reread), []
            if not answer or whole[: len(context_ids)] == context_ids:
                answer_ids = whole[len(context_ids) :]
            else:
                answer_ids = self.encode([self.lead + answer])[0][self.lead_length :]
                reread = ids + whole[repeated:]
            context_ids = context_ids[repeated:]
            unlearned = len(context_ids) if learn_from is None else 0
            if learn_from:
                unlearned = len(common_start(context_ids, self.encode([context[:learn_from]])[0]))
            ids += context_ids + answer_ids
            labels += [IGNORE] * unlearned + context_ids[unlearned:]
            labels += answer_ids if learn_answer else [IGNORE] * len(answer_ids)
        yield _sequence(ids, labels)
