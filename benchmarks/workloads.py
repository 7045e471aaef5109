"""The graphs and models that the benchmarks train."""

import os
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Shape(NamedTuple):
    nodes: int
    edges: int  # Directed, before repeats and loops are removed.
    widths: tuple[int, int, int]


SHAPES = {
    "reddit-like": Shape(233_000, 11_450_000, (602, 256, 41)),
    "products-like": Shape(612_000, 15_430_000, (100, 64, 47)),
    "arxiv-like": Shape(169_000, 2_310_000, (128, 64, 40)),
    "tiny": Shape(2_000, 20_000, (16, 8, 4)),
}


def generate(shape):
    """Power-law degrees, no locality in the numbering, edges both ways."""
    torch.manual_seed(0)
    nodes = shape.nodes
    ends = (nodes * torch.rand(2, shape.edges // 2, dtype=torch.float64) ** 2.2).long()
    a, b = torch.randperm(nodes)[ends[:, ends[0] != ends[1]]]
    keys = torch.cat([a * nodes + b, b * nodes + a]).unique()
    return {
        "edge_index": torch.stack([keys // nodes, keys % nodes]),
        "x": torch.randn(nodes, shape.widths[0]),
        "y": torch.randint(shape.widths[-1], (nodes,)),
        "mask": torch.rand(nodes) < 0.66,
    }


def store(name, folder):
    """Inputs are made once and loaded by each trial, which thus starts with a clean heap."""
    path = os.path.join(folder, f"{name}.pt")
    if not os.path.exists(path):
        torch.save(generate(SHAPES[name]), path)
    return path


class Stack(torch.nn.Module):
    """Layer, ReLU, layer, and so on. `call(layer, x, graph)` hides a library's argument order."""

    def __init__(self, make_layer, widths, dropout, call):
        super().__init__()
        last = len(widths) - 2
        layers = [make_layer(*pair, at == last) for at, pair in enumerate(pairwise(widths))]
        self.layers, self.dropout, self.call = torch.nn.ModuleList(layers), dropout, call

    def forward(self, x, graph):
        for at, layer in enumerate(self.layers):
            x = x.relu() if at else x
            x = F.dropout(x, self.dropout) if self.dropout else x
            x = self.call(layer, x, graph)
        return x
