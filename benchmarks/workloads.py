"""The graphs and models that the benchmarks train."""

import math
import os
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter


class Shape(NamedTuple):
    nodes: int
    edges: int  # Directed, before repeats and loops are removed.
    widths: tuple[int, int, int]
    community: int = 0  # Nodes in each. Without communities, degrees follow a power law.
    inside: float = 0.0  # For `planted`: the share of draws that stay within a community.
    skew: float = 0.0  # For `planted`: node `k` of a random order has the weight `k ** -skew`.
    is_shuffled: bool = False  # For `grid`: whether the ids are in a random order.


SHAPES = {
    "reddit-like": Shape(233_000, 11_450_000, (602, 256, 41)),
    "products-like": Shape(612_000, 15_430_000, (100, 64, 47)),
    "arxiv-like": Shape(169_000, 2_310_000, (128, 64, 40)),
    "communities": Shape(169_000, 4_260_000, (100, 64, 47), community=1000),
    "full Reddit": Shape(233_000, 117_600_000, (602, 256, 41)),
    "Cora-like": Shape(2_708, 10_700, (1433, 16, 7)),
    "grid": Shape(10_000, 0, (64, 64, 8)),
    "mesh": Shape(250_000, 0, (64, 64, 8), is_shuffled=True),
    "small mesh": Shape(40_000, 0, (64, 64, 8)),
    "tiny": Shape(2_000, 20_000, (16, 8, 4)),
}
# The sizes of the real graphs, and about their largest degrees.
FULL_SHAPES = {
    "Reddit": Shape(232_965, 114_600_000, (602, 256, 41), 5_700, 0.76, 0.335),
    "products": Shape(2_449_029, 123_700_000, (100, 64, 47), 10_000, 0.81, 0.43),
    "arxiv": Shape(169_343, 2_315_000, (128, 256, 40), 4_200, 0.65, 0.64),
    "Cora": Shape(2_708, 10_556, (1433, 16, 7), 390, 0.81, 0.5),
}


