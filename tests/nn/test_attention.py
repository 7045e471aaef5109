import copy
import random
import warnings
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GATv2Conv
from torch_geometric.utils import scatter

import pyg_neutron as pn
from pyg_neutron.kernels import blockwise
from pyg_neutron.kernels.cpu import attention as cpu_attention
from pyg_neutron.ops import phases

from support import (
    DOUBLE,
    FORMS,
    assert_same,
    assert_same_gradients,
    compare_with_pyg,
    cuda_code,
    divide,
    effort,
    in_form,
    needs_cuda,
    needs_interpreter,
    random_data,
    randomized,
    rank,
    size,
)

LAYERS = {"GAT": GATConv, "GATv2": GATv2Conv}
both_layers = pytest.mark.parametrize("name", LAYERS)


def drawn(name, seed):
    """A layer with random options, and its arguments."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    options = {
        "heads": draw.choice([1, 2, 3, 4, 12]),
        "concat": draw.random() < 0.6,
        "negative_slope": draw.choice([0.2, 0.0, 1.5]),
        "add_self_loops": draw.random() < 0.7,
        "edge_dim": draw.choice([None, None, 1, 3]),
        "fill_value": draw.choice(["mean", "max", 0.5]),
        "bias": draw.random() < 0.7,
        "residual": draw.random() < 0.4,
    }
    edges = draw.choice([9, 90, 300])  # Few edges and many take different schemes.
    data, channels = random_data(13, edges), 5
    x, index = data.x, data.edge_index
    if draw.random() < 0.35:
        channels, targets = draw.choice([5, (5, 4)]), draw.choice([7, 13, 17])
        x = (x, torch.randn(targets, 5 if channels == 5 else 4, **DOUBLE))
        index[1] %= targets
    else:
        options["flow"] = draw.choice(["source_to_target"] * 2 + ["target_to_source"])
    if name == "GATv2" and channels == 5:
        options["share_weights"] = draw.random() < 0.4
    shape = {None: None, 1: (edges,), 3: (edges, 3)}[options["edge_dim"]]
    conv = randomized(LAYERS[name](channels, draw.choice([1, 3, 10]), **options))
    return conv, x, index, shape and torch.randn(shape, **DOUBLE)


@pytest.mark.ranks(1, 2, 3, 4)
@both_layers
def test_a_seeded_grid_of_options(name, ranks):
    with (
        mock.patch.object(phases, "BLOCK", 500),
        mock.patch.dict(blockwise.BLOCK, cpu=500),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*cannot divide")
        for seed in range(100 * ranks, 100 * ranks + effort(28)):
            compare_with_pyg(*drawn(name, seed), plain=ranks == 1 and seed % 2 == 0)


@needs_interpreter
@pytest.mark.ranks(1, 3)
@both_layers
def test_cuda_code(name):
    data = random_data(5, 12)
    with cuda_code(triton=True):
        compare_with_pyg(randomized(LAYERS[name](5, 2, heads=2)), data.x, data.edge_index)
    with cuda_code():
        for seed in range(effort(9)):
            compare_with_pyg(*drawn(name, seed))


@needs_cuda
@both_layers
def test_on_a_gpu(name):
    for seed in range(10):
        conv, *args = drawn(name, seed)
        compare_with_pyg(
            conv.cuda(), *torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, args)
        )


@pytest.mark.ranks(2)
@both_layers
def test_forms_and_tiny_graphs(name):
    data = random_data()
    for form, loops in product(FORMS, [True, False]):
        conv = randomized(LAYERS[name](5, 3, add_self_loops=loops))
        compare_with_pyg(conv, data.x, in_form(form, data.edge_index, None, 23)[0])
    for (nodes, edges), heads in product([(4, 0), (1, 0), (1, 3)], [1, 2]):
        data = random_data(nodes, edges)
        compare_with_pyg(randomized(LAYERS[name](5, 1, heads)), data.x, data.edge_index)


@pytest.mark.ranks(1, 3)
def test_one_sided_inputs():
    data, conv = random_data(), randomized(GATConv(5, 3, heads=2, residual=True))
    index = torch.stack([data.edge_index[0], data.edge_index[1] % 9])
    compare_with_pyg(conv, (data.x, None), index, size=(23, 9))
    ours, targets = pn.parallelize(copy.deepcopy(conv)), data.x[:9] * 2
    for pair in ((divide(data.x), targets), (data.x, divide(targets))):
        assert_same(ours(pair, index), conv((data.x, targets), index))


@pytest.mark.ranks(1, 3)
@both_layers
def test_attention_weights(name):
    """With a different loss on each rank."""
    for seed in range(8):
        conv, x, *graph = drawn(name, seed)
        ours = pn.parallelize(copy.deepcopy(conv))
        given = tuple(map(divide, x)) if isinstance(x, tuple) else divide(x)
        actual, expected = (
            m(y, *graph, return_attention_weights=True) for m, y in ((ours, given), (conv, x))
        )
        assert_same(actual, expected)
        (actual[0].sum() + (rank() + 1) * actual[1][1].square().sum()).backward()
        (expected[0].sum() + (size() + 1) / 2 * expected[1][1].square().sum()).backward()
        assert_same_gradients(ours, conv)


@pytest.mark.ranks(1, 3)
@both_layers
@pytest.mark.parametrize("heads", [1, 2, 6])
def test_attention_dropout(name, heads):
    """The result is PyG's under the returned mask, for any number of ranks."""
    alone = [dist.new_group([r]) for r in range(size())][rank()]
    data, conv = random_data(), randomized(LAYERS[name](5, 4, heads, dropout=0.4))
    losses = []
    for group in (alone, None):
        ours = pn.parallelize(copy.deepcopy(conv), group=group)
        x = pn.FeatureSlicedData.from_data(Data(x=data.x), group=group).x
        optimizer = torch.optim.SGD(ours.parameters(), 0.01)
        torch.manual_seed(5)
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(ours(x, data.edge_index).square().mean())
            losses[-1].backward()
            optimizer.step()
    assert_same(losses[3:], losses[:3])

    ours = pn.parallelize(copy.deepcopy(conv))
    torch.manual_seed(rank())
    out, (_, alpha) = ours(x, data.edge_index, return_attention_weights=True)
    assert 0.25 < (alpha == 0).double().mean() < 0.55
    with mock.patch("torch.nn.functional.dropout", lambda a, **_: a * (alpha != 0) / 0.6):
        expected = conv(data.x, data.edge_index)
    assert_same(out, expected)
    for result in (out, expected):
        result.sin().sum().backward()
    assert_same_gradients(ours, conv)
    assert_same(ours.eval()(x, data.edge_index), conv.eval()(data.x, data.edge_index))


