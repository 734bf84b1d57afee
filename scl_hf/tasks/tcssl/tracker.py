"""How consistent each unlabelled image's prediction has been over time."""

import torch
from torch import Tensor


def inconsistency(before: Tensor, now: Tensor) -> Tensor:
    """a of Eq. 1, from log-probabilities [n, classes]: their KL divergence, plus the change of the old best class's."""
    change = before - now
    return (before.exp() * change).sum(1) + change.gather(1, before.argmax(1, keepdim=True))[:, 0].abs()


class TimeConsistencyTracker:
    """Keeps the last predictions, and c: the moving average of -a, in which `rate` weighs the new value.

    a compares predictions that are sharpened by `temperature`. Without that, one that stays undecided counts as steady.
    """

    def __init__(self, count: int, rate: float, temperature: float = 1.0) -> None:
        self.rate, self.temperature, self.updates = rate, temperature, 0
        self.consistency, self.log_probabilities = torch.zeros(count), torch.zeros(count, 1)

    @property
    def confidence(self) -> Tensor:
        return self.log_probabilities.amax(1).exp()

    def update(self, logits: Tensor) -> None:
        now = logits.float().log_softmax(1)
        if self.updates:
            sharpened = ((each / self.temperature).log_softmax(1) for each in (self.log_probabilities, now))
            self.consistency.lerp_(-inconsistency(*sharpened), self.rate)
        self.log_probabilities, self.updates = now, self.updates + 1

    def state_dict(self) -> dict[str, Tensor]:
        updates = torch.tensor(self.updates)
        return {"consistency": self.consistency, "log_probabilities": self.log_probabilities, "updates": updates}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.consistency, self.log_probabilities = state["consistency"], state["log_probabilities"]
        self.updates = int(state["updates"])
