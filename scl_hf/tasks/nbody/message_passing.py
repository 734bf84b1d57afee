"""The paper's networks (A.3.2). They share Eq. 8 and differ in how a particle takes in its messages."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from scl_hf.core import Hint, time_embedding
from scl_hf.tasks.nbody.config import NBodyConfig
from scl_hf.tasks.nbody.particles import Particles

HEADS = 4


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, outputs))


class Graph(NamedTuple):
    nodes: Tensor  # [systems, n, width / 2]
    attributes: Tensor  # [systems, n, n, 1]: c_i c_j
    linked: Tensor  # [systems, n, n, 1]: 1 for two different particles, else 0


class Messages(nn.Module):
    """m_ij of Eq. 8. The first layer is linear in h_i and h_j, so it runs once a particle, not once a pair."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.ends = nn.Linear(width, 2 * width)
        self.attribute = nn.Linear(1, width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, h: Tensor, graph: Graph) -> Tensor:
        receiver, sender = self.ends(h).chunk(2, dim=-1)
        return silu(self.output(silu(receiver[:, :, None] + sender[:, None] + self.attribute(graph.attributes))))


class GCNLayer(nn.Module):
    """Eq. 9 and 10, with the residual connection of Satorras et al."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.messages, self.update = Messages(width), mlp(2 * width, width, width)

    def gather(self, messages: Tensor, linked: Tensor) -> Tensor:
        return (messages * linked).sum(2)

    def forward(self, h: Tensor, graph: Graph) -> Tensor:
        change: Tensor = self.update(torch.cat([h, self.gather(self.messages(h, graph), graph.linked)], dim=-1))
        return h + change


class GATLayer(GCNLayer):
    """Each head weighs the neighbours' messages by a softmax."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.attention = nn.Linear(width, HEADS, bias=False)

    def gather(self, messages: Tensor, linked: Tensor) -> Tensor:
        weights: Tensor = (self.attention(messages) - 1e4 * (1 - linked)).softmax(2) * linked
        return (messages.unflatten(-1, (HEADS, -1)) * weights[..., None]).sum(2).flatten(2)


class GGNNLayer(nn.Module):
    """A gated recurrent unit takes in the sum of the messages."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.messages, self.update = Messages(width), nn.GRUCell(width, width)

    def forward(self, h: Tensor, graph: Graph) -> Tensor:
        received = (self.messages(h, graph) * graph.linked).sum(2)
        updated: Tensor = self.update(received.flatten(0, 1), h.flatten(0, 1))
        return updated.view_as(h)


LAYERS = {"gcn": GCNLayer, "gat": GATLayer, "ggnn": GGNNLayer}


class MessagePassing(nn.Module):
    """The hint enters before the first layer, so every layer runs once for each hint."""

    def __init__(self, config: NBodyConfig) -> None:
        super().__init__()
        self.width = width = config.hidden_size
        self.state, self.hint = nn.Linear(6, width // 2), nn.Linear(3, width // 2)
        self.time = mlp(width, width, config.num_layers * width)  # phi_t of every layer
        self.layers = nn.ModuleList(LAYERS[config.network](width) for _ in range(config.num_layers))
        self.output = mlp(width, width, 3)

    def encode(self, particles: Particles) -> Graph:
        positions, velocities, charges, mask = particles
        linked = mask[:, :, None] & mask[:, None] & ~torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
        nodes = self.state(torch.cat([positions, velocities], dim=-1))
        return Graph(nodes, (charges[:, :, None] * charges[:, None])[..., None], linked[..., None].to(nodes.dtype))

    def denoise(self, graph: Graph, hint: Hint | None) -> Tensor:
        value = graph.nodes.new_zeros(*graph.nodes.shape[:2], 3) if hint is None else hint.value
        h = torch.cat([graph.nodes, self.hint(value)], dim=-1)
        if hint is not None:
            times = self.time(time_embedding(hint.t, self.width).to(h.dtype))[:, None].split(self.width, dim=-1)
        for index, layer in enumerate(self.layers):
            h = layer(h, graph) if hint is None else layer(h, graph) + times[index]  # Eq. 12
        positions: Tensor = self.output(h)
        return positions