@pytest.mark.ranks(1, 3)
@both_layers
def test_huge_scores_and_nodes_without_edges(name):
    data, conv = random_data(), randomized(LAYERS[name](5, 4, 2, add_self_loops=False))
    for key, parameter in conv.named_parameters():
        parameter.data *= 1e4 if key.startswith("att") else 1
    ours = compare_with_pyg(conv, data.x, data.edge_index, tol=1e-9).float()
    out = ours(divide(data.x.float()), data.edge_index)
    assert_same(out, conv.float()(data.x.float(), data.edge_index), 1e-3)
    assert torch.equal(out[22], conv.bias)


@pytest.mark.ranks(1, 3)
@both_layers
def test_half_precision(name):
    data, conv = random_data(), LAYERS[name](5, 4, 2)
    x, ours = data.x.float(), pn.parallelize(copy.deepcopy(conv))
    expected = conv(x, data.edge_index)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = ours(divide(x), data.edge_index)
    assert_same(mixed, expected, 0.03)
    mixed.sum().backward()
    for dtype in (torch.float16, torch.bfloat16):
        out = copy.deepcopy(ours).to(dtype)(divide(x.to(dtype)), data.edge_index)
        assert_same(out, expected.to(dtype), 4 * torch.finfo(dtype).eps)
        out.sum().backward()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("edges", [400, 8000])
