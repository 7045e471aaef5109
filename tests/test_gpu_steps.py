"""What a warm step asks of a GPU, counted on a stand-in for one."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, GraphSAGE

import pyg_neutron as pn
from pyg_neutron.engine import reuse
from pyg_neutron.kernels import digest
from pyg_neutron.kernels.cuda import segments

from support import assert_same, needs_stand_in

MODELS = {
    "GCN": lambda: GCN(8, 8, 3, 4, dropout=0.5),
    "SAGE, max": lambda: GraphSAGE(8, 8, 3, 4, aggr="max"),
    "GATv2": lambda: GAT(8, 8, 3, 4, v2=True, heads=2, dropout=0.5),
}


def graph(nodes, place):
    index = torch.randint(nodes, (2, 8 * nodes))
    index[:, :nodes] *= torch.tensor([[1], [0]])  # A hub in each direction.
    index[:, -nodes:] *= torch.tensor([[0], [1]])
    x, y = torch.randn(nodes, 8), torch.randint(4, (nodes,))
    return Data(x, index, y=y, train_mask=torch.arange(nodes) % 3 > 0).to(place)


def step(model, data):
    out = model(data.x, data.edge_index)
    F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    return out


def counts_and_edits():
    import device

    place, found = device.install(), {}
    digest.COPIED, reuse.SMALL, segments.segment_limit = 64, 1, lambda entries: 16

    def counted(model, data):
        for _ in range(3):
            device.waits.clear(), device.launches.clear()
            step(model.to(place), data)
        return len(device.waits), len(device.launches)

    for name, make in MODELS.items():
        found[name, "PyG"] = counted(make(), graph(100, place))
        for nodes in (100, 3000):
            with device.triton_kernels(), mock.patch.object(digest, "BLOCK", 1 << 10):
                data = pn.FeatureSlicedData.from_data(graph(nodes, place))
                found[name, nodes] = counted(pn.parallelize(make()), data)

    whole, reference = graph(100, "cpu"), GCN(8, 8, 2, 4)
    data = pn.FeatureSlicedData.from_data(whole.clone(), device=place)
    model = pn.parallelize(copy.deepcopy(reference).to(place))
    edits = [lambda data: None, lambda data: data.x.data[5:6].mul_(3)]
    edits += [lambda data: data.edge_index.data[0, 9:10].fill_(1)]
    edits += [lambda data: data.train_mask.data[:9].fill_(False)]
    for edit in edits:
        edit(whole), edit(data)
        model.zero_grad(), reference.zero_grad()
        assert_same(step(model, data).full().cpu(), step(reference, whole), 1e-5)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_same(ours.grad.cpu(), theirs.grad, 1e-5)
    return found


@needs_stand_in
def test_a_step_waits_less_than_pyg_launches_alike_at_any_size_and_notices_edits():
    pytest.importorskip("triton")
    found = pn.launch(counts_and_edits, nprocs=1)
    for name in MODELS:
        assert found[name, 100][0] <= found[name, "PyG"][0], found
        assert found[name, 100] == found[name, 3000], found
