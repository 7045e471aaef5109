"""The layers over the shared P task, and PyG's ready-made models."""

import copy
import doctest
import io
import warnings
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import pyg_neutron as pn
from pyg_neutron.distributed import notes

from support import (
    DOUBLE,
    FORMS,
    assert_same,
    compare_with_pyg,
    cuda_code,
    divide,
    effort,
    in_form,
    random_data,
    randomized,
    rank,
    size,
)

BOTH, FLOWS = [True, False], ["source_to_target", "target_to_source"]


def gin(**options):
    return pyg.GINConv(pyg.MLP([5, 6, 3], norm=None), **options)


# The constructor, whether it takes edge weights, and the values of its options.
GRIDS = {
    "SAGE": (
        pyg.SAGEConv,
        False,
        {
            "in_channels": [5],
            "out_channels": [3, 8],
            "aggr": ["mean", "sum", "max", "min"],
            "normalize": BOTH,
            "root_weight": BOTH,
            "project": BOTH,
            "bias": BOTH,
            "flow": FLOWS,
        },
    ),
    "GraphConv": (
        pyg.GraphConv,
        True,
        {
            "in_channels": [5],
            "out_channels": [3, 8],
            "aggr": ["add", "mean", "max"],
            "bias": BOTH,
            "flow": FLOWS,
        },
    ),
    "GIN": (
        gin,
        False,
        {"eps": [0.0, 0.3], "train_eps": BOTH, "aggr": ["add", "mean"], "flow": FLOWS},
    ),
    "SGC": (
        pyg.SGConv,
        True,
        {
            "in_channels": [5],
            "out_channels": [3, 8],
            "K": [0, 1, 3],
            "cached": BOTH,
            "add_self_loops": BOTH,
            "bias": BOTH,
            "flow": FLOWS,
        },
    ),
    "APPNP": (
        pyg.APPNP,
        True,
        {
            "K": [0, 1, 2, 4],
            "alpha": [0.0, 0.2, 1.0],
            "cached": BOTH,
            "add_self_loops": BOTH,
            "normalize": BOTH,
            "flow": FLOWS,
        },
    ),
    "GCNII": (
        pyg.GCN2Conv,
        True,
        {
            "channels": [5],
            "alpha": [0.1],
            "theta": [0.5],
            "layer": [1, 3],
            "shared_weights": BOTH,
            "cached": BOTH,
            "add_self_loops": BOTH,
            "normalize": BOTH,
            "flow": FLOWS,
        },
    ),
    "LightGCN": (pyg.LGConv, True, {"normalize": BOTH, "flow": FLOWS}),
}


def pick(values):
    return values[int(torch.randint(len(values), ()))]


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("name", GRIDS)
def test_a_seeded_grid_of_options(name, ranks):
    layer, weighted, grid = GRIDS[name]
    torch.manual_seed(ranks)
    for _ in range(effort(24)):
        data, options = random_data(), {key: pick(values) for key, values in grid.items()}
        form = pick(FORMS if options["flow"] == FLOWS[0] else ["int64", "Graph"])
        weight = pick([None, data.edge_weight])
        graph = in_form(form, data.edge_index, weight, 23)[: 1 + weighted]
        features = [data.x, data.x.sin()] if name == "GCNII" else [data.x]
        conv, plain = randomized(layer(**options)), ranks == 1 and pick(BOTH)
        ours = compare_with_pyg(
            conv, *features, *graph, divided=len(features), num_chunks=pick([1, 2]), plain=plain
        )
        assert type(ours).__name__ == f"TP{type(conv).__name__}"


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("aggr", ["mean", "sum", "max"])
def test_bipartite_graphs(aggr):
    data, targets = random_data(), torch.randn(9, 5, **DOUBLE)
    index = torch.stack([data.edge_index[0], data.edge_index[1] % 8])
    for conv in (pyg.SAGEConv(5, 3, aggr), pyg.GraphConv(5, 8, aggr), gin(aggr=aggr)):
        for form in ("int64", "csr"):
            compare_with_pyg(
                randomized(conv),
                (data.x, targets),
                in_form(form, index, None, (23, 9))[0],
                num_chunks=2,
            )
        compare_with_pyg(conv, (data.x, None), index, size=(23, 9))
        compare_with_pyg(conv, (data.x, None), in_form("EdgeIndex", index, None, (23, 9))[0])
        ours = pn.parallelize(copy.deepcopy(conv))
        for pair in ((divide(data.x), targets), (data.x, divide(targets))):
            assert_same(ours(pair, index), conv((data.x, targets), index))
        with pytest.raises(ValueError, match="'size' states 8 nodes"):
            ours((divide(data.x), targets), index, size=(23, 8))


