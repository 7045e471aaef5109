import copy
import io
from itertools import pairwise, product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg

import pyg_neutron as pn
from pyg_neutron.engine import blocks

from support import (
    assert_same,
    assert_same_gradients,
    divide,
    random_data,
    randomized,
    size,
    spread,
    traffic,
)

LAYERS = {
    "GCN": lambda a, b: pyg.GCNConv(a, b),
    "GAT": lambda a, b: pyg.GATConv(a, b // 2, heads=2, residual=True),
    "GATv2": lambda a, b: pyg.GATv2Conv(a, b, heads=3, concat=False, residual=True),
}


def chain(name, widths, *between):
    modules = []
    for pair in pairwise(widths):
        modules += [LAYERS[name](*pair), *(make(pair[1]) for make in between)]
    return randomized(nn.ModuleList(modules[: len(modules) - len(between)]))


class Spelled(nn.Module):
    """The definition of the decoupled model, in PyG's operations."""

    def __init__(self, modules, hops, teleport):
        super().__init__()
        self.parts, self.hops, self.teleport = modules, hops, teleport

    def forward(self, x, edge_index):
        *early, last = self.parts
        for module in early:
            graph_layer = isinstance(module, pyg.MessagePassing)
            x = self.finish(module, self.start(module, x), x) if graph_layer else module(x)
        z = first = self.start(last, x)
        if isinstance(last, pyg.GCNConv):
            index, weight = pyg.conv.gcn_conv.gcn_norm(edge_index, None, len(x), dtype=x.dtype)
        else:
            index, weight = last(x, edge_index, return_attention_weights=True)[1]
        for _ in range(self.hops):
            messages = z[index[0]] * weight.view(len(weight), -1, 1)
            z = torch.zeros_like(z).index_add(0, index[1], messages).lerp(first, self.teleport)
        return self.finish(last, z, x)

    def start(self, conv, x):
        lin = conv.lin_l if isinstance(conv, pyg.GATv2Conv) else conv.lin
        return lin(x).view(len(x), -1, conv.out_channels)

    def finish(self, conv, z, x):
        z = z.flatten(1) if getattr(conv, "concat", True) else z.mean(1)
        return z + conv.bias + (conv.res(x) if hasattr(conv, "res") else 0)


def assert_same_model(ours, reference, data, *weight):
    x, plain = divide(data.x).requires_grad_(), data.x.clone().requires_grad_()
    with mock.patch.dict(blocks.BLOCK_ROWS, cpu=5):
        outs = ours(x, data.edge_index, *weight), reference(plain, data.edge_index, *weight)
        for out in outs:
            out.sin().sum().backward()
    assert_same(
        (outs[0], x.grad, list(ours.buffers())), (outs[1], plain.grad, list(reference.buffers()))
    )
    assert_same_gradients(ours, reference)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_definition(name, recomputes):
    data = random_data()
    for hops, teleport in spread([(None, 0.0), (0, 0.0), (1, 0.3), (5, 0.1)]):
        modules = chain(name, [5, 6, 4, 8], pyg.BatchNorm, lambda _: nn.ELU())
        ours = pn.DecoupledSequential(
            *copy.deepcopy(modules), hops=hops, teleport=teleport, recompute=recomputes
        )
        assert_same_model(
            pn.parallelize(ours), Spelled(modules, 3 if hops is None else hops, teleport), data
        )


@pytest.mark.ranks(2)
def test_one_layer_is_that_layer_and_a_teleport_is_appnp():
    data = random_data()
    for conv in [
        *(randomized(make(5, 4)) for make in LAYERS.values()),
        pyg.GATv2Conv(5, 4, edge_dim=1).double(),
    ]:
        weight = [data.edge_weight] * (getattr(conv, "edge_dim", 1) is not None)
        assert_same_model(pn.DecoupledSequential(copy.deepcopy(conv)), conv, data, *weight)
    first, last = chain("GCN", [5, 6, 3])
    z = last.lin((first.lin(data.x) + first.bias).relu())
    expected = pyg.APPNP(10, 0.1)(z, data.edge_index, data.edge_weight) + last.bias
    ours = pn.DecoupledSequential(first, torch.relu, last, nn.LogSoftmax(1), hops=10, teleport=0.1)
    assert_same(ours(divide(data.x), data.edge_index, data.edge_weight), expected.log_softmax(1))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_layered_order_and_pyg_s_arguments(recomputes):
    data = random_data()
    entries = [
        (nn.Linear(5, 5), "x -> h"),
        (pyg.GCNConv(5, 6), "h, edge_index, w -> h"),
        nn.ReLU(inplace=True),
        (pyg.SAGEConv(6, 4), "h, edge_index -> z"),
        pyg.BatchNorm(4),
        (pyg.GCNConv(4, 4), "z, edge_index -> z"),
        (pyg.ChebConv(4, 3, 2), "z, edge_index, w -> z"),
    ]
    reference = randomized(pyg.Sequential("x, edge_index, w", entries))
    ours = pn.DecoupledSequential(
        "x, edge_index, w", copy.deepcopy(entries), reorder=False, recompute=recomputes
    )
    assert list(ours.state_dict()) == list(reference.state_dict()) and len(ours) == 7
    assert_same_model(ours, reference, data, data.edge_weight)


@pytest.mark.ranks(1, 3)
def test_recomputing_changes_nothing():
    """Dropout, more batch norms than one stretch takes, and modules that mix rows."""
    between = [nn.BatchNorm1d, lambda _: nn.Sequential(nn.PReLU(), nn.Dropout(0.3)), nn.LayerNorm]
    modules = [nn.Dropout(0.2), *chain("GCN", [5, *[6] * 7], *between), pyg.LayerNorm(6), nn.Tanh()]
    modules[2].momentum, modules[6].track_running_stats = None, False
    modules.insert(-6, pyg.PairNorm())
    model = randomized(pn.DecoupledSequential(*modules))
    for nodes, training in product([2, 23], [True, False]):
        data, results = random_data(nodes), []
        for recomputes in (False, True):
            ours, x = pn.parallelize(copy.deepcopy(model)).train(training), divide(data.x)
            ours.recompute = recomputes
            torch.manual_seed(1)
            with mock.patch.dict(blocks.BLOCK_ROWS, cpu=3):
                out = ours(x, data.edge_index)
                out.sin().sum().backward()
            results.append(
                (
                    out.full(),
                    [p.grad for p in ours.parameters()],
                    list(ours.buffers()),
                    torch.rand(1),
                )
            )
        assert_same(*results, tol=1e-9)


def test_recomputing_keeps_only_the_input():
    data, saved = random_data(200), []
    between = (pyg.BatchNorm, lambda _: nn.ReLU(), lambda _: nn.Dropout(0.5))
    model = pn.DecoupledSequential(*chain("GCN", [5, 8, 8, 8, 3], *between), recompute=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(data.x, data.edge_index)
    assert {x.data_ptr() for x in saved if x.numel() >= 200} == {data.x.data_ptr()}


def test_lazy_layers_autocast_and_copies():
    data = random_data()
    model = pn.DecoupledSequential(pyg.GCNConv(-1, 4), F.relu, pyg.GATv2Conv(-1, 3), recompute=True)
    expected = model(x := data.x.float(), data.edge_index)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(loaded(x, data.edge_index), expected, 1e-6)
    with torch.autocast("cpu", torch.bfloat16):
        out = model(x, data.edge_index)
    grads = [torch.autograd.grad(y.sum(), model[0].lin.weight) for y in (out, expected)]
    assert_same((out, grads[0]), (expected, grads[1]), 0.1)
    model.reset_parameters()
    assert not torch.equal(model[0].lin.weight, loaded[0].lin.weight)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", LAYERS)
def test_exchanges_do_not_grow_with_depth(name):
    data, counts = random_data(3000, 9000, 12), {}
    x = divide(data.x)
    for depth, reorder in product([2, 5], [True, False]):
        model = pn.DecoupledSequential(
            *chain(name, [12] * (depth + 1), lambda _: nn.ReLU()), reorder=reorder
        )
        with traffic() as sent:
            model(x, data.edge_index).square().mean().backward()
        counts[depth, reorder] = sum(
            nbytes > 3000 * 8 // size() // 2 and nbytes > 7000 for nbytes in sent
        )
    each = counts[2, True]
    assert each == 4 or name != "GCN"
    assert counts == {
        (depth, reorder): each if reorder else each * depth for depth, reorder in counts
    }


def test_what_cannot_be_reordered_is_refused_when_built():
    class Own(pyg.GCNConv):
        pass

    conv = pyg.GCNConv(2, 2)
    for arguments, options, message in [
        ((conv, pyg.SAGEConv(2, 2)), {}, r"reorder '1' \(SAGEConv\): it uses the graph"),
        ((pyg.GCN(2, 2, 2), conv), {}, r"\(GCN\): it uses the graph"),
        ((Own(2, 2),), {}, "subclass"),
        ((pyg.GCNConv(2, 2, aggr="max"),), {}, "aggr='max'"),
        ((nn.ReLU(),), {}, "needs a GCN"),
        ((pyg.GCN2Conv(2, 0.1),), {"reorder": False}, "needs 'x_0'"),
        (("x, e", [(conv, "x, e -> h"), (conv, "x, e -> h")]), {}, "does not continue a chain"),
        ((conv,), {"hops": -1}, "got -1"),
        ((conv,), {"teleport": 2}, "got 2"),
        ((conv,), {"hops": 2, "reorder": False}, "need reorder=True"),
        ((), {}, "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            pn.DecoupledSequential(*arguments, **options)


def test_what_a_reordered_call_would_ignore():
    data, model = (
        random_data(),
        pn.DecoupledSequential(pyg.GCNConv(5, 2), pyg.GATConv(2, 2)).double(),
    )
    with pytest.warns(UserWarning, match="no propagation that uses 'edge_weight'"):
        model(data.x, data.edge_index, data.edge_weight)
    model[0].register_forward_hook(lambda module, args, out: 2 * out)
    with pytest.raises(ValueError, match="cannot reorder TPGCNConv because of hooks"):
        model(data.x, data.edge_index)
