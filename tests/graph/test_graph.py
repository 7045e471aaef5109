import copy
import gc
import pickle
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch_geometric.nn import ChebConv, DirGNNConv, GATConv, GCNConv, SAGEConv
from torch_geometric.utils import to_undirected

import pyg_neutron as pn
from pyg_neutron.engine.shards import Shard
from pyg_neutron.graph import Topology, read_edges

from support import (
    DOUBLE,
    FORMS,
    assert_same,
    assert_same_gradients,
    in_form,
    random_data,
    randomized,
)


def test_a_graph_means_its_edge_index():
    data = random_data()
    graph = pn.Graph(data.edge_index, 23)
    assert (graph.shape, graph.dtype, graph.to("cpu") is graph) == ((2, 90), torch.int64, True)
    assert "90" in repr(graph)
    pn.TPGCNConv(5, 2).double()(data.x, graph, data.edge_weight)
    assert graph._index is None

    for same in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert torch.equal(same, data.edge_index)
    conv = ChebConv(5, 2, K=2).double()
    assert_same(conv(data.x, graph), conv(data.x, data.edge_index))


def test_a_graph_can_be_edited_or_used_with_more_nodes():
    data = random_data()
    graph = pn.Graph(data.edge_index)
    assert_same(pn.propagate(data.x, graph), pn.propagate(data.x, data.edge_index))
    graph.to(torch.long, False, True).zero_()
    graph[0][3] = data.edge_index[0][3] = 22
    assert_same(pn.propagate(data.x, graph), pn.propagate(data.x, data.edge_index))


def test_a_graph_from_a_matrix():
    index = torch.tensor([[2, 0, 1], [0, 1, 1]])
    assert torch.equal(pn.Graph(in_form("csr", index, None, 3)[0]), index)
    with pytest.raises(ValueError, match="holds no weights"):
        pn.Graph(in_form("csr", index, torch.rand(3), 3)[0])


@pytest.mark.parametrize("form", [*FORMS, "csc"])
def test_layers_share_one_preparation(form, monkeypatch):
    data = random_data()
    graph, builds, build = in_form(form, data.edge_index, data.edge_weight, 23), [], Topology.build
    monkeypatch.setattr(Topology, "build", lambda *args: builds.append(1) or build(*args))
    for conv in (pn.TPGCNConv(5, 2), pn.TPGCNConv(5, 9, improved=True)) * 2:
        conv.double()(data.x, *graph).sum().backward()
    assert len(builds) == (form != "Graph")


@pytest.mark.parametrize("form", ["int64", "coo", "csr"])
def test_a_preparation_is_freed_with_its_graph(form):
    data = random_data()
    graph = in_form(form, data.edge_index.clone(), data.edge_weight, 23)
    gc.disable()
    try:
        pn.TPGCNConv(5, 2).double()(data.x, *graph).sum().backward()
        topology = weakref.ref(read_edges(*graph, (23, 23)).topology)
        del graph
        assert topology() is None
    finally:
        gc.enable()


def test_an_undirected_graph_is_stored_once():
    topology = pn.Graph(to_undirected(random_data().edge_index))._topology
    assert topology.csr(0) is topology.csr(1)


def test_training_after_inference_mode():
    data, conv = random_data(), pn.TPGCNConv(5, 2).double()
    with torch.inference_mode():
        expected = conv(data.x, data.edge_index, data.edge_weight)
        edited = data.edge_index.clone()
        before = conv(data.x, edited)
        edited[0, 0] = 22
        assert not torch.equal(conv(data.x, edited), before)
    weight = data.edge_weight.clone().requires_grad_()
    out = conv(data.x, data.edge_index, weight)
    out.sum().backward()
    assert_same(out, expected)
    assert weight.grad.abs().sum() > 0


def test_a_broken_sparse_matrix_is_refused():
    for pointers, columns in (([0, 5, 2], [0, 1]), ([0, 1, 2], [0, 7])):
        adj_t = torch.sparse_csr_tensor(pointers, columns, torch.ones(2, **DOUBLE), (2, 2))
        with pytest.raises((ValueError, IndexError), match=r"pointers|node 7"):
            pn.propagate(torch.ones(2, 1, **DOUBLE), adj_t)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("form", ["int64", "EdgeIndex", "Graph", "divided"])
def test_flipped_edges_are_prepared_once(form):
    data = random_data()
    sliced = pn.FeatureSlicedData.from_data(data, divide_edges=form == "divided")
    graph = sliced.edge_index if form == "divided" else in_form(form, data.edge_index, None, 23)[0]
    for conv in (GCNConv(5, 3), SAGEConv(5, 3), GATConv(5, 3)):
        reference = randomized(DirGNNConv(conv))
        model = pn.parallelize(copy.deepcopy(reference))
        model(sliced.x, graph).sin().sum().backward()
        reference(data.x, data.edge_index).sin().sum().backward()
        assert_same_gradients(model, reference)
        with (
            mock.patch.object(Topology, "build", side_effect=AssertionError),
            mock.patch.object(Shard, "__init__", side_effect=AssertionError),
        ):
            assert_same(model(sliced.x, graph), reference(data.x, data.edge_index))


@pytest.mark.ranks(2)
def test_divided_edges_stay_divided_when_flipped():
    data, conv = random_data(), randomized(GCNConv(5, 3))
    sliced = pn.FeatureSlicedData.from_data(data, divide_edges=True, partition=torch.arange(23) % 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        flipped = sliced.edge_index.flip(0)
        out = pn.parallelize(copy.deepcopy(conv))(sliced.x, flipped, sliced.edge_weight)
    assert_same(out, conv(data.x, data.edge_index.flip(0), data.edge_weight))
    assert torch.equal(flipped, data.edge_index.flip(0))


def test_the_flip_of_an_edited_index_is_prepared_again():
    data, reference = random_data(), randomized(DirGNNConv(GCNConv(5, 3)))
    model = pn.parallelize(copy.deepcopy(reference))
    for node in range(3):
        data.edge_index[0, :9] = node
        assert_same(model(data.x, data.edge_index), reference(data.x, data.edge_index))
    kept = weakref.ref(read_edges(data.edge_index.flip(0), None, (23, 23)).topology)
    assert kept() is not None
    del data
    gc.collect()
    assert kept() is None
