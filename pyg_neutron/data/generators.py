"""Generated graphs, for trying things out without a download."""

import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

DEGREE = 10  # The mean, before repeated edges are merged.


def communities(nodes: int = 5000, classes: int = 5, features: int = 32) -> Data:
    """Noisy features, and edges that mostly stay within a class: the graph is what helps."""
    source = torch.Generator().manual_seed(0)
    y = torch.arange(nodes) % classes
    first, other = torch.randint(nodes, (2, nodes * DEGREE // 2), generator=source)
    within = (other - y[other] + y[first]).clamp(max=nodes - 1)
    second = torch.where(torch.rand(len(first), generator=source) < 0.7, within, other)
    centres = torch.randn(classes, features, generator=source)
    part = torch.rand(nodes, generator=source)
    return Data(
        x=0.2 * centres[y] + torch.randn(nodes, features, generator=source),
        y=y,
        edge_index=to_undirected(torch.stack([first, second]), num_nodes=nodes),
        train_mask=part < 0.1,
        val_mask=(part >= 0.1) & (part < 0.3),
        test_mask=part >= 0.3,
    )
