"""Layers that run their own message under a memory budget, against PyG in memory."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import pyg_neutron as pn
from pyg_neutron.graph.stored import StoredTopology

from support import (
    DOUBLE,
    all_fused,
    as_large,
    assert_same,
    assert_same_gradients,
    random_data,
    randomized,
    size,
)

EDGES, BUDGET = 3000, "450KiB"


def graph():
    data = random_data(nodes=120, edges=EDGES, features=6)
    data.edge_index[1, 100:200] = 5
    data.edge_attr = torch.randn(EDGES, 2, **DOUBLE)
    return data


def mlp(inputs):
    return nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, 3))


LAYERS = {
    "transformer": (lambda: pyg.TransformerConv(6, 2, 3, edge_dim=2), "edge_attr"),
    "one head": (lambda: pyg.TransformerConv(6, 3),),
    "gated": (lambda: pyg.ResGatedGraphConv(6, 4),),
    "maximum": (lambda: pyg.EdgeConv(mlp(12), "max"),),
    "raw features": (lambda: pyg.GINEConv(mlp(6), edge_dim=2), "edge_attr"),
}


def run(model, data, *features):
    torch.manual_seed(1)
    out = model(data.x, data.edge_index, *features)
    out.square().sum().backward()
    return out


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", LAYERS)
def test_messages_stream_compiled_and_by_blocks(name):
    (make, *names), data = LAYERS[name], graph()
    reference = randomized(make())
    expected = run(reference, data, *(data[key] for key in names))
    for tier in (all_fused, nullcontext):
        ours = pn.FeatureSlicedData.from_data(data, memory_budget=BUDGET)
        model, chunks, sizes = pn.parallelize(copy.deepcopy(reference)), StoredTopology.chunks, []

        def spy(*args, sizes=sizes, chunks=chunks, **options):
            for chunk in chunks(*args, **options):
                sizes.append(len(chunk.col))
                yield chunk

        with tier() as report, mock.patch.object(StoredTopology, "chunks", spy):
            assert_same(run(model, ours, *(ours[key] for key in names)), expected)
        assert_same_gradients(model, reference)
        assert 0 < max(sizes) < EDGES // 2 and ours.edge_index._index is None
        assert "_csr" not in vars(ours.edge_index._topology)
        assert ours.edge_attr.source.resident is None
        if report is not None and name in ("transformer", "gated"):
            assert ("sliced" in str(report)) == (size() > 1)


@pytest.mark.ranks(1, 3)
def test_dropout_and_learned_edge_features_are_those_of_the_run_in_memory():
    data, model = (
        graph(),
        pn.parallelize(pyg.TransformerConv(6, 3, edge_dim=2, dropout=0.3).double()),
    )
    found = []
    for budget in (None, "600KiB"):
        layer, features = copy.deepcopy(model), data.edge_attr.clone().requires_grad_()
        with all_fused():
            out = run(layer, pn.FeatureSlicedData.from_data(data, memory_budget=budget), features)
        found.append([out.full(), features.grad, layer.lin_key.weight.grad])
    assert_same(*found)


@pytest.mark.ranks(1, 2)
def test_what_needs_all_edges_is_right_if_it_fits():
    data, reference = graph(), randomized(pyg.TransformerConv(6, 2, 2))
    model, found = pn.parallelize(copy.deepcopy(reference)), []
    ours = pn.FeatureSlicedData.from_data(data, memory_budget="16MiB")
    for layer, batch in ((reference, data), (model, ours)):
        with as_large():
            energy = layer(batch.x, batch.edge_index).square().sum()
            (forces,) = torch.autograd.grad(energy, layer.lin_key.weight, create_graph=True)
            (energy + forces.square().sum()).backward()
            found.append(layer(batch.x, batch.edge_index, return_attention_weights=True)[1][1])
    assert_same_gradients(model, reference, 1e-8)
    assert_same(found[1], found[0])


@pytest.mark.ranks(1, 2)
def test_nodes_that_do_not_fit_are_refused_on_every_rank():
    ours = pn.FeatureSlicedData.from_data(graph(), memory_budget="200KiB")
    model = pn.parallelize(pyg.EdgeConv(nn.Sequential(nn.Linear(12, 60), nn.Tanh())).double())
    with as_large(), pytest.raises(ValueError, match="too small for the message of EdgeConv"):
        run(model, ours)
