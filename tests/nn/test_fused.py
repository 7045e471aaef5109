"""Messages that are compiled, against PyG and against the blocks."""

import copy
import math
import random
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import degree, scatter, softmax

import pyg_neutron as pn
from pyg_neutron import kernels
from pyg_neutron.data.placing import place
from pyg_neutron.distributed.placement import Placement
from pyg_neutron.ops.compiler import fused

from support import (
    DOUBLE,
    Arithmetic,
    all_fused,
    as_large,
    assert_same,
    assert_same_gradients,
    compare_with_pyg,
    divide,
    in_blocks,
    in_triton,
    partitioned,
    random_data,
    randomized,
    size,
)

GPU = torch.cuda.is_available()
HEADS, CHANNELS, WIDTH = 2, 9, 18
needs_triton = pytest.mark.skipif(not kernels.cuda.has_triton(), reason="needs Triton")


class Layer(pyg.MessagePassing):
    """Its message is `run(layer, arguments)`."""

    def __init__(self, run, aggr="sum", width=WIDTH):
        super().__init__(aggr)
        self.run = run
        self.on_edges, self.square = nn.Linear(3, width), nn.Linear(width, width)
        self.on_both, self.score = nn.Linear(2 * width + 3, width), nn.Linear(width, 1)
        self.types = nn.Embedding(3, width)
        self.gain, self.t = nn.Parameter(torch.rand(width) + 0.5), nn.Parameter(torch.tensor(0.7))
        self.double()

    def forward(self, x, edge_index, edge_attr, edge_type):
        return self.propagate(edge_index, x=x, edge_attr=edge_attr, edge_type=edge_type)

    def message(self, x_i, x_j, edge_attr, edge_type, edge_index_j, index, size_i):
        return self.run(self, SimpleNamespace(**locals()))


def inputs(nodes=11, edges=40, width=WIDTH):
    data = random_data(nodes, edges, width)
    data.edge_index[1, -12:] = 1  # A hub, which a GPU cuts.
    return [data.x, data.edge_index, torch.randn(edges, 3, **DOUBLE), torch.randint(3, (edges,))]


def run(layer, given, convert=torch.clone, device="cpu"):
    """The result and all gradients."""
    layer = copy.deepcopy(layer).to(device)
    x, index, attributes, kinds = (x.to(device) for x in given)
    leaves = [convert(x).requires_grad_(), attributes.clone().requires_grad_()]
    torch.manual_seed(3)
    out = layer(leaves[0], index, leaves[1], kinds)
    (out * torch.linspace(1, 2, out.numel()).view(out.shape).to(out.device)).sum().backward()
    found = [out, *(x.grad for x in (*leaves, *layer.parameters()))]
    return found if device == "cpu" else tree_map_only(torch.Tensor, torch.Tensor.cpu, found)


def ours(layer):
    return pn.parallelize(copy.deepcopy(layer))


def on_backend(backend, layer, given):
    with in_triton() if backend == "triton" else nullcontext(), all_fused():
        return run(ours(layer), given, device="cuda" if GPU and backend == "triton" else "cpu")


BACKENDS = ["cpu", pytest.param("triton", marks=needs_triton)]


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 40), nn.ReLU(), nn.Linear(40, outputs))


