"""Every layer under every strategy: its result, its dropout, its pipeline and its traffic."""

import copy
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import to_undirected

import pyg_neutron as pn
from pyg_neutron.engine import pending

from support import (
    DOUBLE,
    assert_same,
    assert_same_gradients,
    bytes_to_others,
    cuda_code,
    needs_interpreter,
    on_all_ranks,
    random_data,
    randomized,
    rank,
    size,
)

RATES = {"dense": 1e13, "memory": 1e12, "exchange": 1e11}
# For each, the layer of a given width and the attributes of edges that it takes.
LAYERS = {
    "GCN": (lambda n: pyg.GCNConv(n, 4), ()),
    "GCN, weighted": (lambda n: pyg.GCNConv(n, 7, improved=True), ("edge_weight",)),
    "GCN, reversed": (lambda n: pyg.GCNConv(n, 4, flow="target_to_source"), ()),
    "SAGE": (lambda n: pyg.SAGEConv(n, 4), ()),
    "SAGE, max": (lambda n: pyg.SAGEConv(n, 4, "max", normalize=True, project=True), ()),
    "GraphConv": (lambda n: pyg.GraphConv(n, 4, "mean"), ("edge_weight",)),
    "GIN": (lambda n: pyg.GINConv(nn.Linear(n, 4), train_eps=True), ()),
    "SGConv": (lambda n: pyg.SGConv(n, 4, K=2), ()),
    "APPNP": (lambda n: pyg.APPNP(3, 0.2), ("edge_weight",)),
    "LGConv": (lambda n: pyg.LGConv(), ()),
    "GCN2": (lambda n: pyg.GCN2Conv(n, 0.1, 0.5, 1), ()),
    "GAT": (lambda n: pyg.GATConv(n, 3, heads=2), ()),
    "GATv2": (lambda n: pyg.GATv2Conv(n, 2, heads=4, concat=False), ()),
    "GATv2, one head": (lambda n: pyg.GATv2Conv(n, 4, share_weights=True), ()),
    "GATv2, features": (lambda n: pyg.GATv2Conv(n, 2, heads=2, edge_dim=1), ("edge_weight",)),
    "RGCN": (lambda n: pyg.RGCNConv(n, 4, 3), ("edge_type",)),
}


class Model(nn.Module):
    """A layer whose input needs a gradient, and which reads its attributes of edges by name."""

    def __init__(self, layer, width):
        super().__init__()
        self.first, self.layer = nn.Linear(width, width), layer

    def forward(self, x, edge_index, edge_weight=None, edge_type=None):
        x = self.first(x)
        features = (x, x.tanh()) if isinstance(self.layer, pyg.GCN2Conv) else (x,)
        attributes = [a for a in (edge_weight, edge_type) if a is not None]
        return self.layer(*features, edge_index, *attributes)


def example(name, width=5, undirected=False, **sizes):
    make, keys = LAYERS[name]
    data = random_data(features=width, **sizes)
    if undirected:
        data.edge_index, data.edge_weight = to_undirected(data.edge_index, data.edge_weight)
    data.edge_type = torch.randint(3, (data.num_edges,))
    data = Data(data.x, data.edge_index, **{key: data[key] for key in keys})
    return randomized(Model(make(width), width)), data


def plans(model, data):
    options = [{"strategy": name} for name in ("tensor", "rows", "task")]
    options += [{"strategy": "hybrid", "transform_ranks": 1}] * (size() > 2)
    options += [{"strategy": "grid", "grid": (2, 2)}] * (size() == 4)
    return [pn.make_plan(model, data, hardware=RATES, **each) for each in options]


def placements(model, data):
    """The data under each strategy, and with partitioned nodes."""
    owners = torch.randint(size(), (data.num_nodes,))
    found = {plan.strategy: plan.place(data) for plan in plans(model, data)}
    divided = partial(pn.FeatureSlicedData.from_data, data, divide_edges=True)
    return found | {"divided": divided(), "partitioned": divided(partition=owners)}


def step(model, data, learned=()):
    inputs = {key: data[key] for key in ("edge_weight", "edge_type") if key in data}
    inputs |= {key: data[key].detach().requires_grad_() for key in learned if key in data}
    model.zero_grad()
    out = model(data.x, data.edge_index, **inputs)
    out.sin().sum().backward()
    return out, [x.grad for x in inputs.values() if x.requires_grad]


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_matches_pyg_under_every_strategy(name):
    reference, data = example(name, undirected=size() == 3)
    model, learned = pn.parallelize(copy.deepcopy(reference)), ["edge_weight"] * (size() != 3)
    expected = step(reference, data, learned)
    for strategy, placed in placements(reference, data).items():
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # Nothing is gathered or left to PyG.
            assert_same(step(model, placed, learned), expected, what=strategy)
        assert_same_gradients(model, reference)