@pytest.mark.ranks(1, 3)
def test_max_shares_gradients_between_ties_as_pyg_does():
    data, conv = random_data(features=70), pyg.SAGEConv(70, 3, "max").double()
    x = data.x.round()
    compare_with_pyg(conv, x, data.edge_index)
    with cuda_code():
        compare_with_pyg(conv, x, data.edge_index.clone())
    x[3, 2], x[4, 1] = torch.nan, -torch.inf
    expected = pyg.SimpleConv("max")(x, data.edge_index)
    assert_same(pn.propagate(divide(x), data.edge_index, reduce="max"), expected)
    assert_same(pn.propagate(x.bfloat16(), data.edge_index, reduce="max"), expected.bfloat16())
    with pytest.raises(ValueError, match="takes no edge weights"):
        pn.propagate(x, data.edge_index, data.edge_weight, reduce="max")


@pytest.mark.ranks(2)
def test_sgconv_keeps_its_cache():
    data, conv = random_data(), pyg.SGConv(5, 3, K=2, cached=True).double()
    ours = compare_with_pyg(conv, data.x, data.edge_index)
    assert_same(ours(divide(data.x * 2), data.edge_index), conv(data.x * 2, data.edge_index))
    if rank() == 0:
        torch.save(ours, io.BytesIO())


@pytest.mark.ranks(2, 3)
def test_appnp_dropout():
    alone = [dist.new_group([r]) for r in range(size())][rank()]
    data, outs = random_data(), []
    for group in (None, alone):
        torch.manual_seed(1)
        x = pn.FeatureSlicedData.from_data(Data(x=data.x), group=group).x
        outs.append(pn.TPAPPNP(3, 0.1, dropout=0.3)(x, data.edge_index).full())
    assert_same(*outs)
    # Each hop thins what the last one left, so a loop survives three with probability 0.7 ** 3.
    loops = torch.arange(5000).expand(2, -1)
    out = pn.TPAPPNP(3, 0.0, dropout=0.3)(torch.ones(5000, 1, **DOUBLE), loops)
    assert_same(out.unique(), torch.tensor([0, 0.7**-6], **DOUBLE))
    assert abs((out > 0).double().mean() - 0.7**3) < 0.03


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT", "GIN"])
def test_ready_made_models(name):
    data, options = random_data(), {"heads": 2, "v2": True} if name == "GAT" else {}
    for norm, jk in [
        (None, None),
        ("batch_norm", "cat"),
        ("layer_norm", "max"),
        ("graph_norm", "lstm"),
        ("layer_norm", "last"),
    ]:
        model = randomized(getattr(pyg, name)(5, 6, 3, 4, norm=norm, jk=jk, **options))
        notes._warned.clear()
        with mock.patch.object(notes, "LARGE_GATHER", 23 * 8 * 4), warnings.catch_warnings():
            if norm in (None, "batch_norm", "layer_norm"):
                warnings.filterwarnings("error", ".* gathers|.*cannot divide")
            ours = compare_with_pyg(model, data.x, data.edge_index)
        assert type(ours.convs[0]).__name__.startswith("TP")
        assert_same(list(ours.buffers()), list(model.buffers()))


@pytest.mark.ranks(2)
def test_a_subclass_is_never_swapped():
    class Doubled(pyg.SAGEConv):
        def forward(self, x, edge_index):
            return 2 * super().forward(x, edge_index)

    class Squared(pyg.GraphConv):
        def message(self, x_j, edge_weight):
            return x_j * x_j

    data = random_data()
    for layer, aggr in product((Doubled, Squared), ("mean", "max")):
        assert type(compare_with_pyg(layer(5, 3, aggr).double(), data.x, data.edge_index)) is layer


@pytest.mark.ranks(2)
def test_a_layer_without_a_tp_form():
    data, conv = random_data(), pyg.TransformerConv(5, 3, root_weight=False).double()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = compare_with_pyg(conv, data.x, data.edge_index)
        torch.manual_seed(rank())
        ours.reset_parameters()
        assert_same(ours(divide(data.x), data.edge_index), ours(data.x, data.edge_index))
    assert not caught
    with pytest.raises(ValueError, match="differ in the graph"):
        ours(divide(data.x), data.edge_index[:, rank() :])
    torch.manual_seed(0)
    compare_with_pyg(pyg.ChebConv(5, 3, 3).double(), data.x, pn.Graph(data.edge_index))


