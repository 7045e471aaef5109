"""Trains for many epochs on 2 ranks, and follows each rank's memory, tensors and open files."""

import argparse
import gc

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn.models import GAT, GCN

import pyg_neutron as pn
from pyg_neutron.cli.models import build_model
from pyg_neutron.data.generators import communities

CASES = ["GCN", "GATv2", "task", "budget"]
COUNTS = ["tensors", "files", "threads"]


def sample():
    process, tensors = psutil.Process(), [x for x in gc.get_objects() if type(x) is torch.Tensor]
    counts = len(tensors), process.num_fds(), process.num_threads()
    return {"MiB": process.memory_info().rss / 2**20, **dict(zip(COUNTS, counts, strict=True))}


def follow(case, nodes, epochs, folder):
    """Five samples. An epoch trains and evaluates, and every tenth saves."""
    torch.manual_seed(0)
    budget = "32MiB" if case == "budget" else None
    data, plan = pn.FeatureSlicedData.from_data(communities(nodes), memory_budget=budget), None
    if case == "GCN":
        model = GCN(32, 32, 2, 5, dropout=0.5, norm="batch")
    elif case == "GATv2":
        model = GAT(32, 32, 2, 5, v2=True, heads=4, dropout=0.3)
    else:
        shape = argparse.Namespace(model="gcn", layers=2, hidden=32, dropout=0.5, decoupled=False)
        model = build_model(shape, 32, 5)
    if case == "task":
        rates = {"dense": 1e10, "memory": 1e10, "exchange": 1e9}
        plan = pn.make_plan(model, data, strategy="task", hardware=rates)
        data = plan.place(data)
    optimizer, samples = torch.optim.Adam(pn.parallelize(model, plan).parameters(), 0.01), []
    for epoch in range(1, epochs + 1):
        optimizer.zero_grad()
        out = model.train()(data.x, data.edge_index)
        F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
        with torch.no_grad():
            out = model.eval()(data.x, data.edge_index)
            (out.argmax(1) == data.y)[data.val_mask].float().mean().item()
        if epoch % min(10, epochs // 5) == 0:
            pn.save_checkpoint(folder / "checkpoint.pt", model, optimizer, epoch=epoch)
        if epoch % (epochs // 5) == 0:
            samples.append(sample())
    return samples


def assert_no_growth(first, last):
    assert last["files"] <= first["files"] and last["threads"] <= first["threads"]
    # gloo's two threads may each still hold the two tensors of their last collective.
    assert last["tensors"] <= first["tensors"] + 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", CASES)
def test_nothing_piles_up_in_ten_epochs(tmp_path, case):
    first, *_, last = follow(case, 100, 10, tmp_path)
    assert_no_growth(first, last)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_nothing_piles_up_in_500_epochs(tmp_path, case):
    def train():
        first, *_, last = follow(case, 5000, 500, tmp_path)
        assert_no_growth(first, last)
        assert last["MiB"] < first["MiB"] + 8, (first, last)

    pn.launch(train)
