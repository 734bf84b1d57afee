"""The layer that reads a hint, between the backbone's last layer and its final norm."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm
from transformers import initialization
from transformers.activations import ACT2FN

from scl_hf.core import Hint, T, time_embedding
from scl_hf.lm.config import SCLConfig

TIME_WIDTH = 128


class DenoisingHead(nn.Module):
    """r + down(act(gate(u)) * up(u)), where u = concat(rms_norm(r), hint + time(t) - time(T)).

    The weights are bare parameters, so `all-linear` LoRA and 4-bit loading pass them by.
    """

    def __init__(self, config: SCLConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.epsilon = config.norm_epsilon
        self.activation = ACT2FN[config.activation]
        self.state = nn.Parameter(torch.empty(2 * width, width))  # gate above up, for the first half of u
        self.hint = nn.Parameter(torch.empty(2 * width, width))  # the same for the second half
        self.time = nn.Parameter(torch.empty(width, TIME_WIDTH))
        self.down = nn.Parameter(torch.empty(width, width))

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Start as the identity. These initialisers skip a weight that came from a checkpoint."""
        for weight in (self.state, self.hint, self.time):
            initialization.normal_(weight, std=(2 * weight.shape[1]) ** -0.5, generator=generator)
        initialization.zeros_(self.down)

    def forward(self, state: Tensor, hint: Hint | None = None) -> Tensor:
        """state [..., d] -> [..., d]. No hint equals a zero hint at t = T."""
        dtype = self.down.dtype
        gate_and_up = linear(rms_norm(state.to(dtype), state.shape[-1:], eps=self.epsilon), self.state)
        if hint is not None:
            time = time_embedding(hint.t, TIME_WIDTH) - time_embedding(torch.full_like(hint.t, T), TIME_WIDTH)
            gate_and_up = gate_and_up + linear(hint.value.to(dtype) + linear(time.to(dtype), self.time), self.hint)
        gate, up = gate_and_up.chunk(2, dim=-1)
        return state + linear(self.activation(gate) * up, self.down)
