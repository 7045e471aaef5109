"""Test accuracy on real graphs, of the two options that change a model's result."""

import statistics
from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch_geometric import datasets
from torch_geometric.nn import GATv2Conv, GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.transforms import RandomNodeSplit

import pyg_neutron as pn
from pyg_neutron.cli.metrics import roc_auc
from pyg_neutron.data.placing import place
from pyg_neutron.distributed.placement import Placement
from pyg_neutron.engine.schedule import Schedule
from pyg_neutron.tensor import layout_of

from harness import Job, Suite, table

LOADERS = {
    "Cora": datasets.Planetoid,
    "CiteSeer": datasets.Planetoid,
    "Photo": datasets.Amazon,
    "CS": datasets.Coauthor,
    "Tolokers": datasets.HeterophilousGraphDataset,
}
HIDDEN, EPOCHS, SEEDS = 64, 150, 5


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
    return roc_auc(out[:, 1:] - out[:, :1], y[:, None])


def fit(model, data, masks, decay, weights=lambda: None):
    """The test score in percent, at the best validation score. Training calls `weights`."""
    optimizer, history = torch.optim.Adam(model.parameters(), 0.01, weight_decay=decay), []
    for epoch in range(1, EPOCHS + 1):
        optimizer.zero_grad()
        out = model.train()(data.x, data.edge_index, weights())
        F.cross_entropy(out[masks[0]], data.y[masks[0]]).backward()
        optimizer.step()
        if epoch % 5 == 0:
            with torch.no_grad():
                out = model.eval()(data.x, data.edge_index, data.edge_weight)
            history.append([score(out[mask], data.y[mask]) for mask in masks[1:]])
    return 100 * max(history, key=lambda scores: scores[0])[1]


def train_decoupled(name, data, kind, reorder, seed):
    torch.manual_seed(seed)
    masks = split(name, data, seed)
    dropout, decay = (0.0, 0.0) if name == "Tolokers" else (0.5, 5e-4)
    if kind == "GCN":
        first, last = GCNConv(data.num_features, HIDDEN), GCNConv(HIDDEN, classes(data))
    else:
        options = {"dropout": dropout, "share_weights": True}
        first = GATv2Conv(data.num_features, HIDDEN // 4, heads=4, **options)
        last = GATv2Conv(HIDDEN, classes(data), **options)
    between = (torch.nn.ReLU(), torch.nn.Dropout(dropout))
    return fit(pn.DecoupledSequential(first, *between, last, reorder=reorder), data, masks, decay)


def decoupling(root):
    rows = []
    for name, loader in LOADERS.items():
        data = loader(root, name)[0]
        if name == "Tolokers":
            data.x = (data.x - data.x.mean(0)) / data.x.std(0)
        elif name != "Photo":  # Bags of words, whose dense product would take most of the time.
            data.x = F.normalize(data.x, p=1).to_sparse_csr()
        rows.append([name])
        for kind, reorder in [(kind, x) for kind in ("GCN", "GATv2") for x in (False, True)]:
            scores = [train_decoupled(name, data, kind, reorder, seed) for seed in range(SEEDS)]
            rows[-1].append(f"{statistics.mean(scores):.1f} ± {statistics.pstdev(scores):.1f}")
    head = "Graph | GCN, layered | GCN, decoupled | GATv2, layered | GATv2, decoupled"
    return {"table": table(head, rows)}


def train_approximately(name, whole, subgraphs, seed):
    """One process drops the edges that two ranks would, from the same random draws."""
    torch.manual_seed(seed)
    masks, data = split(name, whole, seed), place(whole, None)
    placement = Placement(2, 1, num_chunks=1, approximate_subgraphs=subgraphs)

    def thinned():
        if subgraphs is None:
            return data.edge_weight
        schedule = Schedule.of(replace(layout_of(data.x), placement=placement), training=True)
        source, target = schedule.chunk_of_nodes()[data.edge_index]
        return data.edge_weight * (source <= target)

    widths = (whole.num_features, HIDDEN, classes(whole))
    first, last = (GCNConv(*pair, normalize=False) for pair in pairwise(widths))
    between = (torch.nn.ReLU(), torch.nn.Dropout(0.5))
    model = pn.parallelize(pn.DecoupledSequential(first, *between, last, reorder=False))
    first.propagator = pn.ChunkedPropagator(reuse=False)
    return fit(model, data, masks, 5e-4, thinned)


def approximation(root):
    rows = []
    for name in ("Cora", "Photo"):
        data = LOADERS[name](root, name)[0]
        data.x = F.normalize(data.x, p=1) if name == "Cora" else data.x
        data.edge_index, data.edge_weight = gcn_norm(data.edge_index, None, data.num_nodes)
        exact, *others = (
            statistics.mean(train_approximately(name, data, count, seed) for seed in range(SEEDS))
            for count in (None, 2, 4, 6)
        )
        rows.append([name, *(f"{other - exact:+.1f}" for other in others)])
    return {"table": table("Graph | 2 subgraphs | 4 subgraphs | 6 subgraphs", rows)}


SUITES = {
    "decoupling": Suite("", lambda x: [Job(("decoupling",), decoupling, (x.root,))], False),
    "approximation": Suite("", lambda x: [Job(("subgraphs",), approximation, (x.root,))], False),
}
