"""The Triton kernels against the CPU's: on a GPU if there is one, and else in the interpreter."""

import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch_geometric.nn import GATv2Conv, GCNConv, SAGEConv
from torch_geometric.utils import coalesce, remove_self_loops, to_undirected

import pyg_neutron as pn
from pyg_neutron import kernels
from pyg_neutron.graph import read_edges, topology
from pyg_neutron.graph.attention import attention_graph
from pyg_neutron.kernels import digest
from pyg_neutron.kernels.counter import Key, draw_key
from pyg_neutron.kernels.cuda import compiler, locality, segments
from pyg_neutron.kernels.keys import EdgeDropout, Keys
from pyg_neutron.kernels.matrix import Matrix, RowOrder, sum_dtype
from pyg_neutron.ops.attention import attend
from pyg_neutron.ops.phases import edge_scores, edge_softmax, weighted_sum

from support import (
    DOUBLE,
    assert_same,
    compare_with_pyg,
    cuda_code,
    in_triton,
    random_data,
    skip_without_float64_dot,
)

pytest.importorskip("triton")

GPU = torch.cuda.is_available()
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
# Triton's interpreter cannot compute in bfloat16.
TYPES = [torch.float64, torch.float32, torch.float16, *[torch.bfloat16] * GPU]


def compare(run, *inputs, tol):
    """`run` on the CPU kernels, and on Triton's."""
    device = "cuda" if GPU else "cpu"
    expected = run(*tree_map_only(torch.Tensor, torch.clone, inputs))
    with in_triton():
        actual = run(*tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), inputs))
    results = tree_map_only(torch.Tensor, lambda x: x.cpu().double(), (actual, expected))
    assert_same(*results, tol)


def awkward_edges(sources=9, targets=9):
    """A hub of 40 edges, other rows that are cut or not, repeats, loops, and two empty rows."""
    target = torch.tensor([2] * 40 + [0] * 5 + [3] * 4 + [4] + [5] * 2 + [7] * 9) % targets
    return torch.stack([torch.randint(sources - 1, target.shape), target])[:, torch.randperm(61)]


def awkward_matrix():
    source, target = awkward_edges()
    return Matrix(*kernels.compress(target, source, 9)[:2])


@pytest.mark.parametrize(("width", "dtype"), [(1, 0), (3, 1), (13, 2), (64, 1), (70, 0), (47, -1)])
@pytest.mark.parametrize("weights", ["none", "scales", "all", "all, under a budget"])
def test_spmm(width, dtype, weights):
    dtype = TYPES[dtype]
    a, wide = awkward_matrix(), sum_dtype(dtype)
    values, left, right, diagonal = (torch.randn(n, dtype=wide) for n in (61, 9, 9, 9))
    if weights != "none":
        a = a._replace(row_scale=left, col_scale=right, diagonal=diagonal)
    if "all" in weights:
        a = a._replace(values=values, low_memory="budget" in weights)

    def run(a, x):
        x = kernels.readable(x[:, 1:-1])
        out = torch.full(x.shape, torch.nan, device=x.device, dtype=wide)
        kernels.product(a)(x, out, False)
        kernels.product(a.rows(2, 7))(x, out[2:7], True)
        return out

    compare(run, a, torch.randn(9, width + 2).to(dtype), tol=TOLERANCE[wide])


@pytest.mark.parametrize(("width", "dtype"), [(1, 0), (6, 2), (47, 1), (300, 0), (64, -1)])
def test_sddmm(width, dtype):
    left, right = torch.randn(2, 9, width).to(TYPES[dtype])
    compare(kernels.sddmm, awkward_matrix(), left, right, tol=TOLERANCE[sum_dtype(left.dtype)])


@pytest.mark.parametrize(("width", "dtype"), [(1, 1), (5, 0), (70, 2), (32, -1)])
def test_maximum_and_its_ties(width, dtype):
    x = torch.randint(-3, 2, (9, width)).to(TYPES[dtype])
    x[1, 0], x[:, -1] = torch.nan, -torch.inf if width > 1 else x[:, -1]

    def run(a, x, weight):
        out = kernels.maximum(a, x := kernels.readable(x))
        return out, kernels.sum_ties(a, out, x), kernels.sum_ties(a, out, x, weight)

    weight = torch.randint(9, x.shape).to(sum_dtype(x.dtype))
    compare(run, awkward_matrix(), x, weight, tol=0)


