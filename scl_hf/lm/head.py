"""The layer that reads a hint, between the backbone's last hidden state and its `lm_head`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from scl_hf.core import Hint, T, time_embedding

TIME_WIDTH = 128


def timed(hint: Hint, time_weight: Tensor) -> Tensor:
    """hint + time(t) - time(T), which is zero for "no hint"."""
    time = time_embedding(hint.t, TIME_WIDTH) - time_embedding(torch.full_like(hint.t, T), TIME_WIDTH)
    return hint.value.to(time_weight.dtype) + linear(time.to(time_weight.dtype), time_weight)


class DenoisingHead(nn.Module):
    """z + down(silu(gate_z(rms_norm(z)) + gate_h(hint)) * up(hint)). It has no biases, so it vanishes with its hint."""

    def __init__(self, width: int, hint_width: int) -> None:
        """Starts as the identity, with the same weights on every rank, and draws from no global generator."""
        super().__init__()
        generator = torch.Generator().manual_seed(0)

        def random(outputs: int, inputs: int) -> nn.Parameter:
            weight = torch.empty(outputs, inputs, dtype=torch.float32, device="cpu")
            return nn.Parameter(weight.normal_(std=(2 * inputs) ** -0.5, generator=generator))

        self.state = random(width, width)  # gate_z
        self.hint = random(2 * width, hint_width)  # gate_h above up
        self.time = random(hint_width, TIME_WIDTH)
        self.down = nn.Parameter(torch.zeros_like(self.state))

    def forward(self, state: Tensor, hint: Hint) -> Tensor:
        """state [..., d] -> [..., d], in float32 at least: half precision would round a small update away."""
        wide = state.to(torch.promote_types(state.dtype, torch.float32))
        if not (state.is_cpu and self.training and state.ndim == 2):  # an accelerator would wait for the tokens' number
            return wide + self._update(state, hint)
        hinted = ((hint.t != T) | hint.value.any(-1)).nonzero()[:, 0]
        update = self._update(state.index_select(0, hinted), Hint(hint.value[hinted], hint.t[hinted]))
        return wide.index_add(0, hinted, update.to(wide.dtype))

    def _update(self, state: Tensor, hint: Hint) -> Tensor:
        gate, up = linear(timed(hint, self.time), self.hint).chunk(2, dim=-1)
        gate = gate + linear(rms_norm(state.to(self.state.dtype), state.shape[-1:], eps=1e-6), self.state)
        return linear(silu(gate) * up, self.down)