def test_one_head_on_four_ranks_divides_the_work(edges):
    data, work, real = random_data(200, edges), [], cpu_attention.attention_forward

    def counted(matrix, alpha, keys, softmax, value, out):
        scored = 0 if keys is None else keys.att.numel()
        summed = 0 if value is None else value.size(2)
        work.append(int(matrix.rowptr[-1] - matrix.rowptr[0]) * (scored + softmax + summed))
        real(matrix, alpha, keys, softmax, value, out)

    conv = pn.TPGATv2Conv(5, 16).double()
    with mock.patch.object(cpu_attention, "attention_forward", counted):
        conv(data.x, data.edge_index)
        conv(divide(data.x), data.edge_index)
    assert sum(work[1:]) < 0.26 * work[0]


@both_layers
@pytest.mark.parametrize("edge_dim", [None, 2])
def test_nothing_wider_than_edges_by_heads_is_allocated(name, edge_dim, monkeypatch):
    monkeypatch.setitem(blockwise.BLOCK, "cpu", 8000)
    data = random_data(40, 4000)
    conv = pn.parallelize(LAYERS[name](5, 32, 2, dropout=0.1, edge_dim=edge_dim).double())
    with torch.profiler.profile(profile_memory=True) as profile:
        conv(data.x, data.edge_index, edge_dim and torch.randn(4000, 2, **DOUBLE)).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 4000 * 8 <= largest <= 2 * 4040 * 2 * 8


@both_layers
def test_lazy_layers_start_as_pyg_s_do(name):
    data, outs = random_data(), []
    for swap in (lambda conv: conv, pn.parallelize):
        torch.manual_seed(1)
        conv = swap(LAYERS[name](-1, 3, 2, edge_dim=-1, residual=True).double())
        outs.append(conv(data.x, data.edge_index, data.edge_weight))
    assert_same(*outs)


@pytest.mark.ranks(2)
def test_bad_input():
    data, conv = random_data(), pn.TPGATv2Conv(5, 3, edge_dim=1).double()
    x = divide(data.x)
    with pytest.raises(ValueError, match=r"'edge_attr' must have shape \[90, 1\] \(got \[89\]\)"):
        conv(x, data.edge_index, data.edge_weight[rank() :])
    with pytest.raises(ValueError, match="differ in 'edge_attr'"):
        conv(x, data.edge_index, data.edge_weight + rank())
    with pytest.raises(ValueError, match="without 'edge_dim'"):
        pn.TPGATv2Conv(5, 3)(x, data.edge_index, data.edge_weight)
    compare_with_pyg(GATConv(5, 3, aggr="max").double(), data.x, data.edge_index)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", [GATConv, GATv2Conv])
def test_loops_are_filled_where_there_are_more_targets_than_sources(kind):
    """PyG raises an index error here, so the reference is handed its loops."""
    index = torch.stack([torch.randint(5, (40,)), torch.randint(9, (40,))])
    index = index[:, index[0] != index[1]]
    x = (torch.randn(5, 4, **DOUBLE), torch.randn(9, 4, **DOUBLE))
    features = torch.randn(index.size(1), 2, **DOUBLE, requires_grad=True)
    reference = randomized(kind((4, 4), 3, heads=2, edge_dim=2))
    model = pn.parallelize(copy.deepcopy(reference))
    reference.add_self_loops = False
    looped = torch.cat([index, torch.arange(5).expand(2, -1)], 1)
    filled = torch.cat([features, scatter(features, index[1], 0, 9, "mean")[:5]])
    results = []
    for out in (model(tuple(map(divide, x)), index, features), reference(x, looped, filled)):
        results.append((out, *torch.autograd.grad(out.sin().sum(), features)))
    assert_same(*results)


@pytest.mark.ranks(1, 2)
def test_backward_uses_the_slope_that_forward_had():
    data = random_data()
    modules = [GATv2Conv(5, 4), torch.nn.Linear(4, 4), torch.nn.LeakyReLU(), GATConv(4, 3)]
    first, *between, last = reference = randomized(torch.nn.ModuleList(modules))
    model = pn.DecoupledSequential(*copy.deepcopy(reference), reorder=False, recompute=True)
    out = pn.parallelize(model)(divide(data.x), data.edge_index)
    hidden = torch.nn.Sequential(*between)(first(data.x, data.edge_index))
    for net, result in ((model, out), (reference, last(hidden, data.edge_index))):
        for module in net.children():
            module.negative_slope = 0.7
        result.sin().sum().backward()
    assert_same_gradients(model, reference)