SCALERS = (["identity", "amplification"], torch.tensor([1, 2, 3]))
# Each takes `x`, `edge_index` and so many features on edges.
STOCK = {
    "Transformer": (lambda: pyg.TransformerConv(WIDTH, 5, 3), 0),
    "Transformer, features": (lambda: pyg.TransformerConv(WIDTH, 4, 2, edge_dim=3), 3),
    "GINE": (lambda: pyg.GINEConv(nn.Linear(WIDTH, 3), edge_dim=3), 3),
    "GEN": (lambda: pyg.GENConv(WIDTH, WIDTH, learn_t=True, norm="layer"), WIDTH),
    "ResGated": (lambda: pyg.ResGatedGraphConv(WIDTH, 11), 0),
    "ResGated, features": (lambda: pyg.ResGatedGraphConv(WIDTH, 4, edge_dim=3), 3),
    "AGNN": (pyg.AGNNConv, 0),
    "FiLM": (lambda: pyg.FiLMConv(WIDTH, 7), 0),
    "CG": (lambda: pyg.CGConv(WIDTH, 3), 3),
    "PNA": (lambda: pyg.PNAConv(WIDTH, 8, ["mean", "min", "max", "std"], *SCALERS, towers=2), 0),
    "EdgeConv": (lambda: pyg.EdgeConv(mlp(2 * WIDTH, 36), "mean"), 0),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", STOCK)
def test_stock_layers(name):
    data, (make, count) = random_data(features=WIDTH), STOCK[name]
    features = [torch.randn(90, count, **DOUBLE)] * bool(count)
    with all_fused():
        compare_with_pyg(randomized(make()), data.x, data.edge_index, *features, tol=1e-9)


@pytest.mark.ranks(1, 3)
def test_fa_hgt_and_a_table_of_relations():
    data = random_data(features=4)
    with all_fused():
        compare_with_pyg(pyg.FAConv(4).double(), data.x, -data.x, data.edge_index, divided=2)

    layer, given = Layer(lambda s, a: a.x_j * s.types.weight[a.edge_type]), inputs()
    for convert in (divide, partitioned):
        with all_fused():
            assert_same(run(ours(layer), given, convert), run(layer, given))

    typed = HeteroData()
    typed["a"].x, typed["b"].x = data.x, data.x[:7].sin()
    typed["a", "to", "b"].edge_index = data.edge_index % torch.tensor([[23], [7]])
    typed["b", "to", "a"].edge_index = typed["a", "to", "b"].edge_index.flip(0)
    reference = pyg.HGTConv(4, 6, typed.metadata(), heads=2).double()
    model, outs = ours(reference), []
    for layer, batch in ((reference, typed), (model, pn.FeatureSlicedData.from_data(typed))):
        with all_fused() if layer is model else nullcontext():
            outs.append(list(layer(batch.x_dict, batch.edge_index_dict).values()))
            sum(out.square().sum() for out in outs[-1]).backward()
    assert_same(outs[1], outs[0])
    assert_same_gradients(model, reference)


def by_heads(m):
    return m.view(-1, HEADS, CHANNELS)


def attended(m, a):
    alpha = softmax((by_heads(m) * by_heads(a.x_i)).sum(-1), a.index, None, a.size_i)
    return (F.dropout(alpha, 0.2).unsqueeze(-1) * by_heads(m)).flatten(1)


FUNCTIONS = [
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.gelu, F.silu, F.mish),
    *(F.softplus, F.softsign, F.logsigmoid, F.hardtanh, F.hardswish),
    *(torch.sigmoid, torch.tanh, torch.sin, torch.cos, torch.erf),
    *(torch.abs, torch.neg, torch.square, torch.sign),
    lambda m: F.gelu(m, approximate="tanh"),
    lambda m: m.clamp(-2, 2).exp() + m.clamp(max=1).expm1(),
    lambda m: (m.abs() + 0.5).log() + m.square().log1p(),
    lambda m: (m * m + 1).sqrt() - (m * m + 2).rsqrt() + (m * m + 1).reciprocal(),
    lambda m: (m.abs() + 0.1) ** 1.3 + m.tanh() ** 3 + 2 ** m.tanh(),
    lambda m: m.masked_fill(m > 0.5, 0.25) + (m * 0.37).floor(),
]
# Each takes the layer, the message so far as `[E, WIDTH]`, and the arguments of `message`.
STEPS = {
    **{f"function {at}": lambda s, m, a, f=f: f(m) for at, f in enumerate(FUNCTIONS)},
    "product": lambda s, m, a: m * a.x_i - a.x_j / (1 + m.abs()),
    "extremes": lambda s, m, a: torch.maximum(m, a.x_i) + torch.minimum(m, a.x_j),
    "where": lambda s, m, a: torch.where((m > 0) & (a.x_i < 1), m, a.x_i.lerp(m, 0.3)),
    "weights": lambda s, m, a: m * s.gain + s.t.exp() * m.tanh(),
    "learned power": lambda s, m, a: (m.abs() + 0.1) ** s.t,
    "ids": lambda s, m, a: m * (a.edge_index_j < a.index)[:, None] + (a.edge_type * 2)[:, None],
    "heads": lambda s, m, a: (by_heads(m) * by_heads(m).mean(1, keepdim=True).cos()).flatten(1),
    "channels": lambda s, m, a: by_heads(m).softmax(-1).reshape(-1, WIDTH) + m,
    "norm": lambda s, m, a: F.normalize(m + a.x_i, dim=-1) * (m - a.x_i).norm(1, 1, True),
    "layer norm": lambda s, m, a: F.layer_norm(m, (WIDTH,), s.gain, eps=0.1),
    "cosine": lambda s, m, a: m * F.cosine_similarity(m + 0.1, a.x_i)[:, None],
    "spread": lambda s, m, a: m - m.amax(1, keepdim=True) + m.var(1, keepdim=True).tanh(),
    "halves": lambda s, m, a: torch.cat([F.glu(m), m[:, ::2]], -1),
    "turned": lambda s, m, a: by_heads(m).transpose(1, 2).reshape(-1, WIDTH),
    "table": lambda s, m, a: m * s.types(a.edge_type) + s.types.weight[a.edge_type - 3],
    "features": lambda s, m, a: m + s.on_edges(a.edge_attr),
    "coordinates": lambda s, m, a: m * s.on_edges(a.x_j[:, :3] - a.x_i[:, :3]),
    "gate": lambda s, m, a: m * s.score(m).sigmoid(),
    "small map": lambda s, m, a: s.square(m),
    "both ends": lambda s, m, a: m + s.on_both(torch.cat([a.x_i, a.x_j - a.x_i, a.edge_attr], 1)),
    "one end": lambda s, m, a: m + s.square(a.x_i.tanh()).sin() * (a.x_j @ s.square.weight),
    "in place": lambda s, m, a: F.elu((m * 1).add_(a.x_i), inplace=True),
    "detached": lambda s, m, a: m * m.detach().cos(),
    "dropout": lambda s, m, a: F.dropout(m, 0.3),
    "softmax": lambda s, m, a: softmax(m, a.index, None, a.size_i) * a.x_j,
    "attention": lambda s, m, a: attended(m, a),
    "degree": lambda s, m, a: m / degree(a.index, a.size_i, m.dtype)[a.index, None],
    "centred": lambda s, m, a: m - scatter(m, a.index, 0, a.size_i, "mean")[a.index] / 2,
}
AGGREGATIONS = [
    "sum",
    "mean",
    "max",
    "min",
    "var",
    "softmax",
    ["sum", "max"],
    ["min", "std", "mean"],
]


