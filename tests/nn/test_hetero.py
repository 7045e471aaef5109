import copy
import warnings
from itertools import product
from unittest import mock

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import HeteroData

import pyg_neutron as pn
from pyg_neutron.distributed import notes
from pyg_neutron.nn import hetero

from support import (
    DOUBLE,
    FORMS,
    assert_same,
    assert_same_gradients,
    compare_with_pyg,
    divide,
    in_form,
    random_data,
    randomized,
    rank,
)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("weights", [{}, {"num_bases": 2}, {"num_blocks": 2}])
def test_rgcn(weights):
    data, types = random_data(features=4), torch.randint(4, (90,))  # The fifth has no edges.
    for at, (aggr, root, limit) in enumerate(product(["mean", "add"], [True, False], [300, 10**6])):
        flow = "target_to_source" if at % 3 == 0 else "source_to_target"
        conv = pyg.RGCNConv(4, 6, 5, aggr=aggr, root_weight=root, bias=root, flow=flow, **weights)
        with mock.patch.object(hetero, "MESSAGES", limit):
            compare_with_pyg(
                randomized(conv), data.x, data.edge_index, types, num_chunks=1 + at % 2
            )
    conv = randomized(pyg.RGCNConv((4, 3), 6, 5, **weights))
    index = torch.stack([data.edge_index[0], data.edge_index[1] % 9])
    compare_with_pyg(conv, (data.x, torch.randn(9, 3, **DOUBLE)), index, types)


@pytest.mark.ranks(1, 2)
def test_rgcn_on_node_ids_and_changing_types():
    data, types = random_data(), torch.randint(3, (90,))
    conv = randomized(pyg.RGCNConv(23, 4, 3, num_bases=2))
    ours, ids = compare_with_pyg(conv, None, data.edge_index, types, plain=True), torch.randperm(23)
    for _ in range(2):
        types.copy_(types.roll(1))
        assert_same(ours(divide(ids), data.edge_index, types), conv(ids, data.edge_index, types))
    if "SparseTensor" in FORMS:
        adj_t = in_form("SparseTensor", data.edge_index, types, 23)[0]
        assert_same(ours(divide(ids), adj_t), conv(ids, data.edge_index, types))


@pytest.mark.ranks(2)
def test_rgcn_refuses_bad_types():
    data, conv = random_data(), pn.TPRGCNConv(5, 2, 3).double()
    good = torch.zeros(90, dtype=torch.long)
    for types, message in [
        (None, "got None"),
        (good[1:], r"got shape \[89\]"),
        (good + 3, "holds 3"),
        (good + 1, "ranks differ in 'edge_type'"),
    ]:
        with pytest.raises(ValueError, match=message):
            conv(divide(data.x), data.edge_index, types if rank() else good)


def hetero_data():
    data = HeteroData(name="shop")
    for kind, count in (("user", 11), ("item", 7), ("shop", 2)):
        data[kind].x = torch.randn(count, count % 4 + 1, **DOUBLE)
    data["user"].y, data["user"].train_mask = torch.randint(3, (11,)), torch.arange(11) < 6
    for source, name, target in [
        ("user", "buys", "item"),
        ("item", "serves", "user"),
        ("user", "knows", "user"),
        ("shop", "has", "item"),
        ("item", "in", "shop"),
    ]:
        ends = [torch.randint(data[kind].num_nodes, (20,)) for kind in (source, target)]
        data[source, name, target].edge_index = torch.stack(ends)
    return data


def assert_same_on_hetero_data(model, data):
    expected = model(data.x_dict, data.edge_index_dict)
    sliced, ours = pn.FeatureSlicedData.from_data(data), pn.parallelize(copy.deepcopy(model))
    notes._warned.clear()
    with mock.patch.object(notes, "LARGE_GATHER", 0), warnings.catch_warnings():
        warnings.filterwarnings("error", ".* gathers|.*cannot divide")
        actual = ours(sliced.x_dict, sliced.edge_index_dict)
    assert list(actual) == list(expected)
    assert_same(list(actual.values()), list(expected.values()))
    for outs in (actual, expected):
        sum(out.sin().sum() for out in outs.values()).backward()
    assert_same_gradients(ours, model)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "cat", None])
def test_hetero_conv(aggr):
    data = hetero_data()
    layers = [
        pyg.SAGEConv((-1, -1), 4),
        pyg.GATv2Conv((-1, -1), 2, heads=2, add_self_loops=False),
        pyg.GCNConv(-1, 4),
        pyg.GATConv((-1, -1), 4, add_self_loops=False),
        pyg.GraphConv((-1, -1), 4),
    ]
    assert_same_on_hetero_data(
        pyg.HeteroConv(dict(zip(data.edge_types, layers, strict=True)), aggr).double(), data
    )


class Net(torch.nn.Module):
    def __init__(self, sage=pyg.SAGEConv):
        super().__init__()
        self.conv1, self.norm = sage((-1, -1), 6), pyg.BatchNorm(6)
        self.conv2 = pyg.GATConv((-1, -1), 3, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.conv2(self.norm(self.conv1(x, edge_index)).relu(), edge_index)


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_to_hetero(aggr):
    data = hetero_data()
    assert_same_on_hetero_data(pyg.to_hetero(Net(), data.metadata(), aggr).double(), data)


@pytest.mark.ranks(2)
def test_to_hetero_of_lazy_tp_layers():
    data = hetero_data()
    sliced = pn.FeatureSlicedData.from_data(data)
    torch.manual_seed(rank())
    model = pn.parallelize(pyg.to_hetero(Net(pn.TPSAGEConv), data.metadata()).double())
    out = model(sliced.x_dict, sliced.edge_index_dict)["user"]
    assert_same(out, model(data.x_dict, data.edge_index_dict)["user"])


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("src", [None, 0])
def test_from_data(src):
    data = hetero_data()
    sliced = pn.FeatureSlicedData.from_data(data if src in (None, rank()) else None, src=src).to(
        "cpu"
    )
    assert isinstance(sliced, HeteroData) and sliced.name == "shop"
    assert sliced.metadata() == data.metadata() and sliced.num_nodes == 20
    assert all(isinstance(x, pn.NodeTensor) for x in [*sliced.x_dict.values(), sliced["user"].y])
    assert type(sliced["user"].train_mask) is torch.Tensor
    assert_same(list(sliced.x_dict.values()), list(data.x_dict.values()))
    data["buys"].edge_index[1, 0] = 7
    with pytest.raises(IndexError, match=r"'buys', 'item'\)\].edge_index: The graph names node 7"):
        pn.FeatureSlicedData.from_data(data, src=src)
