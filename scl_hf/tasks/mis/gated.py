"""The paper's gated graph convolution (Eq. 14 to 21), which keeps features for each direction of each edge."""

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from scl_hf.core import Hint, time_embedding
from scl_hf.tasks.mis.batch import GraphBatch
from scl_hf.tasks.mis.config import IndependentSetConfig


class Norm(nn.BatchNorm1d):
    """Uses its running statistics for a batch that has none, as with a graph without edges."""

    def forward(self, values: Tensor) -> Tensor:
        if len(values) > 1:
            return super().forward(values)
        return batch_norm(values, self.running_mean, self.running_var, self.weight, self.bias)


class GatedLayer(nn.Module):
    def __init__(self, width: int, *, last: bool) -> None:
        super().__init__()
        self.nodes, self.node_norm = nn.Linear(width, (2 if last else 4) * width), Norm(width)  # W1, W2, W4, W5
        self.time = nn.Linear(width, width)  # W6
        if not last:  # whose edges nothing would read
            self.edge, self.edge_norm = nn.Linear(width, width, bias=False), Norm(width)  # W3

    def forward(self, x: Tensor, e: Tensor, time: Tensor | None, graphs: GraphBatch) -> tuple[Tensor, Tensor]:
        i, j = graphs.owners.long(), graphs.neighbours.long()
        own, sent, *ends = self.nodes(x).to(x.dtype).split(x.shape[1], dim=1)
        gates, zeros = e.sigmoid(), torch.zeros_like(x)
        received = zeros.index_add(0, i, gates * sent.index_select(0, j)) / (zeros.index_add(0, i, gates) + 1e-6)
        x = x + self.node_norm(own + received).relu()  # Eq. 17 and 19
        if time is not None:
            x = x + self.time(time.relu())[graphs.graph_of]  # Eq. 20
        if ends:
            e = e + self.edge_norm(self.edge(e) + ends[0].index_select(0, i) + ends[1].index_select(0, j)).relu()
        return x, e


class Gated(nn.Module):
    def __init__(self, config: IndependentSetConfig) -> None:
        super().__init__()
        self.width, count = config.hidden_size, config.num_layers
        width = self.width
        self.degrees, self.hint = nn.Linear(2, width), nn.Embedding(2, width)
        self.time = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))  # Eq. 16
        self.layers = nn.ModuleList(GatedLayer(width, last=index == count - 1) for index in range(count))
        # Eq. 21, with the norm before the last projection: over two classes it would leave only a sign.
        self.output = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.LayerNorm(width), nn.Linear(width, 1))

    def forward(self, graphs: GraphBatch, hint: Hint | None) -> Tensor:
        dtype, time = self.degrees.weight.dtype, None
        x = self.degrees(graphs.degree_features.to(dtype)).to(dtype)
        if hint is not None:
            x, time = x + self.hint(hint.value[graphs.mask]), self.time(time_embedding(hint.t, self.width).to(dtype))
        e = x.new_zeros(len(graphs.neighbours), self.width)
        for layer in self.layers:
            x, e = layer(x, e, time, graphs)
        logits: Tensor = self.output(x)[:, 0] - 2  # few nodes are in the set
        return logits