def attention_inputs(heads, depth, width, edge_dim, edges, dtype, targets=9):
    """`value`, `source`, `target`, `att` and any features and their weight."""
    shapes = [(9, heads, width), (9, heads, depth), (targets, heads, depth), (heads, depth)]
    shapes += [(edges, edge_dim), (heads, depth, edge_dim)] if edge_dim else []
    tensors = [torch.randn(shape).div(shape[-1] ** 0.25).to(dtype) for shape in shapes]
    return [x.to(sum_dtype(dtype)) if at in (3, 5) else x for at, x in enumerate(tensors)]


def with_gradients(out, inputs):
    grads = torch.autograd.grad(out.sin().sum(), inputs, allow_unused=True)
    return [out, *(grad for grad in grads if grad is not None)]


ONE_PASS = {
    "GATv2": {"heads": 2, "depth": 4, "width": 4},
    "GATv2, odd and wide": {"heads": 1, "depth": 70, "width": 70, "dtype": torch.float32},
    "GATv2, own loops": {"heads": 3, "depth": 5, "width": 5, "loops": "implicit"},
    "GATv2, half": {"heads": 2, "depth": 8, "width": 8, "dtype": TYPES[-1], "loops": "listed"},
    "GAT, dropout": {"heads": 4, "depth": 1, "width": 3, "dropout": 0.3, "loops": "listed"},
    "GAT, features": {"heads": 2, "depth": 1, "width": 6, "edge_dim": 1, "targets": 6},
    "GATv2, everything": {"heads": 2, "depth": 3, "width": 3, "edge_dim": 3, "dropout": 0.5},
}
if GPU:
    ONE_PASS["GATv2, many features"] = {"heads": 1, "depth": 70, "width": 70, "edge_dim": 17}
    ONE_PASS["GATv2, very wide"] = {"heads": 2, "depth": 1500, "width": 1500}
    ONE_PASS["GATv2, wide features"] = {"heads": 4, "depth": 16, "width": 16, "edge_dim": 200}


def check_one_pass(
    heads, depth, width, dtype=torch.float64, loops=None, dropout=0, edge_dim=0, targets=9
):
    from pyg_neutron.kernels.cuda import one_pass

    if edge_dim and dtype == torch.float64:
        skip_without_float64_dot()
    index = awkward_edges(targets=targets)
    index = remove_self_loops(index)[0] if loops == "implicit" else index

    def run(index, inputs):
        graph = attention_graph(read_edges(index, None, (9, targets)), loops is not None)
        value, source, target, att, *edge_term = (x.requires_grad_() for x in inputs)
        keys = Keys(value if depth == width else source, target, att, 0.3, *edge_term)
        start = 2**32 - 70  # The positions pass a multiple of 2**32.
        drop = EdgeDropout(dropout, Key(2**31 + 5, 7), start, graph.num_edges) if dropout else None
        kernel = one_pass.OnePass
        with mock.patch.object(kernel, "forward", autospec=True, side_effect=kernel.forward) as ran:
            out = attend(graph, keys, value, drop)
        if kernels.backend(value) is kernels.cuda:
            assert graph.neighbours(False, bool(drop)).adds_loops == (loops == "implicit")
            assert ran.called
        return with_gradients(out, inputs)

    inputs = attention_inputs(heads, depth, width, edge_dim, 61, dtype, targets)
    compare(run, index, inputs, tol=10 * TOLERANCE[dtype])


@pytest.mark.parametrize("name", ONE_PASS)
def test_attention_in_one_pass(name):
    check_one_pass(**ONE_PASS[name])


