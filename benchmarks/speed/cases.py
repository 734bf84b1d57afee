"""The cases in which training is timed."""

from typing import NamedTuple

from benchmarks.speed.inputs import REASONING


class Case(NamedTuple):
    model: int | str  # a place in --models, or a shape
    data: str
    lora: bool = False
    kind: str = "unrelated examples"
    least: float = 1.15  # the target for our speed over the fastest tuned peer
    packs: bool = True  # whether the stock model keeps the examples of one sequence apart

    def model_among(self, models: list[str]) -> str:
        return self.model if isinstance(self.model, str) else models[min(self.model, len(models) - 1)]


UNRELATED = {
    "code-full": Case(0, "code"),
    "chats-full": Case(0, "chats"),
    "larger-full": Case(1, "gsm8k"),
    "gsm8k-lora": Case(0, "gsm8k", lora=True),
    "chats-lora": Case(0, "chats", lora=True),
    "larger-lora": Case(1, "code", lora=True),
}
CASES = UNRELATED | {
    "one-prompt": Case(0, "one system prompt", kind="one system prompt", least=5),
    "ten-prompts": Case(0, "ten system prompts", kind="ten system prompts", least=2.5),
    "reasoning": Case(0, REASONING, kind=REASONING, least=2),
    "general-path": Case("small-lfm2", "code", kind="the general path", least=1, packs=False),
    "experts": Case("small-qwen3-moe", "code", kind="a mixture of experts", least=1),
}
