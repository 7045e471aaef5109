"""`SparseTensor` and `ToSparseTensor`, where torch-sparse is installed, as by `.ci/oldest`."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor

import pyg_neutron as pn

from support import assert_same, assert_same_gradients, compare_with_pyg, random_data, randomized

pytestmark = pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")

LAYERS = {
    "gcn": lambda: pyg.GCNConv(5, 3),
    "gat": lambda: pyg.GATConv(5, 3, heads=2),
    "gatv2": lambda: pyg.GATv2Conv(5, 3),
    "sage": lambda: pyg.SAGEConv(5, 3),
    "sage max": lambda: pyg.SAGEConv(5, 3, "max"),
    "graph": lambda: pyg.GraphConv(5, 3),
    "gin": lambda: pyg.GINConv(nn.Linear(5, 3)),
    "sg": lambda: pyg.SGConv(5, 3, K=2),
    "appnp": lambda: pyg.APPNP(2, 0.1),
    "lg": lambda: pyg.LGConv(),
    "unswapped": lambda: pyg.TAGConv(5, 3),
}


def transformed(weighted=True):
    data = random_data()
    if not weighted:
        del data.edge_weight
    data = ToSparseTensor()(data)
    assert isinstance(data.adj_t, SparseTensor)
    return data


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_on_transformed_data(name):
    data, reference = transformed(), randomized(LAYERS[name]())
    ours, sliced = pn.parallelize(copy.deepcopy(reference)), pn.FeatureSlicedData.from_data(data)
    outs = [m(d.x.requires_grad_(), d.adj_t) for m, d in ((ours, sliced), (reference, data))]
    for out in outs:
        out.sin().sum().backward()
    assert_same((outs[0], sliced.x.grad), (outs[1], data.x.grad))
    assert_same_gradients(ours, reference)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_without_values(name):
    data = transformed(weighted=False)  # PyG normalises these in float32.
    compare_with_pyg(LAYERS[name](), data.x.float(), data.adj_t, tol=1e-4)


@pytest.mark.ranks(2)
def test_learned_values():
    data, conv, grads = transformed(), pyg.GCNConv(5, 3).double(), []
    sliced = pn.FeatureSlicedData.from_data(data)
    for model, x in ((pn.parallelize(copy.deepcopy(conv)), sliced.x), (conv, data.x)):
        values = data.adj_t.storage.value().clone().requires_grad_()
        out = model(x, data.adj_t.set_value(values, layout="coo"))
        grads.append(torch.autograd.grad(out.sin().sum(), values))
    assert_same(*grads)


@pytest.mark.ranks(2)
def test_the_transform_after_from_data_and_a_task_plan():
    data, reference = random_data(), randomized(pyg.GCN(5, 4, 2))
    expected = reference(data.x, ToSparseTensor()(data).adj_t)
    sliced, ours = ToSparseTensor()(pn.FeatureSlicedData.from_data(data)), copy.deepcopy(reference)
    assert_same(pn.parallelize(ours)(sliced.x, sliced.adj_t), expected)
    rates = {"dense": 1e12, "memory": 1e11, "exchange": 1e10}
    placed = pn.make_plan(ours, sliced, strategy="task", hardware=rates).place(sliced)
    assert_same(ours(placed.x, placed.adj_t), expected)


def test_a_sparse_tensor_has_a_cache_of_its_own():
    data, reference = random_data(), randomized(pyg.GCNConv(5, 3, cached=True))
    ours = pn.parallelize(copy.deepcopy(reference))
    adj_t = SparseTensor.from_edge_index(data.edge_index[:, :40], sparse_sizes=(23, 23))
    for graph in (data.edge_index, adj_t, adj_t.t(), data.edge_index):
        assert_same(ours(data.x, graph), reference(data.x, graph))
    ours.register_message_and_aggregate_forward_hook(lambda *args: None)  # PyG's code reads it.
    assert_same(ours(data.x, adj_t.t()), reference(data.x, adj_t.t()))
