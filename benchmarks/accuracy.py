"""Test accuracy of 2-layer models, layered beside decoupled, on real graphs."""

import argparse
import statistics

import torch
import torch.nn.functional as F
from torch_geometric import datasets
from torch_geometric.nn import GATv2Conv, GCNConv
from torch_geometric.transforms import RandomNodeSplit

import pyg_neutron as pn

LOADERS = {
    "Cora": datasets.Planetoid,
    "CiteSeer": datasets.Planetoid,
    "Photo": datasets.Amazon,
    "CS": datasets.Coauthor,
    "Tolokers": datasets.HeterophilousGraphDataset,
}
HIDDEN, EPOCHS = 64, 150


def split(name, data, seed):
    """Planetoid's public split, Tolokers' split number `seed`, or 20 training nodes a class."""
    if name == "Tolokers":
        return [data[f"{part}_mask"][:, seed] for part in ("train", "val", "test")]
    if "train_mask" not in data:
        data = RandomNodeSplit("test_rest", num_train_per_class=20, num_val=30 * classes(data))(
            data
        )
    return data.train_mask, data.val_mask, data.test_mask


def classes(data):
    return int(data.y.max()) + 1


def score(out, y):
    """Accuracy, or the area under the ROC curve for two classes."""
    if out.size(1) > 2:
        return (out.argmax(1) == y).float().mean().item()
    margin = out[:, 1] - out[:, 0]
    negative, positive = margin[y == 0].sort().values, margin[y == 1]
    below = sum(torch.searchsorted(negative, positive, right=right) for right in (False, True))
    return below.float().mean().item() / (2 * len(negative))


def train(name, data, kind, reorder, seed):
    """The test score at the best validation score."""
    torch.manual_seed(seed)
    train_mask, val_mask, test_mask = split(name, data, seed)
    dropout, decay = (0.0, 0.0) if name == "Tolokers" else (0.5, 5e-4)
    if kind == "GCN":
        first, last = GCNConv(data.num_features, HIDDEN), GCNConv(HIDDEN, classes(data))
    else:
        first = GATv2Conv(
            data.num_features, HIDDEN // 4, heads=4, dropout=dropout, share_weights=True
        )
        last = GATv2Conv(HIDDEN, classes(data), dropout=dropout, share_weights=True)
    between = (torch.nn.ReLU(), torch.nn.Dropout(dropout))
    model = pn.DecoupledSequential(first, *between, last, reorder=reorder)
    optimizer, history = torch.optim.Adam(model.parameters(), 0.01, weight_decay=decay), []
    for epoch in range(1, EPOCHS + 1):
        optimizer.zero_grad()
        out = model.train()(data.x, data.edge_index)
        F.cross_entropy(out[train_mask], data.y[train_mask]).backward()
        optimizer.step()
        if epoch % 5 == 0:
            with torch.no_grad():
                out = model.eval()(data.x, data.edge_index)
            history.append([score(out[mask], data.y[mask]) for mask in (val_mask, test_mask)])
    return max(history, key=lambda scores: scores[0])[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the folder of PyG's datasets")
    parser.add_argument("--datasets", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print("| Graph | GCN, layered | GCN, decoupled | GATv2, layered | GATv2, decoupled |")
    print("| --- " * 5 + "|")
    for name in args.datasets:
        data, cells = LOADERS[name](args.root, name)[0], [name]
        if name == "Tolokers":
            data.x = (data.x - data.x.mean(0)) / data.x.std(0)
        elif name != "Photo":  # Bags of words, whose dense product would take most of the time.
            data.x = F.normalize(data.x, p=1).to_sparse_csr()
        for kind in ("GCN", "GATv2"):
            for reorder in (False, True):
                scores = [
                    100 * train(name, data, kind, reorder, seed) for seed in range(args.seeds)
                ]
                cells.append(f"{statistics.mean(scores):.1f} ± {statistics.pstdev(scores):.1f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
