"""Training under a memory budget, against PyG in memory."""

import copy
import random
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import pyg_neutron as pn
from pyg_neutron.engine import sums
from pyg_neutron.graph.stored import StoredTopology
from pyg_neutron.storage import Streamed
from pyg_neutron.storage.arrays import Tiled
from pyg_neutron.storage.streamed import Source

from support import (
    DOUBLE,
    assert_same,
    assert_same_gradients,
    cuda_code,
    effort,
    needs_interpreter,
    random_data,
    randomized,
    size,
    skip_without_float64_dot,
    whole,
)

BUDGET = "300KiB"


def graph(features=12):
    """Its edges take many chunks, and one node is a hub."""
    data = random_data(nodes=120, edges=4000, features=features)
    data.edge_index[1, 100:400] = 5
    data.edge_attr = torch.randn(4000, 2, **DOUBLE)
    return data


def step(model, data, *names):
    torch.manual_seed(1)
    out = model(data.x, data.edge_index, *(data[name] for name in names))
    if out.requires_grad:
        F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    return out


def compare(make, *names, budget=BUDGET, data=None, with_pyg=True):
    """With PyG or, where the model draws random numbers, with ourselves in memory."""
    data, reference = data or graph(), randomized(make())
    model = pn.parallelize(copy.deepcopy(reference))
    ours = pn.FeatureSlicedData.from_data(data, memory_budget=budget)
    if not with_pyg:
        data, reference = pn.FeatureSlicedData.from_data(data), pn.parallelize(reference)
    assert_same(step(model, ours, *names), whole(step(reference, data, *names)))
    assert_same_gradients(model, reference)
    assert_same(list(model.buffers()), list(reference.buffers()))
    return ours


def assert_streamed(data):
    assert "_csr" not in vars(data.edge_index._topology) and data.edge_index._index is None
    for x in (data.x._local, data.edge_weight, data.edge_attr):
        assert isinstance(x, Streamed) and x.source.resident is None


LAYERS = {
    "gcn": (lambda: pyg.GCNConv(12, 3),),
    "gcn wider": (lambda: pyg.GCNConv(12, 19),),
    "gcn weighted": (lambda: pyg.GCNConv(12, 3, improved=True), "edge_weight"),
    "gcn reversed": (lambda: pyg.GCNConv(12, 3, flow="target_to_source"), "edge_weight"),
    "gcn bare": (lambda: pyg.GCNConv(12, 3, add_self_loops=False), "edge_weight"),
    "sage": (lambda: pyg.SAGEConv(12, 3),),
    "graph": (lambda: pyg.GraphConv(12, 14), "edge_weight"),
    "appnp": (lambda: pyg.APPNP(3, 0.2), "edge_weight"),
    "gat": (lambda: pyg.GATConv(12, 3, heads=2, residual=True),),
    "gat features": (lambda: pyg.GATConv(12, 3, edge_dim=1, fill_value=0.5), "edge_weight"),
    "gatv2": (lambda: pyg.GATv2Conv(12, 3, share_weights=True, add_self_loops=False),),
    "gatv2 features": (lambda: pyg.GATv2Conv(12, 2, heads=2, edge_dim=2), "edge_attr"),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_stream_and_match_pyg(name):
    assert_streamed(compare(*LAYERS[name], budget="450KiB" if "gat" in name else BUDGET))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["gcn weighted", "sage"])
def test_the_cuda_kernels_stream_too(name):
    with cuda_code():
        assert_streamed(compare(*LAYERS[name]))


