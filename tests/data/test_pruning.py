"""A chain on a receptive field computes only what is read, and gives the whole graph's rows."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.utils import k_hop_subgraph

import pyg_neutron as pn
from pyg_neutron.engine import pruning, reuse, sums

from support import (
    DOUBLE,
    assert_same,
    assert_same_gradients,
    effort,
    random_data,
    randomized,
    size,
)

INDEX = torch.tensor([40, 3, 77, 3])
LAYERS = {
    "gcn": pyg.GCNConv,
    "improved": lambda a, b: pyg.GCNConv(a, b, improved=True),
    "bare": lambda a, b: pyg.GCNConv(a, b, add_self_loops=False),
    "sage": lambda a, b: pyg.SAGEConv(a, b, project=True),
    "max": lambda a, b: pyg.SAGEConv(a, b, "max"),
    "graph": pyg.GraphConv,
    "gin": lambda a, b: pyg.GINConv(nn.Sequential(nn.Linear(a, b), nn.Tanh()), train_eps=True),
    "gat": lambda a, b: pyg.GATConv(a, b, 2, concat=False, residual=True),
    "gatv2": lambda a, b: pyg.GATv2Conv(a, b),
    "shared": lambda a, b: pyg.GATv2Conv(a, b, share_weights=True, add_self_loops=False),
    "sgc": lambda a, b: pyg.SGConv(a, b, K=2),
    "appnp": lambda a, b: [nn.Linear(a, b), pyg.APPNP(2, 0.2)],
    "unknown": pyg.ResGatedGraphConv,
}


def graph(nodes=300):
    data = random_data(nodes=nodes, edges=3 * nodes)
    loops = torch.arange(0, nodes, 2).expand(2, -1)
    data.edge_index = torch.cat([data.edge_index, loops], 1)
    data.edge_weight = torch.rand(data.num_edges, **DOUBLE)
    data.edge_weight[data.edge_index[0] == data.edge_index[1]] = 0.3
    return data


def modules(names, widths):
    found = []
    for name, a, b in zip(names, widths, widths[1:], strict=False):
        made = LAYERS[name](a, b)
        found += [*(made if isinstance(made, list) else [made]), nn.ELU()]
    return randomized(nn.ModuleList(found))


def in_pyg(layers, data, weighted):
    x = data.x
    for layer in layers:
        takes = weighted and isinstance(layer, pyg.GCNConv | pyg.GraphConv | pyg.SGConv | pyg.APPNP)
        graph = [data.edge_index] * isinstance(layer, pyg.MessagePassing)
        x = layer(x, *graph, *[data.edge_weight] * takes)
    return x


def loss_rows(out, labels, index):
    F.cross_entropy(out[index], labels[index]).backward()
    return out[index].detach()


@pytest.mark.filterwarnings("ignore:.*(receptive field|edge_weight)")
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("budget", [None, "500KiB"])
def test_random_chains_match_pyg_on_the_whole_graph(budget):
    draw, data = random.Random(size()), graph()
    ours = pn.FeatureSlicedData.from_data(data, memory_budget=budget)
    names = draw.sample(list(LAYERS), len(LAYERS))
    for at in range(effort(len(names))):
        chosen = [*draw.sample(names, draw.choice([0, 1, 1, 2])), names[at]]
        widths = [5, *(draw.choice([3, 40]) for _ in chosen)]
        reference, weighted = modules(chosen, widths), draw.random() < 0.5
        hops = sum(1 + (name in ("sgc", "appnp")) for name in chosen) + draw.choice([0, 0, 1])
        field, positions = ours.receptive_field(INDEX, hops)
        layers = copy.deepcopy(reference)
        model = pn.DecoupledSequential(*layers, reorder=False, recompute=draw.random() < 0.3)
        expected = loss_rows(in_pyg(reference, data, weighted), data.y, INDEX)
        with (
            mock.patch.object(reuse, "SMALL", 0),
            mock.patch.object(pruning, "DENSE", at % 2 << 20),
        ):
            for _ in range(2):  # The second step takes what the first has kept.
                layers.zero_grad()
                out = model(field.x, field.edge_index, field.edge_weight if weighted else None)
                assert_same(loss_rows(out, field.y, positions), expected, 1e-9, chosen)
        assert_same_gradients(layers, reference, 1e-9)
        assert out.shape == (field.num_nodes, widths[-1])
        assert_same(out.full()[positions], expected, 1e-9, chosen)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("budget", [None, "500KiB"])
def test_dropout_norms_and_decoupling_are_those_of_the_whole_graph(budget):
    data = pn.FeatureSlicedData.from_data(graph(), memory_budget=budget)
    field, positions = data.receptive_field(INDEX, 3)
    layers = [nn.Dropout(), pyg.GCNConv(5, 19), nn.BatchNorm1d(19).eval(), nn.Dropout()]
    layers += [pyg.GCNConv(19, 3), nn.Dropout(0.2)]
    for options in ({"reorder": False}, {"hops": 3, "teleport": 0.1}):
        models = [pn.DecoupledSequential(*copy.deepcopy(layers), **options).double() for _ in "ab"]
        found = []
        for model, batch, index in zip(models, (field, data), (positions, INDEX), strict=True):
            torch.manual_seed(1)
            found.append(loss_rows(model(batch.x, batch.edge_index), batch.y, index))
        assert_same(*found)
        assert_same_gradients(*models)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("budget", [None, "500KiB"])
def test_each_layer_has_only_the_rows_and_edges_that_are_read(budget):
    data, seen, multiply = graph(), [], sums.Sum._multiply
    ours = pn.FeatureSlicedData.from_data(data, memory_budget=budget)
    field, positions = ours.receptive_field(INDEX, 2)
    model = pn.DecoupledSequential(*modules(["bare", "bare"], [5, 8, 3]), reorder=False)

    def spy(self, step, operator, x):
        seen.append((*operator.shape, operator.topology.num_edges))
        return multiply(self, step, operator, x)

    with mock.patch.object(sums.Sum, "_multiply", spy), mock.patch.object(reuse, "SMALL", 0):
        for _ in range(2):
            model(field.x, field.edge_index)[positions].sum().backward()
    levels = [k_hop_subgraph(INDEX, hops, data.edge_index)[0] for hops in range(3)]
    into = [int(torch.isin(data.edge_index[1], nodes).sum()) for nodes in levels]
    first, second = ((len(levels[at]), len(levels[at + 1]), into[at]) for at in (1, 0))
    assert seen == [first, second, second]  # The constant input is propagated once.


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("dense", [0, 1 << 20])
def test_code_after_the_chain_may_propagate_and_normalise(dense):
    data, reference = graph(), modules(["gcn", "sage", "gcn"], [5, 6, 6, 3])
    layers, found = pn.parallelize(copy.deepcopy(reference)), []
    field, positions = pn.FeatureSlicedData.from_data(data).receptive_field(INDEX, 3)
    chain = pn.DecoupledSequential(*layers[:3], reorder=False)
    with mock.patch.object(pruning, "DENSE", dense):
        hidden = [in_pyg(reference[:3], data, False), chain(field.x, field.edge_index)]
    for z, last, batch, index in zip(
        hidden, (reference[4], layers[4]), (data, field), (INDEX, positions), strict=True
    ):
        found.append(
            loss_rows(last(z / z.norm(dim=1, keepdim=True), batch.edge_index), batch.y, index)
        )
    assert_same(*found)
    assert_same_gradients(layers, reference)
    assert hidden[1].detach().numpy().shape == (field.num_nodes, 6)


@pytest.mark.ranks(2)
def test_a_model_deeper_than_its_field_is_refused():
    field, _ = pn.FeatureSlicedData.from_data(graph()).receptive_field(INDEX, 2)
    for names in (["gcn", "sgc"], ["gcn", "unknown", "sage"]):
        model = pn.DecoupledSequential(*modules(names, [5, 4, 4, 3]), reorder=False)
        with pytest.raises(ValueError, match=r"propagates 3 times.*num_hops=3"):
            model(field.x, field.edge_index)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_a_field_of_a_graph_with_types(budget):
    data, counts = HeteroData(), {"paper": 200, "author": 150, "venue": 9}
    for kind, count in counts.items():
        data[kind].x = torch.randn(count, 4, **DOUBLE)
    cites, writes = ("paper", "cites", "paper"), ("author", "writes", "paper")
    for kind in (cites, writes, ("paper", "by", "author"), ("paper", "in", "venue")):
        data[kind].edge_index = torch.stack(
            [torch.randint(counts[end], (400,)) for end in kind[::2]]
        )
    data[writes].share, data["paper"].train_mask = torch.arange(400.0), torch.arange(200) < 50

    def layer():
        convs = {kind: pyg.SAGEConv(4, 4) for kind in data.edge_types}
        return pyg.HeteroConv(convs | {cites: pyg.GCNConv(4, 4)})

    reference = randomized(nn.ModuleList([layer(), layer()]))
    model, found = pn.parallelize(copy.deepcopy(reference)), []
    ours = pn.FeatureSlicedData.from_data(data, memory_budget=budget)
    field, positions = ours.receptive_field(INDEX, 2, "paper")
    for layers, batch, index in ((reference, data, INDEX), (model, field, positions)):
        x = batch.x_dict
        for conv in layers:
            x = {kind: h.tanh() for kind, h in conv(x, batch.edge_index_dict).items()}
        found.append(x["paper"][index])
        found[-1].square().sum().backward()
    assert_same(*found)
    assert_same_gradients(model, reference)
    assert field["paper"].num_nodes < 100 and field["venue"].num_nodes == 0
    assert field["paper"].n_id[field["paper"].train_mask].tolist() == [3, 40]
    authors = field["author"].n_id[field[writes].edge_index._topology.ends()[0].long()]
    assert authors.equal(data[writes].edge_index[0, field[writes].share[:].long()])
    with pytest.raises(ValueError, match="'node_type' must be one of"):
        ours.receptive_field(INDEX, 2, "book")