def composed(names, aggr):
    def message(layer, given):
        m = given.x_j + given.x_i / 2
        for name in names:
            m = STEPS[name](layer, m, given)
        return m

    return Layer(message, aggr)


@pytest.mark.parametrize("seed", range(12))
def test_random_expressions(seed):
    """The seeds share all steps and aggregations out."""
    names = random.Random(0).sample(list(STEPS), len(STEPS))[seed::12]
    torch.manual_seed(seed)
    layer, given = composed(names, AGGREGATIONS[seed % len(AGGREGATIONS)]), inputs()
    with in_blocks():
        expected = run(ours(layer), given)
    for backend in ["cpu", *["triton"] * kernels.cuda.has_triton()]:
        assert_same(on_backend(backend, layer, given), expected, 1e-8, f"{backend}: {names}")
    if not {"dropout", "attention"} & set(names):
        assert_same(expected, run(layer, given), 1e-8, f"PyG: {names}")


@pytest.mark.parametrize("backend", BACKENDS)
def test_functions_in_float32(backend):
    """Each column goes through one function."""
    functions = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid]
    functions += [torch.sin, torch.cos, torch.erf, torch.sqrt, lambda x: x**1.5, lambda x: x**9]
    special = [0.0, -0.0, 1.0, -1.0, 88.5, 89.0, -87.5, -200.0, 1e30, math.inf, -math.inf, math.nan]
    sizes = torch.logspace(-8, 3, 200)
    x = torch.cat([torch.tensor(special), sizes, -sizes, torch.linspace(-5, 5, 100)])
    x = x[:, None].repeat(1, len(functions))
    x[8, 6:8] = 1e9  # The sine's argument is reduced in float64.

    def message(layer, a):
        return torch.stack([f(a.x_j[:, at]) for at, f in enumerate(functions)], 1)

    device = "cuda" if GPU and backend == "triton" else "cpu"
    layer, loops = Layer(message), torch.arange(len(x)).repeat(2, 1)
    with in_triton() if backend == "triton" else nullcontext(), all_fused():
        found = ours(layer)(x.to(device), loops.to(device), None, None).cpu()
    expected = layer(x.double(), loops, None, None).float()
    tight = [at for at in range(10) if device == "cpu"]
    torch.testing.assert_close(found, expected, rtol=3e-5, atol=1e-37, equal_nan=True)
    torch.testing.assert_close(
        found[:, tight], expected[:, tight], rtol=5e-7, atol=1e-37, equal_nan=True
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_ties_infinities_and_empty_neighbourhoods(backend):
    given = inputs(width=4)
    given[0] = given[0].round()
    given[0][2:5, 0], given[0][:, 1], given[0][3, 2] = math.inf, -math.inf, math.nan
    layer = Layer(lambda s, a: a.x_j + a.edge_attr[:, :1].floor().detach(), ["max", "min"], 4)
    assert_same(on_backend(backend, layer, given), run(layer, given))


@pytest.mark.parametrize("backend", BACKENDS)
def test_large_and_masked_scores(backend):
    def message(layer, a):
        score = (a.x_i * a.x_j).sum(-1, keepdim=True) * 1e17 + a.edge_attr[:, :1].detach()
        return softmax(score, a.index, None, a.size_i) * a.x_j

    layer, given = Layer(message), inputs()
    given[1] = torch.cat([given[1].unique(dim=1), torch.tensor([[10], [10]])], 1)
    given[2:] = [x[: given[1].size(1)] for x in given[2:]]
    given[2][(given[1][1] == 1).nonzero()[:5], 0] = -math.inf  # A whole piece of the hub.
    given[2][-1, 0] = -math.inf  # All edges of a target.
    found, expected = on_backend(backend, layer, given), run(layer, given)
    assert_same(found[0], expected[0])
    assert found[0][10].isnan().all() and found[0][:10].isfinite().all()
    assert torch.equal(found[1].isnan(), expected[1].isnan())


@pytest.mark.ranks(1, 2)
def test_a_node_without_edges_adds_nothing_to_a_gradient():
    layer = Layer(
        lambda s, a: s.square(a.x_j).log() * s.on_both(torch.cat([a.x_i, a.x_j, a.edge_attr], 1))
    )
    nn.init.constant_(layer.square.bias, 30)
    given = inputs()
    given[0][-1] = math.nan
    with all_fused():
        found = run(ours(layer), given, divide)
    assert_same(found, run(layer, given))
    assert layer.square.weight.grad is None and all(
        x.isfinite().all() for x in found if x is not None
    )


def test_a_difference_of_coordinates_keeps_its_digits():
    layer, given = Layer(lambda s, a: s.on_edges(a.x_j - a.x_i).tanh()).float(), inputs(width=3)
    given[0], given[2] = given[0].float() + 1e6, given[2].float()
    assert_same(on_backend("cpu", layer, given)[0], run(layer, given)[0], 1e-5)


def test_linear_maps_leave_the_edges_and_nothing_is_saved_for_one():
    data = random_data(50, 5000, WIDTH)
    for layer in (STOCK["EdgeConv"][0](), STOCK["Transformer"][0]()):
        with all_fused(), Arithmetic() as work:
            ours(layer).double()(data.x, data.edge_index).sum().backward()
        assert work.largest < data.num_edges


def test_attention_weights_that_are_asked_for():
    data, reference = random_data(), pyg.TransformerConv(5, 3, 2).double()
    model, found = ours(reference), []
    for layer in (model, reference):
        with all_fused() if layer is model else nullcontext():
            out, (_, alpha) = layer(data.x, data.edge_index, None, True)
        (out.square().sum() + alpha.square().sum()).backward()
        found.append((out, alpha))
    assert_same(*found)
    assert_same_gradients(model, reference)


def test_the_trace_follows_what_the_message_reads():
    layer, given = Layer(lambda s, a: F.dropout(a.x_j * a.x_i, 1.0, s.training) + s.shift), inputs()
    model = ours(layer)
    with mock.patch.object(fused, "traced", wraps=fused.traced) as traced:
        for shift, training, count in (
            (1.5, False, 1),
            (2.5, False, 2),
            (2.5, True, 3),
            (1.5, False, 3),
        ):
            layer.shift = model.shift = shift
            given = inputs(edges=40 + count)
            with all_fused():
                assert_same(model.train(training)(*given), layer.train(training)(*given))
            assert traced.call_count == count
        with mock.patch.object(fused, "VARIANTS", 2), as_large(), pn.report() as report:
            layer.shift = model.shift = 3.5
            assert_same(model(*given), layer(*given))
            assert traced.call_count == 3 and "Pass them as tensors" in str(report)
            assert_same(ours(layer)(*given), layer(*given))  # Another layer has its own count.
            assert traced.call_count == 4


def test_what_is_not_covered_runs_by_blocks_and_is_named():
    wide = nn.Linear(40, 40).double()
    for message, aggr, cause in (
        (lambda s, a: (a.x_i * a.x_j).cumsum(1), "sum", "'cumsum'"),
        (lambda s, a: (a.x_i * a.x_j).float().double(), "sum", "ounding to torch.float32"),
        (lambda s, a: wide(a.x_i * a.x_j).tanh(), "sum", "linear map from 40 to 40"),
        (
            lambda s, a: a.x_j * (10.0**a.edge_type).double().log10().floor()[:, None],
            "sum",
            "'floor'",
        ),
        (lambda s, a: a.x_j * (a.edge_type / 10 == 0.1)[:, None], "sum", "'eq' of torch.float32"),
        (lambda s, a: a.x_i * a.x_j, "mul", "'prod'"),
    ):
        layer, given = Layer(message, aggr), inputs(width=40)
        with as_large(), pn.report() as report:
            assert_same(run(ours(layer), given), run(layer, given))
        assert "by blocks" in str(report) and cause in str(report)


@pytest.mark.ranks(1, 2)
def test_a_bad_id_raises_on_every_rank():
    layer, given = Layer(lambda s, a: a.x_j * s.types.weight[a.edge_type]), inputs()
    given[3][5] = 3
    with as_large(), pytest.raises(IndexError, match="index 3 is out of bounds"):
        run(ours(layer), given, divide)


@pytest.mark.ranks(1, 2)
def test_second_derivatives_checkpoints_and_writes_before_backward():
    reference, given = Layer(lambda s, a: (s.square(a.x_j) * a.x_i).tanh(), "mean"), inputs()
    model = ours(reference)
    for layer, convert in ((reference, torch.clone), (model, divide)):
        x = convert(given[0]).requires_grad_()
        with as_large():
            h = x * 1
            h += layer(h, *given[1:])
            energy = checkpoint(layer, h, *given[1:], use_reentrant=False).square().sum()
            forces = torch.autograd.grad(energy, x, create_graph=True)[0]
            (energy + forces.square().sum()).backward()
    assert_same_gradients(model, reference, 1e-8)


@pytest.mark.ranks(2, 3)
def test_dropout_ignores_ranks():
    layer, given = ours(composed(["dropout"], "sum")), inputs()
    with in_blocks():
        expected = run(layer, given)
    for convert in (divide, partitioned):
        with all_fused():
            assert_same(run(layer, given, convert), expected)


def test_autocast_half_types_a_batch_axis_and_threads():
    data, reference = random_data(features=WIDTH), pyg.CGConv(WIDTH)
    x, expected = data.x.float(), reference(data.x.float(), data.edge_index)
    with all_fused():
        with torch.autocast("cpu"):
            out = ours(reference)(x, data.edge_index)
            assert out.dtype == reference(x, data.edge_index).dtype
        assert_same(out, expected, 0.05)
        out = ours(reference).half()(x.half(), data.edge_index)
        out.sum().backward()
        assert_same(out, expected.half(), 0.01)
        batch = torch.randn(2, 23, WIDTH, **DOUBLE)
        compare_with_pyg(
            pyg.EdgeConv(mlp(2 * WIDTH, 3), "sum").double(), batch, data.edge_index, plain=True
        )

    layer, given, found = composed(["weights"], "sum"), inputs(30, 500), []
    for threads in (1, 3):
        with mock.patch.object(torch, "get_num_threads", lambda threads=threads: threads):
            found.append(on_backend("cpu", layer, given))
    assert_same(*found, tol=0)


def placed(x, transformers):
    """Its rows lie on the first ranks, and the others propagate."""
    return place(Data(x=x.clone(), num_nodes=len(x)), Placement(size(), transformers)).x.detach()


MIX_HEADS = ["heads", "norm", "layer norm", "cosine", "spread", "halves", "turned", "gate"]
MIX_HEADS += ["small map", "coordinates"]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("seed", range(5))
def test_random_expressions_by_heads(seed):
    steps = [name for name in STEPS if name not in MIX_HEADS and "function" not in name]
    names = random.Random(1).sample(steps, len(steps))[seed::5]
    layer, given = composed(names, AGGREGATIONS[seed + 3]), inputs()
    with in_blocks():
        expected = run(ours(layer), given)
    with all_fused() as report:
        assert_same(run(ours(layer), given, lambda x: placed(x, 1)), expected, 1e-8, names)
    assert "sliced" in str(report)


@pytest.mark.ranks(3)
def test_a_message_that_mixes_heads_is_sliced_only_for_one_worker():
    given = inputs()
    for name in ("norm", "turned"):
        layer = composed([name], "mean")
        for transformers in (1, 2):
            with all_fused() as report:
                found = run(ours(layer), given, lambda x, count=transformers: placed(x, count))
            assert_same(found, run(layer, given))
            assert ("sliced" in str(report)) == (transformers == 2)


@pytest.mark.ranks(3)
def test_the_ranks_that_transform_hold_no_edges():
    data, reference = random_data(features=WIDTH), STOCK["Transformer, features"][0]().double()
    data.edge_attr = torch.randn(90, 3, **DOUBLE)
    model = ours(reference)
    divided = place(data, Placement(3, 1))
    for layer, batch in ((reference, data), (model, divided)):
        x = batch.x.detach().requires_grad_()
        with as_large():
            energy = layer(x, batch.edge_index, batch.edge_attr).square().sum()
            forces = torch.autograd.grad(energy, x, create_graph=True)[0]
            (energy + forces.square().sum()).backward()
    assert_same_gradients(model, reference, 1e-8)
    assert divided.edge_index._index is None


@pytest.mark.ranks(4)
def test_heads_are_sliced_where_that_sends_less_than_the_halo():
    data = random_data(features=4)
    for heads in (4, 3):
        with all_fused() as report:
            compare_with_pyg(pyg.TransformerConv(4, 2, heads).double(), data.x, data.edge_index)
        assert ("sliced" in str(report)) == (heads == 4)
    with all_fused() as report:
        compare_with_pyg(
            pyg.FAConv(32).double(), *[data.x.repeat(1, 8)] * 2, data.edge_index, divided=2
        )
    assert "sliced" in str(report)


@pytest.mark.ranks(3)
def test_a_slice_whose_backward_needs_fewer_columns_of_a_mask():
    def message(layer, a):
        m = torch.cat([a.x_j, a.edge_attr.detach()], -1)
        return m * (scatter(m, a.index, 0, a.size_i) > 0)[a.index]

    layer, given = Layer(message), inputs()
    with all_fused() as report:
        assert_same(run(ours(layer), given, lambda x: placed(x, 2))[:2], run(layer, given)[:2])
    assert "sliced" in str(report)
