"""The two private methods of lm-eval's Hugging Face model that ours replaces.

Its public ones take text. Only these get tokens, after lm-eval has encoded and cut the prompts in its usual way.
"""

from collections.abc import Sequence
from typing import Any

from lm_eval.models.huggingface import HFLM
from torch import Tensor

TokenRequest = tuple[Any, list[int], list[int]]  # the texts if there are any, the context, and its continuation


class TokenLevelHFLM(HFLM):
    def generation_arguments(self, input_ids: Tensor, settings: dict[str, Any]) -> dict[str, Any]:
        """What `generate` gets for one left-padded batch, in place of lm-eval's `settings`."""
        return settings

    def score_continuations(self, requests: Sequence[TokenRequest], **kwargs: Any) -> list[tuple[float, bool]]:
        return list(super()._loglikelihood_tokens(requests, **kwargs))

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **generation_kwargs: Any) -> Any:
        return super()._model_generate(
            context, max_length, stop, **self.generation_arguments(context, generation_kwargs)
        )

    def _loglikelihood_tokens(self, requests: Sequence[TokenRequest], **kwargs: Any) -> list[tuple[float, bool]]:
        return self.score_continuations(requests, **kwargs)