def generate(shape, device="cpu"):
    """Edges go both ways, and are sorted."""
    torch.manual_seed(0)
    nodes = shape.nodes
    with torch.device(device):
        keys = (planted if shape.skew else scattered if shape.edges else grid)(shape)
        return {
            "edge_index": torch.stack([keys // nodes, keys % nodes]),
            "x": torch.randn(nodes, shape.widths[0]),
            "y": torch.randint(shape.widths[-1], (nodes,)),
            "mask": torch.rand(nodes) < 0.66,
        }


def planted(shape):
    """An edge draws one end by weight, and the other by weight from its community or from all."""
    nodes, size, wanted = shape.nodes, shape.community, shape.edges // 2
    weights = (torch.randperm(nodes) + 1).double().pow(-shape.skew)
    below, ids = F.pad(weights.cumsum(0), (1, 0)), torch.randperm(nodes)

    def draw(low, high, count):
        at = low + (high - low) * torch.rand(count, dtype=torch.float64)
        return torch.searchsorted(below, at, right=True).sub_(1).clamp_(max=nodes - 1)

    pairs = torch.empty(0, dtype=torch.int64)
    while len(pairs) < wanted:  # Repeats and loops are drawn again.
        count = wanted - len(pairs) + wanted // 100
        first, inside = draw(0.0, below[-1], count), torch.rand(count) < shape.inside
        start = first // size * size
        stop = (start + size).clamp_(max=nodes).where(inside, nodes)
        a, b = ids[first], ids[draw(below[start * inside], below[stop], count)]
        pairs = torch.cat([pairs, (a.minimum(b) * nodes + a.maximum(b))[a != b]]).unique()
    pairs = pairs[torch.randperm(len(pairs))[:wanted]]
    return torch.cat([pairs, pairs % nodes * nodes + pairs // nodes]).sort().values


def grid(shape):
    """A square, in which each node has its 8 neighbours."""
    side = math.isqrt(shape.nodes)
    ids = (torch.randperm if shape.is_shuffled else torch.arange)(shape.nodes)
    ids = F.pad(ids.view(side, side), (1, 1, 1, 1), value=-1)
    around = ids.unfold(0, 3, 1).unfold(1, 3, 1).reshape(-1, 9)
    own = around[:, 4:5]
    return (own * shape.nodes + around)[(around >= 0) & (around != own)].sort().values


def scattered(shape):
    """The numbering has no locality."""
    nodes = shape.nodes
    ends = torch.rand(2, shape.edges // 2, dtype=torch.float64)
    ends = (ends if shape.community else ends.pow_(2.2)).mul_(nodes).long()
    if size := shape.community:  # Nine edges in ten stay within one.
        within = ends[0] // size * size + ends[1] % size
        ends[1] = torch.where(torch.rand(len(within)) < 0.9, within, ends[1])
    a, b = torch.randperm(nodes)[ends[:, ends[0] != ends[1]]]
    keys = torch.cat([a * nodes + b, b * nodes + a])
    keys.numpy().sort()  # Several times faster than torch's, and in place.
    return keys.unique_consecutive()


def store(name, folder):
    """Inputs are made once and loaded by each trial, which thus starts with a clean heap."""
    path = os.path.join(folder, f"{name}.pt")
    if not os.path.exists(path):
        torch.save(generate(SHAPES[name]), path)
    return path


def partition(path, parts):
    """METIS's part for each node of a stored graph. It is made once."""
    found = f"{path}.metis{parts}"
    if not os.path.exists(found):
        from torch_geometric.data import Data

        from pyg_neutron.data.partitions import by_metis

        torch.save(by_metis(Data(**torch.load(path, mmap=True)), parts)[None], found)
    return torch.load(found)


class Stack(torch.nn.Module):
    """Layer, ReLU, layer, and so on. `call(layer, x, graph)` hides a library's argument order.

    Dropout precedes each layer. With a `norm`, both follow each layer but the last, and where the
    layer keeps the width, `residual` adds its input.
    """

    def __init__(self, make_layer, widths, dropout, call, norm=None, residual=False):
        super().__init__()
        last = len(widths) - 2
        layers = [make_layer(*pair, at == last) for at, pair in enumerate(pairwise(widths))]
        self.layers, self.dropout, self.call = torch.nn.ModuleList(layers), dropout, call
        self.norms = torch.nn.ModuleList(map(norm, widths[1:-1]) if norm else ())
        self.residual = residual

    def forward(self, x, graph):
        x = x if self.norms else self.dropped(x)
        *hidden, last = self.layers
        for at, layer in enumerate(hidden):
            before = x if self.residual else None
            x = self.call(layer, x, graph)
            x = self.norms[at](x) if self.norms else x
            x = x.relu()
            x = self.dropped(x)
            x = x + before if before is not None and before.shape == x.shape else x
        return self.call(last, x, graph)

    def dropped(self, x):
        return F.dropout(x, self.dropout) if self.dropout else x


def mlp(inputs, hidden, outputs):
    linear = torch.nn.Linear
    return torch.nn.Sequential(linear(inputs, hidden), torch.nn.ReLU(), linear(hidden, outputs))


class Kernelised(MessagePassing):
    """A layer of one's own. A Gaussian of the distance between two ends weighs their difference."""

    def __init__(self, inputs, outputs):
        super().__init__("mean")
        self.lin = torch.nn.Linear(inputs, outputs)
        self.scale = torch.nn.Parameter(torch.full((outputs,), 1 / outputs))

    def forward(self, x, edge_index):
        x = self.lin(x)
        return x + self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        difference = x_j - x_i
        weight = torch.exp(-(self.scale * difference.square()).sum(-1, keepdim=True))
        return weight * torch.tanh(difference)


class MeshGraphNet(torch.nn.Module):
    """A block for each layer. It indexes and scatters by hand, and has a state on edges."""

    def __init__(self, widths):
        super().__init__()
        features, width, *_, classes = widths

        def normed(inputs):
            return torch.nn.Sequential(mlp(inputs, width, width), torch.nn.LayerNorm(width))

        self.node_encoder, self.edge_encoder = normed(features), normed(3)
        self.on_edges = torch.nn.ModuleList(normed(3 * width) for _ in widths[1:])
        self.on_nodes = torch.nn.ModuleList(normed(2 * width) for _ in widths[1:])
        self.decoder = mlp(width, width, classes)

    def forward(self, x, edge_index):
        (source, target), pos = edge_index, x[:, :3]
        x, state = self.node_encoder(x), self.edge_encoder(pos[source] - pos[target])
        for on_edges, on_nodes in zip(self.on_edges, self.on_nodes, strict=True):
            state = state + on_edges(torch.cat([x[source], x[target], state], 1))
            x = x + on_nodes(torch.cat([x, scatter(state, target, dim_size=len(x))], 1))
        return self.decoder(x)
