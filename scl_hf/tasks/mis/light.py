"""A network with features for nodes only, so that an edge costs one addition a channel."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from scl_hf.core import CategoricalNoise, Hint
from scl_hf.tasks.mis.batch import GraphBatch
from scl_hf.tasks.mis.config import IndependentSetConfig

CONTEXT = 5  # two numbers from the degrees, and three from the hint
LARGEST_EXPONENT = 15.0


class LightLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.message = nn.Linear(width, width // 2)
        self.hidden = nn.Linear(width + width // 2 + CONTEXT, 2 * width)
        self.output = nn.Linear(2 * width, width)

    def forward(self, h: Tensor, context: Tensor, graphs: GraphBatch) -> Tensor:
        own = h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        # A log-sum-exp: it can count a node's rivals or pick out the strongest, and grows slowly with the degree.
        sent = (2 * self.message(own).to(h.dtype) - 4).clamp(max=LARGEST_EXPONENT).exp()
        received = (graphs.neighbour_sum(sent) + 0.01).log() / 2
        change: Tensor = self.output(self.hidden(torch.cat([own, received, context], dim=-1)).relu())
        return h + change


class Light(nn.Module):
    """Every layer sees the hint, as the log-odds that it gives for the node's being in the set."""

    def __init__(self, config: IndependentSetConfig) -> None:
        super().__init__()
        self.config = config
        self.input, self.output = nn.Linear(CONTEXT, config.hidden_size), nn.Linear(config.hidden_size, 1)
        self.layers = nn.ModuleList(LightLayer(config.hidden_size) for _ in range(config.num_layers))

    def forward(self, graphs: GraphBatch, hint: Hint | None) -> Tensor:
        context = pad(graphs.degree_features, (0, 3))
        if hint is not None:
            kept = CategoricalNoise(2, schedule=self.config.noise_schedule).alpha_bar(hint.t)[graphs.graph_of]
            bit = hint.value[graphs.mask]
            context[:, 2:] = torch.stack([(4 * bit - 2) * (0.99 * kept).atanh(), 2 * kept - 1, bit], dim=1)
        context = context.to(self.input.weight.dtype)
        h = self.input(context).to(context.dtype)
        for layer in self.layers:
            for _ in range(self.config.layer_repeats):
                h = layer(h, context, graphs)
        logits: Tensor = self.output(h)[:, 0] - 2  # few nodes are in the set
        return logits
