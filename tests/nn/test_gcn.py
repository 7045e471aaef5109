import copy
import io
import warnings
from itertools import product

import psutil
import pytest
import torch
from torch_geometric.nn import GCNConv

import pyg_neutron as pn

from support import (
    DOUBLE,
    FORMS,
    assert_same,
    compare_with_pyg,
    cuda_code,
    divide,
    in_form,
    needs_cuda,
    random_data,
    randomized,
    rank,
    size,
    spread,
    traffic,
    whole,
)


def gcn(*args, **kwargs):
    return randomized(GCNConv(*args, **kwargs))


OPTIONS = [
    {},
    {"improved": True},
    {"add_self_loops": False},
    {"normalize": False, "bias": False},
    {"cached": True, "improved": True},
]


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_option(form):
    data = random_data()
    for at, (options, weight) in spread(enumerate(product(OPTIONS, [None, data.edge_weight]))):
        graph = in_form(form, data.edge_index, weight, 23)
        conv = gcn(5, (3, 8, 5)[at % 3], **options)
        compare_with_pyg(conv, data.x, *graph, num_chunks=1 + at // 2 % 2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", OPTIONS)
def test_plain_tensors(form, options):
    data = random_data()
    graph = in_form(form, data.edge_index, data.edge_weight, 23)
    compare_with_pyg(gcn(5, 4, **options), data.x, *graph, plain=True)
    with cuda_code():
        graph = in_form(form, data.edge_index.clone(), None, 23)
        compare_with_pyg(gcn(5, 4, **options), data.x, *graph, plain=True)


@needs_cuda
@pytest.mark.parametrize("options", OPTIONS)
def test_on_a_gpu(options):
    data = random_data().cuda()
    for weight in (None, data.edge_weight):
        compare_with_pyg(gcn(5, 4, **options).cuda(), data.x, data.edge_index, weight)


@pytest.mark.ranks(2)
def test_csc_and_constant_weights():
    data, conv = random_data(), gcn(5, 3)
    csr, csc = (in_form(form, data.edge_index, data.edge_weight, 23)[0] for form in ("csr", "csc"))
    compare_with_pyg(gcn(5, 3, normalize=False), data.x, csc)
    ours = pn.parallelize(copy.deepcopy(conv))
    assert_same(ours(divide(data.x), csc), conv(data.x, csr))  # PyG cannot normalise CSC.
    for weight in (data.edge_weight, data.edge_weight.float(), data.edge_weight * 2):
        expected = conv(data.x, data.edge_index, weight)
        assert_same(ours(divide(data.x), data.edge_index, weight), expected)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("form", [form for form in FORMS if form in ("coo", "csr", "SparseTensor")])
def test_gradient_of_a_matrix_s_values(form):
    data, conv = random_data(), gcn(5, 3)
    weight = data.edge_weight.requires_grad_()
    ours = pn.parallelize(copy.deepcopy(conv))
    out = ours(divide(data.x), *in_form(form, data.edge_index, weight, 23))
    dense = torch.zeros(23, 23, **DOUBLE).index_put(tuple(data.edge_index.flip(0)), weight, True)
    dense = (dense - dense.diag().diag() if form == "SparseTensor" else dense) + torch.eye(23)
    scale = dense.sum(1).rsqrt()
    expected = scale[:, None] * dense * scale @ conv.lin(data.x) + conv.bias
    assert_same(*(torch.autograd.grad(y.square().sum(), weight) for y in (out, expected)))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_a_directed_graph(flow):
    index = torch.tensor([[0, 0, 1], [1, 2, 2]])
    for weight in (None, torch.rand(3, **DOUBLE)):
        compare_with_pyg(gcn(4, 3, flow=flow), torch.randn(3, 4, **DOUBLE), index, weight)


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("num_chunks", [1, 3])
def test_tiny_graphs(num_chunks):
    for nodes, edges, width, classes in [
        (5, 0, 3, 2),
        (1, 0, 3, 2),
        (1, 2, 1, 2),
        (0, 0, 3, 2),
        (7, 12, 2, 1),
        (2, 3, 2, 5),
    ]:
        data = random_data(nodes, edges, width)
        for weight in (None, data.edge_weight):
            compare_with_pyg(
                gcn(width, classes), data.x, data.edge_index, weight, num_chunks=num_chunks
            )


@pytest.mark.ranks(2)
def test_learnable_weights_on_a_large_graph():
    """A dense gradient would take 320 GB."""
    data, before = random_data(200_000, 600_000, 4), psutil.Process().memory_info().rss
    data.edge_index[1, 2:8] += 1  # Which of two loops on one node counts is not defined here.
    compare_with_pyg(gcn(4, 3), data.x, data.edge_index, data.edge_weight, tol=1e-9)
    assert psutil.Process().memory_info().rss - before < 2**30


@pytest.mark.ranks(1, 2)
def test_negative_degrees():
    conv, x = pn.TPGCNConv(2, 2), divide(torch.ones(3, 2))
    index = torch.tensor([[0, 1], [1, 2]])
    assert conv(x, index, torch.tensor([1.0, -0.5])).isfinite().all()
    with pytest.raises(ValueError, match="Negative edge weights give node 2 the degree -2"):
        conv(x, index, torch.tensor([1.0, -3.0]))


@pytest.mark.ranks(1, 2)
def test_new_and_edited_graphs():
    data, conv = random_data(), gcn(5, 3)
    ours, x = pn.parallelize(copy.deepcopy(conv)), divide(data.x)
    index, weight = data.edge_index, data.edge_weight
    edits = [
        lambda: None,
        lambda: index[0].copy_(index[0].roll(1)),
        lambda: index.numpy().put(0, 22),
        lambda: weight.mul_(2),
        lambda: weight.data[:9].zero_(),
    ]
    for edit in edits:
        edit()
        assert_same(ours(x, index, weight), conv(data.x, index, weight))
    assert_same(ours(x, index[:, :50]), conv(data.x, index[:, :50]))


@pytest.mark.ranks(1, 2)
def test_cached_keeps_the_first_graph():
    data, conv = random_data(), gcn(5, 3, cached=True)
    ours, x = pn.parallelize(copy.deepcopy(conv)), divide(data.x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index in (data.edge_index, data.edge_index.clone()):
            assert_same(ours(x, index), conv(data.x, index))
        assert not caught
        other = data.edge_index[:, :40]
        for _ in range(2):
            assert_same(ours(x, other), conv(data.x, other))
    assert ["cached=True" in str(warning.message) for warning in caught] == [True]
    assert_same(pn.parallelize(copy.deepcopy(conv))(x, other), conv(data.x, other))
    assert_same(copy.deepcopy(ours)(x, other), conv(data.x, other))
    ours.register_message_forward_hook(lambda *args: None)  # PyG's code reads our cache.
    assert_same(ours(x, other), conv(data.x, other))
    ours.reset_parameters()
    assert ours._cached_edge_index is None


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("everywhere", [True, False])
def test_bad_graphs_fail_on_every_rank(everywhere):
    conv, x = pn.TPGCNConv(2, 2), divide(torch.ones(4, 2))
    good = torch.tensor([[0, 1, 2], [1, 2, 3]])
    for graph, message in [
        ((good - 1,), "names node -1"),
        ((good + 1,), "names node 4"),
        ((good.float(),), "torch.float32"),
        ((good.t(),), r"got \[3, 2\]"),
        ((good.tolist(),), "got list"),
        ((good, torch.ones(5)), r"3 edges \(got shape \[5\]\)"),
        ((torch.eye(5).to_sparse(),), r"shape \[5, 5\]"),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            conv(x, *(graph if everywhere or rank() == size() - 1 else (good,)))
    assert_same(conv(x, good), conv(x.full(), good), 1e-6)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_on_a_star(dtype, autocast):
    """A sum kept in these types would stall at 2,048 or 256."""
    index = torch.stack([torch.arange(1, 10_001), torch.zeros(10_000, dtype=torch.long)])
    index, x = torch.cat([index, index.flip(0)], 1), (torch.rand(10_001, 4) + 1).to(dtype).float()
    for normalize, chunks in product([True, False], [1, 2]):
        conv = GCNConv(4, 3, normalize=normalize)
        conv.lin.weight.data = (conv.lin.weight.data.abs() / 2).to(dtype).float()
        expected = conv(x.requires_grad_(), index)
        ours = pn.parallelize(copy.deepcopy(conv).to(torch.float32 if autocast else dtype))
        ours.propagator = pn.ChunkedPropagator(chunks)
        features = divide(x if autocast else x.to(dtype))
        with torch.autocast("cpu", dtype, enabled=autocast):
            out = ours(features, index)
        assert out.dtype == features.dtype
        for actual, wanted in [
            (out, expected),
            (*torch.autograd.grad(out.sum(), features), *torch.autograd.grad(expected.sum(), x)),
        ]:
            tol = 2 * torch.finfo(dtype).eps
            torch.testing.assert_close(whole(actual).float(), wanted, rtol=tol, atol=0)


@pytest.mark.ranks(1, 2)
def test_copies_and_files():
    data, conv = random_data(), gcn(5, 3, cached=True)
    ours, x = pn.parallelize(copy.deepcopy(conv)), divide(data.x)
    expected = ours(x, data.edge_index)
    torch.save(ours, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    stock, fresh = gcn(5, 3), pn.TPGCNConv(5, 3).double()
    stock.load_state_dict(ours.state_dict())
    fresh.load_state_dict(stock.state_dict())
    assert_same(expected, stock(data.x, data.edge_index))
    for model in (copy.deepcopy(ours), loaded, fresh):
        assert_same(model(x, data.edge_index), expected.full())


def test_one_seed_gives_pyg_s_initial_values():
    states = []
    for layer in (GCNConv, pn.TPGCNConv):
        torch.manual_seed(3)
        states.append(layer(5, 4).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_plain_tensors_never_communicate():
    data, conv = random_data(), pn.TPGCNConv(5, 3).double()
    with traffic() as sent:
        conv(data.x, data.edge_index).sum().backward()
    assert sent == []


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("options", [{"aggr": "max"}, {"aggr": "mean"}, {"aggr": "softmax"}])
def test_other_aggregations_run_by_blocks(options):
    data = random_data()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = compare_with_pyg(gcn(5, 3, **options), data.x, data.edge_index, data.edge_weight)
        ours(divide(data.x), data.edge_index)
    assert not caught


@pytest.mark.ranks(2)
def test_overrides_hooks_and_batches_are_honoured():
    data = random_data()

    def message(self, x_j, edge_weight):
        return x_j * x_j

    stock, ours = (
        type("Own", (base,), {"message": message})(5, 3) for base in (GCNConv, pn.TPGCNConv)
    )
    ours.load_state_dict(stock.state_dict())
    assert_same(
        ours.double()(divide(data.x), data.edge_index), stock.double()(data.x, data.edge_index)
    )
    assert type(pn.parallelize(stock)).__name__ == "Own"

    conv = gcn(5, 8)
    conv.lin.register_forward_hook(lambda module, inputs, out: out.tanh())
    compare_with_pyg(conv, data.x, data.edge_index)
    conv.aggr_module.register_forward_hook(lambda module, inputs, out: out * 3)
    compare_with_pyg(conv, data.x, data.edge_index)
    conv.register_aggregate_forward_hook(lambda module, inputs, out: out * 2)
    compare_with_pyg(conv, data.x, data.edge_index)
    compare_with_pyg(gcn(5, 3), torch.stack([data.x, -data.x]), data.edge_index)
    compare_with_pyg(gcn(5, 3, decomposed_layers=2), data.x, data.edge_index)


def test_a_cached_layer_can_be_traced():
    data, layer = random_data(), pn.TPGCNConv(5, 3, cached=True).double()
    expected = layer(data.x, data.edge_index)
    traced = torch.jit.trace(layer, (data.x, data.edge_index))
    assert_same(traced(data.x, data.edge_index), expected)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_cached_layer_follows_a_new_flow(weighted):
    data, conv = random_data(), gcn(5, 3, cached=True)
    graph = (data.edge_index, data.edge_weight if weighted else None)
    ours, by_rows = (pn.parallelize(copy.deepcopy(conv)) for _ in range(2))
    divided = pn.FeatureSlicedData.from_data(data, divide_edges=True)
    by_rows(divided.x, divided.edge_index)
    for flow in ("source_to_target", "target_to_source", "source_to_target"):
        results = []
        for layer, x in ((ours, divide(data.x)), (conv, data.x.clone())):
            layer.flow = flow
            out = layer(x.requires_grad_(), *graph)
            results.append((out, *torch.autograd.grad(out.sin().sum(), x)))
        assert_same(*results)
    if size() > 1:
        by_rows.flow = "target_to_source"
        with pytest.raises(ValueError, match="divided for the other 'flow'"):
            by_rows(divided.x, divided.edge_index)