class Free(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.GCNConv(12, 6), pyg.GATv2Conv(6, 3, heads=2, dropout=0.3)

    def forward(self, x, edge_index):
        x = self.first(F.dropout(x, 0.5), edge_index).relu()
        return self.second(F.dropout(x, 0.5), edge_index)


@pytest.mark.ranks(1, 2, 3)
def test_dropout_is_that_of_the_run_in_memory():
    assert_streamed(compare(Free, budget="450KiB", with_pyg=False))


@needs_interpreter
@pytest.mark.parametrize("name", ["gcn weighted", "gatv2 features"])
def test_the_triton_kernels_serve_each_chunk(name):
    if "features" in name:
        skip_without_float64_dot()
    data, chunks = random_data(nodes=8, edges=30, features=12), StoredTopology.chunks
    data.edge_attr = torch.randn(30, 2, **DOUBLE)

    def in_small_chunks(self, side, step, *args, **options):
        return chunks(self, side, 14, *args, **options)

    with cuda_code(triton=True), mock.patch.object(StoredTopology, "chunks", in_small_chunks):
        compare(*LAYERS[name], data=data)


def chain(last=pyg.GCNConv, **options):
    wide = 150  # One activation is as large as the room of the budget.
    return pn.DecoupledSequential(
        *(nn.Dropout(0.2), pyg.GCNConv(12, wide), nn.BatchNorm1d(wide), nn.ReLU()),
        *(pyg.GCNConv(wide, wide), nn.ELU(), nn.Dropout(0.5), last(wide, 3), nn.Linear(3, 3)),
        **options,
    )


CHAINS = {
    "layered": (lambda: chain(reorder=False),),
    "layered weighted": (lambda: chain(reorder=False), "edge_weight"),
    "layered attention": (lambda: chain(pyg.GATv2Conv, reorder=False),),
    "decoupled": (lambda: chain(teleport=0.1), "edge_weight"),
    "decoupled attention": (lambda: chain(pyg.GATv2Conv, teleport=0.1),),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_streams_activations_that_exceed_the_budget(name):
    with mock.patch.object(Tiled, "write", autospec=True, side_effect=Tiled.write) as spills:
        assert_streamed(compare(*CHAINS[name], budget="250KiB", with_pyg=False))
    assert spills.called or "decoupled" in name


@pytest.mark.ranks(1, 2)
def test_a_model_that_does_not_fit_is_told_what_would():
    data, model = graph(), pyg.GCN(12, 300, 2, 3).double()
    ours = pn.FeatureSlicedData.from_data(data, memory_budget=BUDGET)
    with pytest.raises(ValueError, match=r"too small.*would do is.*DecoupledSequential"):
        step(pn.parallelize(model), ours)

    def smallest(run, budget):
        with pytest.raises(ValueError, match="too small") as error:
            run(budget)
        return re.search(r"would do is '(\w+)'", str(error.value))[1]

    def place(budget):
        return pn.FeatureSlicedData.from_data(data, memory_budget=budget)

    def train(budget):
        ours = place(budget)
        out = step(model, ours)
        assert_same(step(model, ours), out.full())

    model = pn.parallelize(pn.DecoupledSequential(pyg.GCNConv(12, 80)).double())
    train(smallest(train, smallest(place, 100)))


@pytest.mark.ranks(1, 2)
def test_what_cannot_stream_is_right_if_it_fits_and_refused_if_not():
    compare(lambda: pyg.SAGEConv(12, 3, aggr="max"), budget="1MiB")
    compare(lambda: pyg.ChebConv(12, 3, 2), "edge_weight", budget="2MiB")
    with pytest.raises(ValueError, match="all 4000 edges in memory"):
        compare(lambda: pyg.SAGEConv(12, 3, aggr="max"), budget="200KiB")

    data, conv = graph(), randomized(pyg.GCNConv(12, 3))
    ours = pn.FeatureSlicedData.from_data(data, memory_budget="1MiB")
    weights = [data.edge_weight.clone().requires_grad_() for _ in "ab"]
    conv(data.x, data.edge_index, weights[0]).square().sum().backward()
    pn.parallelize(conv)(ours.x, ours.edge_index, weights[1]).square().sum().backward()
    assert_same(weights[1].grad, weights[0].grad)


@pytest.mark.ranks(1, 2)
def test_streamed_tensors_act_as_tensors():
    data, conv = graph(), pn.parallelize(pyg.GCNConv(12, 3).double())
    ours = pn.FeatureSlicedData.from_data(data, memory_budget="1MiB")
    for use in (
        lambda d: d.x.mean(0),
        lambda d: d.x[d.train_mask],
        lambda d: d.x[torch.tensor([7, -1, 7])],
        lambda d: d.x.float().double().clone() * 2,
        lambda d: d.edge_weight.max(),
    ):
        assert_same(use(ours), use(data))
    with torch.inference_mode(), mock.patch.object(Source, "whole", side_effect=AssertionError):
        out = conv(F.dropout(ours.x, 0.0), ours.edge_index, ours.edge_weight)
    assert_same(out, conv(data.x, data.edge_index, data.edge_weight))
    assert_streamed(ours)
    assert "streamed" in repr(ours.x)
    conv(ours.x, ours.edge_index, ours.edge_weight)
    earlier, data = ours.x.clone(), data.clone()
    for d in (ours, data):
        d.x[:9] = 1.0
        d.edge_weight.mul_(3)
    assert_same(*(conv(d.x, d.edge_index, d.edge_weight) for d in (ours, data)))
    assert not bool((earlier[:9] == 1).any())


@pytest.mark.ranks(1)
def test_chunks_stay_within_their_share():
    sizes, chunks = [], StoredTopology.chunks

    def spy(*args, **kwargs):
        for chunk in chunks(*args, **kwargs):
            sizes.append(len(chunk.col))
            yield chunk

    with mock.patch.object(StoredTopology, "chunks", spy):
        compare(*LAYERS["gcn"], budget="100KiB")
    assert len(sizes) > 10 and max(sizes) * 16 <= 20 * 1024


@pytest.mark.ranks(1, 2)
def test_constant_features_are_propagated_once_until_something_changes():
    data, convs = graph(), randomized(nn.ModuleList([pyg.GCNConv(12, 8), pyg.GCNConv(8, 3)]))
    model = pn.parallelize(pn.DecoupledSequential(*copy.deepcopy(convs), reorder=False))
    ours = pn.FeatureSlicedData.from_data(data, memory_budget="1MiB")
    data = data.clone()

    def products():
        model.zero_grad(), convs.zero_grad()
        graph = (data.edge_index, data.edge_weight)
        expected = step(lambda x, *_: convs[1](convs[0](x, *graph), *graph), data)
        with mock.patch.object(sums, "StreamedSum", wraps=sums.StreamedSum) as spy:
            assert_same(step(model, ours, "edge_weight"), expected)
        assert_same_gradients(model, convs)
        return spy.call_count

    assert [products(), products()] == [3, 2]
    for d in (ours, data):
        d.edge_weight.add_(1)
    assert [products(), products()] == [3, 2]
    for d in (ours, data):
        d.x[:9] = 1.0
    assert products() == 4


@pytest.mark.ranks(1, 2, 3)
def test_random_chains_under_random_budgets_match_pyg():
    draw = random.Random(size())
    for _ in range(effort(6)):
        nodes, widths = draw.choice([1, 2, 30, 90]), [draw.choice([1, 5, 17, 70]) for _ in "ab"]
        data = random_data(nodes, draw.choice([0, 40, 2000]), widths[0])
        kinds = [draw.choice([pyg.GCNConv, pyg.SAGEConv]), draw.choice([pyg.GCNConv, pyg.GATConv])]
        layers = [
            (kinds[0](*widths), "x, e -> x"),
            nn.Tanh(),
            (kinds[1](widths[1], 3), "x, e -> x"),
        ]
        reference = randomized(pyg.Sequential("x, e", layers))
        model = pn.DecoupledSequential("x, e", copy.deepcopy(layers), reorder=False)
        budget = draw.randrange(260_000, 500_000)
        ours = pn.FeatureSlicedData.from_data(data, memory_budget=budget)
        assert_same(step(pn.parallelize(model), ours), step(reference, data))
        assert_same_gradients(model, reference)