@pytest.mark.parametrize("mask", [-1e9, -1e35, -torch.inf])
def test_attention_over_edges_that_are_all_masked(mask):
    def run(index, inputs):
        graph = attention_graph(read_edges(index, None, (9, 9)), False)
        value, source, target, att, *edge_term = (x.requires_grad_() for x in inputs)
        out = attend(graph, Keys(source, target, att, 0.25, *edge_term), value, None)
        return with_gradients(out, [value]) if mask > -torch.inf else out

    inputs = attention_inputs(2, 1, 3, 1, 61, torch.float32)[:3]
    features = torch.full((61, 1), mask)
    features[20:30] = 0  # Some pieces of the hub.
    inputs += [torch.ones(2, 1), features, torch.ones(2, 1, 1)]
    compare(run, awkward_edges(), inputs, tol=1e-5)


PHASES = ["score softmax sum", "score softmax", "softmax sum", "score", "score features", "sum"]


@pytest.mark.parametrize("phases", PHASES)
@pytest.mark.parametrize("triton", [True, False])
def test_attention_in_phases(phases, triton):
    if triton and "features" in phases:
        skip_without_float64_dot()

    def run(index, inputs):
        graph = attention_graph(read_edges(index, None, (9, 6)), False)
        scores, value, source, target, att, *edge_term = (x.requires_grad_() for x in inputs)
        scores = Keys(source, target, att, 0.3, *edge_term) if "score" in phases else scores
        with mock.patch.object(compiler, "has_triton", lambda: triton):
            if "softmax" in phases:
                out = edge_softmax(graph, scores)
            else:
                out = edge_scores(graph, scores) if "score" in phases else scores
            out = weighted_sum(graph, out, value) if "sum" in phases else out
            return with_gradients(out, inputs)

    inputs = attention_inputs(2, 5, 3, 2 * ("features" in phases), 61, torch.float64, targets=6)
    compare(run, awkward_edges(targets=6), [torch.randn(61, 2, **DOUBLE), *inputs], tol=1e-11)


def test_one_pass_saves_nothing_for_an_edge():
    data, saved = random_data(6, 80).to("cuda" if GPU else "cpu"), []
    conv = pn.TPGATv2Conv(5, 2, heads=2, dropout=0.2).to(data.x)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with in_triton(), hooks:
        conv(data.x, data.edge_index).relu_().sum().backward()
    assert max(x.numel() for x in saved) <= 8 * data.num_nodes < data.num_edges


