"""From exchanges to tokens. This is the one place where text is tokenised."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scl_hf.errors import InputError
from scl_hf.lm.data.examples import IGNORE, Document, Exchange

# A private-use character, which merges with nothing.
_SEPARATOR = "\ue000"


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"{type(tokenizer).__name__} is not supported. Use a tokenizer with a tokenizer.json.")
        self.backend = tokenizer.backend_tokenizer
        # SentencePiece puts a space before a text, which an answer that continues a prompt must not get.
        alone, separator, joined = self.encode(["a", _SEPARATOR, _SEPARATOR + "a"])
        self.lead = _SEPARATOR if separator and joined[len(separator) :] != alone else ""
        self.lead_length = len(separator) if self.lead else 0

    def encode(self, texts: list[str]) -> list[list[int]]:
        # Transformers leaves the settings of its last call on the backend, and sets them anew for its next.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = False
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def documents(self, documents: Sequence[list[Exchange]], stop_tokens: Sequence[str]) -> list[Document]:
        """Give each context the tokens that it has as a prompt, and each answer the tokens that continue them."""
        texts = []
        for exchanges in documents:
            # Text is tokenised differently at the start than after an end token, so that token is repeated.
            previous = ""
            for context, answer, _ in exchanges:
                texts += [previous + context, previous + context + answer if answer else ""]
                previous = next((token for token in stop_tokens if answer.endswith(token)), "")
        encoded = iter(self.encode(texts))
        results = []
        for exchanges in documents:
            ids: list[int] = []
            labels: list[int] = []
            for exchange in exchanges:
                context_ids, whole = next(encoded), next(encoded)
                if whole[: len(context_ids)] == context_ids:
                    answer_ids = whole[len(context_ids) :]
                else:
                    answer_ids = self.encode([self.lead + exchange.answer])[0][self.lead_length :]
                context_ids = context_ids[1:] if ids else context_ids
                ids += context_ids + answer_ids
                labels += (context_ids if exchange.learn_context else [IGNORE] * len(context_ids)) + answer_ids
            results.append(Document(np.array(ids, dtype=np.int32), np.array(labels, dtype=np.int32)))
        return results