@pytest.mark.ranks(2)
def test_lazy_layers_that_fall_back_under_different_seeds():
    data = random_data()
    torch.manual_seed(rank())
    for conv in (pyg.ChebConv(-1, 2, 2), pyg.ARMAConv(-1, 2), pyg.SAGEConv(-1, 2, ["mean", "max"])):
        out = pn.parallelize(conv.double())(divide(data.x), data.edge_index)
        assert isinstance(out, pn.NodeTensor)
        assert_same(out, conv(data.x, data.edge_index))


def test_second_derivatives_that_are_missing_raise():
    data = random_data()
    recomputed = pn.DecoupledSequential(torch.nn.Tanh(), pyg.GCNConv(5, 2), recompute=True)
    for model in (pn.TPGATConv(5, 2), pn.TPSAGEConv(5, 2, "max"), recomputed):
        out = model.double()(data.x.requires_grad_(), data.edge_index)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(out.sum(), data.x, create_graph=True)


@pytest.mark.ranks(1, 3)
def test_reversible_blocks():
    data = random_data(features=4)
    block = pyg.models.GroupAddRev(pyg.GCNConv(2, 2), num_groups=2)
    model = pyg.Sequential(
        "x, e", [(torch.nn.Linear(4, 4), "x -> x"), (block, "x, e -> x"), torch.nn.Tanh()]
    )
    compare_with_pyg(model.double(), data.x, data.edge_index)


def test_torch_func_and_tracing_use_pyg_s_code():
    data, conv = random_data(), pyg.SAGEConv(5, 3).double()
    ours = pn.parallelize(copy.deepcopy(conv))
    assert_same(
        *(
            torch.func.grad(lambda x, m=m: m(x, data.edge_index).sin().sum())(data.x)
            for m in (ours, conv)
        )
    )
    traced = torch.jit.trace(ours, (data.x, data.edge_index))
    assert_same(traced(-data.x, data.edge_index), conv(-data.x, data.edge_index))


@pytest.mark.ranks(2)
def test_a_layer_that_cannot_be_divided_warns_once():
    data, conv = random_data(), pyg.SAGEConv(5, 3, ["mean", "std"]).double()
    conv.register_message_forward_hook(lambda *call: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare_with_pyg(conv, data.x, data.edge_index)(divide(data.x), data.edge_index)
    assert ["TPSAGEConv" in str(w.message) and "hooks" in str(w.message) for w in caught] == [True]


@pytest.mark.parametrize("name", [name for name in pn.__all__ if name.startswith("TP")])
def test_a_layer_s_docstring_has_an_example_that_runs(name):
    layer = getattr(pn, name)
    example = doctest.DocTestParser().get_doctest(
        layer.__doc__, {"torch": torch, name: layer}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed and "Args:" in layer.__doc__ and "Shapes:" in layer.__doc__


def test_a_model_prints_as_it_did_before_parallelize():
    class Own(pn.TPGCNConv):
        pass

    relation = pyg.HeteroConv({("a", "to", "a"): pyg.GATConv(5, 3)})
    layers = [gin(), pyg.APPNP(2, 0.1), pyg.LGConv(), pyg.RGCNConv(5, 3, 2), relation]
    model = torch.nn.ModuleList([*layers, pyg.GraphSAGE(5, 3, 2).convs, pyg.HeteroLinear(5, 3, 2)])
    assert repr(pn.parallelize(copy.deepcopy(model))) == repr(model)
    assert (repr(pn.TPGCNConv(5, 3)), repr(Own(5, 3))) == ("GCNConv(5, 3)", "Own(5, 3)")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features_need_a_linear_map_before_they_propagate(layout):
    data = random_data()
    x = data.x.to_sparse(layout=layout)
    for conv in (pyg.GCNConv(5, 30), pyg.GATv2Conv(5, 3)):
        compare_with_pyg(randomized(conv), x, data.edge_index, plain=True)
    layers = [pyg.SAGEConv(5, 3), pyg.SAGEConv(5, 3, "max"), pyg.GraphConv(5, 30), gin()]
    layers += [pyg.SGConv(5, 3), pyg.SGConv(5, 3, cached=True), pyg.APPNP(2, 0.1), pyg.LGConv()]
    for run in (*pn.parallelize(torch.nn.ModuleList(layers).double()), pn.propagate):
        with pytest.raises(ValueError, match=r"must be dense.*to_dense"):
            run(x, data.edge_index)
