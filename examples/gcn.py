"""Trains a 2-layer GCN. An ordinary PyG script, but for the three marked lines.

python examples/gcn.py
torchrun --nproc-per-node 2 examples/gcn.py --root data/Planetoid --dataset Cora
"""

import argparse
import os
import statistics

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import NormalizeFeatures
from torch_geometric.utils import to_undirected

import pyg_neutron as pn  # 1


class GCN(torch.nn.Module):
    def __init__(self, in_channels, hidden_channels, out_channels):
        super().__init__()
        self.conv1 = GCNConv(in_channels, hidden_channels)
        self.conv2 = GCNConv(hidden_channels, out_channels)

    def forward(self, x, edge_index):
        x = F.dropout(x, 0.5, self.training)
        x = self.conv1(x, edge_index).relu()
        x = F.dropout(x, 0.5, self.training)
        return self.conv2(x, edge_index)


def generated(nodes=5000, classes=5, features=32, degree=10):
    """Noisy features, and edges that mostly stay within a class: the graph is what helps."""
    torch.manual_seed(0)
    y = torch.arange(nodes) % classes
    source, other = torch.randint(nodes, (2, nodes * degree // 2))
    target = torch.where(torch.rand(len(source)) < 0.7, other - y[other] + y[source], other)
    part = torch.rand(nodes)
    return Data(
        x=0.2 * torch.randn(classes, features)[y] + torch.randn(nodes, features),
        y=y,
        edge_index=to_undirected(torch.stack([source, target])),
        train_mask=part < 0.1,
        val_mask=(part >= 0.1) & (part < 0.3),
        test_mask=part >= 0.3,
    )


def run(data, args):
    """Returns the test accuracy at the epoch with the lowest validation loss."""
    model = GCN(data.num_features, args.hidden, int(data.y.max()) + 1).to(args.device)
    model = pn.parallelize(model)  # 3
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    history = []
    for epoch in range(1, args.epochs + 1):
        model.train()
        optimizer.zero_grad()
        out = model(data.x, data.edge_index)
        loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
        loss.backward()
        optimizer.step()

        model.eval()
        with torch.no_grad():
            out = model(data.x, data.edge_index)
        validation = F.cross_entropy(out[data.val_mask], data.y[data.val_mask]).item()
        accuracy = (out.argmax(1) == data.y)[data.test_mask].float().mean().item()
        history.append((validation, accuracy))
        if epoch % 50 == 0:
            log(f"Epoch {epoch}: loss {loss.item():.4f}, validation loss {validation:.4f}")
    return min(history)[1]


def log(text):
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description="Trains a 2-layer GCN.")
    parser.add_argument("--root", help="a Planetoid folder (default: a generated graph)")
    parser.add_argument("--dataset", default="Cora", choices=["Cora", "CiteSeer", "PubMed"])
    parser.add_argument("--hidden", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--runs", type=int, default=1, help="how many seeds to train with")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    data = None
    if os.environ.get("RANK", "0") == "0":  # Planetoid writes to its folder, so one rank reads it.
        data = (
            NormalizeFeatures()(Planetoid(args.root, args.dataset)[0]) if args.root else generated()
        )
    data = pn.FeatureSlicedData.from_data(data, src=0).to(args.device)  # 2

    accuracies = []
    for seed in range(args.runs):
        torch.manual_seed(seed)
        accuracies.append(run(data, args))
        log(f"Seed {seed}: test accuracy {accuracies[-1]:.2%}")
    log(f"Mean test accuracy: {statistics.mean(accuracies):.2%}")


if __name__ == "__main__":
    main()