@needs_interpreter
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["GCN, weighted", "SAGE, max", "GAT"])
def test_the_triton_kernels_run_on_shards(name):
    reference, data = example(name, nodes=7, edges=16)
    model, owners = pn.parallelize(copy.deepcopy(reference)), torch.arange(7) % 2
    with cuda_code(triton=True):
        placed = pn.FeatureSlicedData.from_data(data, divide_edges=True, partition=owners)
        assert_same(step(model, placed), step(reference, data))
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2, 4)
def test_one_seed_gives_one_dropout_under_every_strategy():
    data = Data(**{key: random_data()[key] for key in ("x", "edge_index")})
    layers = [nn.Dropout(0.3), pyg.GATv2Conv(5, 2, heads=2, dropout=0.4), nn.Dropout(0.2)]
    layers += [pyg.APPNP(2, 0.1, dropout=0.3), pyg.GATConv(4, 3, dropout=0.2)]
    model, results = pn.parallelize(pn.DecoupledSequential(*layers, reorder=False).double()), []
    for strategy, placed in placements(model, data).items():
        torch.manual_seed(1)
        out, _ = step(model, placed)
        results.append([out.full(), *(p.grad for p in model.parameters()), torch.rand(1)])
        assert_same(results[-1], results[0], what=strategy)
    assert not torch.allclose(model.eval()(placed.x, placed.edge_index).full(), results[0][0])


@pytest.mark.ranks(2, 3)
def test_any_chain_of_layers_is_one_pipeline():
    layers = [pyg.SAGEConv(5, 4), pyg.GraphConv(4, 6), pyg.SAGEConv(6, 4, "max", normalize=True)]
    layers += [pyg.GINConv(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), pyg.SGConv(4, 4, K=2)]
    layers += [pyg.APPNP(2, 0.1), pyg.LGConv(), pyg.GATv2Conv(4, 2, heads=2)]
    layers = randomized(nn.ModuleList(layers))
    data = Data(**{key: random_data()[key] for key in ("x", "edge_index")})

    expected = data.x
    for layer in layers:
        expected = layer(expected, data.edge_index)
    expected.sin().sum().backward()
    model = pn.parallelize(pn.DecoupledSequential(*copy.deepcopy(layers), reorder=False))
    placed = plans(model, data)[-1].place(data)
    with mock.patch.object(pending, "Chain", wraps=pending.Chain) as chains:
        assert_same(step(model, placed)[0], expected)
    assert chains.call_count == 1
    assert_same_gradients(model, layers)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("name", [name for name in LAYERS if "reversed" not in name])
def test_the_planner_predicts_the_bytes(name):
    reference, data = example(name, width=16, undirected=size() == 2, nodes=5000, edges=12000)
    model = pn.parallelize(copy.deepcopy(reference))
    for plan in plans(reference, data):
        placed = plan.place(data)
        step(model, placed), step(model, placed)
        sums = mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)
        with bytes_to_others() as sent, sums as summed:
            step(model, placed)
        in_a_ring = sum(
            2 * call.args[0].nbytes * (1 - 1 / size()) for call in summed.mock_calls if call.args
        )
        counted = sum(on_all_ranks(sum(sent) + in_a_ring))
        assert sum(plan.traffic) == pytest.approx(counted, rel=0.02), (
            plan.strategy,
            sum(plan.traffic),
            counted,
        )


@pytest.mark.ranks(2, 4)
def test_a_heterogeneous_graph():
    data = HeteroData()
    data["a"].x, data["b"].x = torch.randn(11, 3, **DOUBLE), torch.randn(6, 4, **DOUBLE)
    for source, target in ("ab", "ba", "aa"):
        ends = [torch.randint(data[kind].num_nodes, (25,)) for kind in (source, target)]
        data[source, "to", target].edge_index = torch.stack(ends)
    convs = {
        ("a", "to", "b"): pyg.SAGEConv((3, 4), 2),
        ("b", "to", "a"): pyg.GATv2Conv((4, 3), 1, heads=2, add_self_loops=False),
        ("a", "to", "a"): pyg.GCNConv(3, 2),
    }
    reference = randomized(pyg.HeteroConv(convs))
    model = pn.parallelize(copy.deepcopy(reference))

    def run(model, data):
        model.zero_grad()
        out = model(data.x_dict, data.edge_index_dict)
        sum(x.sin().sum() for x in out.values()).backward()
        return list(out.values())

    divided = partial(pn.FeatureSlicedData.from_data, data, divide_edges=True)
    found = [divided(), divided(partition={"a": torch.arange(11) % size()})]
    for placed in found + [plan.place(data) for plan in plans(reference, data)]:
        assert_same(run(model, placed), run(reference, data))
        assert_same_gradients(model, reference)


@pytest.mark.ranks(3)
def test_a_rank_may_have_no_nodes_or_no_edges():
    for name in ("GCN, weighted", "SAGE, max", "GATv2, features", "RGCN"):
        reference, data = example(name, nodes=4, edges=3)
        owners = torch.tensor([2, 2, 2, 0])  # The last node is isolated.
        placed = pn.FeatureSlicedData.from_data(data, divide_edges=True, partition=owners)
        model = pn.parallelize(copy.deepcopy(reference))
        assert len(placed.x.local()) == [1, 0, 3][rank()]
        assert_same(step(model, placed), step(reference, data))
        assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
def test_a_loss_on_masked_partitioned_nodes():
    data, reference = random_data(), randomized(pyg.GCN(5, 4, 2, 3, norm="batch_norm"))
    model, owners = pn.parallelize(copy.deepcopy(reference)), torch.randint(2, (23,))

    def loss(model, data):
        out = model(data.x, data.edge_index, data.edge_weight)
        found = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
        found.backward()
        return found, out[data.train_mask], out[torch.tensor([22, 3, 3])]

    placed = pn.FeatureSlicedData.from_data(data, divide_edges=True, partition=owners)
    assert_same(loss(model, placed), loss(reference, data))
    assert_same_gradients(model, reference)