@pytest.mark.parametrize("start", [0, 2**31 - 9, 2**32 - 40, 2**40 + 3])
@pytest.mark.parametrize("dtype", TYPES)
def test_dropout_has_the_same_bits(start, dtype):
    run = partial(kernels.dropout, p=0.3, key=draw_key(), start=start)
    compare(run, torch.randn(2500).to(dtype), tol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_a_fingerprint_has_the_same_bits(dtype):
    words = torch.randint(-(2**31), 2**31, (9001,), device="cuda" if GPU else "cpu").to(dtype)
    assert torch.equal(digest.fold(words, 4096), digest.fold.__wrapped__(words, 4096))
    assert not compiler.failures


def test_segments_cover_each_entry_once_and_a_hub_is_cut():
    degree = torch.tensor([3, 0, 10_000, 64, 65, 0])
    a = Matrix(torch.cat([degree[:1] * 0, degree.cumsum(0)]), torch.zeros(int(degree.sum())))
    for rows in (a, a.rows(2, 5), a._replace(order=RowOrder(torch.tensor([1, 0, 2, 0, 1, 1])))):
        found = segments.segments_of(rows)
        owners = torch.full(a.col.shape, -1)
        for start, length, row in zip(*found[:3], strict=True):
            assert (owners[start : start + length] == -1).all() and length <= 64
            owners[start : start + length] = row + rows.first_row
        expected = torch.arange(6).repeat_interleave(degree)
        assert torch.equal(owners[found.entries], expected[found.entries])
        assert sorted(found.slot.tolist()) == list(
            range(found.num_pieces - found.total, found.num_pieces)
        )


def communities(count=8, size=32):
    """Nodes are in community `id % count`, and no edge leaves one."""
    first = torch.randint(count * size, (8 * count * size,))
    second = torch.randint(size, first.shape) * count + first % count
    return to_undirected(torch.stack([first, second]))


def test_the_order_finds_communities_and_leaves_the_generator_alone():
    index = communities().to("cuda" if GPU else "cpu")
    a, state = read_edges(index, None, (256, 256)).topology.matrix(1), torch.get_rng_state()
    with mock.patch.object(locality, "GROUP", 8), nullcontext() if GPU else cuda_code():
        groups, again = (locality.row_groups([a] * 4, 256).cpu() for _ in range(2))
    assert torch.equal(groups, again) and torch.equal(state, torch.get_rng_state())
    assert len(set(zip(groups.tolist(), [i % 8 for i in range(256)], strict=True))) <= 32


@pytest.mark.parametrize("layer", [GATv2Conv, GCNConv, partial(SAGEConv, aggr="max")])
def test_only_a_large_graph_that_lasts_gets_an_order_which_changes_no_bit(layer):
    index = communities(2, 4).to(device := "cuda" if GPU else "cpu")
    conv = pn.parallelize(layer(2, 2)).to(device)
    x = torch.randn(8, 2, device=device, requires_grad=True)

    def step(index):
        out = conv(x, index)
        order = read_edges(index, None, (8, 8)).topology.row_order(1)
        return order.groups is not None, with_gradients(out, [x, *conv.parameters()])

    with (
        in_triton(),
        mock.patch.multiple(topology, ORDER_NODES=8, ORDER_EDGES=20, ORDER_CALLS=1),
        mock.patch.object(segments, "WINDOW", 2),
        mock.patch.object(kernels.cuda, "row_groups", lambda *_: x[:, 0].argsort().int() % 3),
    ):
        (before, first), (after, second), small = step(index), step(index), index[:, :9].clone()
        assert (before, after) == (False, True)
        assert_same(second, first, tol=0)
        conv(x, small), conv(x, small)
        assert read_edges(small, None, (8, 8)).topology.row_order(1).groups is None


def test_a_symmetric_graph_is_found_without_a_sort():
    index = communities()
    others = [index[:, 1:], index[:, torch.randperm(index.size(1))], coalesce(index % 200)[:, :-1]]
    with cuda_code(), mock.patch.object(topology, "SYMMETRY_BLOCK", 100):
        with mock.patch.object(kernels, "compress", side_effect=AssertionError):
            found = pn.Graph(index)._topology
            assert found.csr(0) is found.csr(1)
        assert not any(pn.Graph(x, 256)._topology._hashes_as_symmetric() for x in others)


@pytest.mark.parametrize("broken", ["", "backward_kernel", "join_kernel"])
def test_a_kernel_that_does_not_compile_falls_back_with_one_warning(broken):
    from pyg_neutron.kernels.cuda.triton_attention import backward_kernel

    data = random_data(5, 24).to("cuda" if GPU else "cpu")
    kind = type(backward_kernel)
    start = kind.__getitem__

    def refuse(kernel, grid):
        if broken in kernel.fn.__name__:
            raise RuntimeError("ptxas is too old")
        return start(kernel, grid)

    with (
        in_triton(),
        mock.patch.object(kind, "__getitem__", refuse),
        mock.patch.dict(compiler.failures),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for conv in (GATv2Conv(5, 7), GCNConv(5, 2), SAGEConv(5, 2, "max")):
            compare_with_pyg(conv.to(data.x), data.x, data.edge_index)
    (message,) = [str(w.message) for w in caught if "Triton" in str(w.message)]
    assert "cuSPARSE" in message and "ptxas is too old" in message


def test_a_gpu_that_is_too_small_names_the_budget():
    data, full = random_data(), torch.OutOfMemoryError("CUDA out of memory")
    for owner, name in ((kernels, "compress"), (segments, "_build")):
        with (
            cuda_code(triton=True),
            mock.patch.object(owner, name, side_effect=full),
            pytest.raises(torch.OutOfMemoryError, match=r"memory_budget.*CUDA out of memory"),
        ):
            pn.propagate(data.x, data.edge_index.clone())
