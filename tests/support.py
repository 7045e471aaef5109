"""Small graphs, and comparisons with single-process PyG."""

import copy
import random
import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, SAGEConv
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor

import pyg_neutron as pn
from pyg_neutron import kernels
from pyg_neutron.engine.messages import evaluation
from pyg_neutron.kernels.cpu import fused
from pyg_neutron.kernels.cuda import compiler
from pyg_neutron.nn import passing
from pyg_neutron.ops import blocks
from pyg_neutron.tensor.node_view import NodeView

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
DOUBLE = {"dtype": torch.float64}
FORMS = ["int64", "int32", "strided", "EdgeIndex", "Graph", "coo", "csr"]
FORMS += ["SparseTensor"] * WITH_TORCH_SPARSE

# PyG generates a class's `propagate` for its first instance, whose aggregation must be usual.
GCNConv(1, 1), SAGEConv(1, 1)

needs_interpreter = pytest.mark.skipif(
    torch.cuda.is_available() or not kernels.cuda.has_triton(), reason="needs Triton's interpreter"
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_stand_in = pytest.mark.skipif(
    not hasattr(torch._C, "_acc") or torch.cuda.is_available(),
    reason="needs torch's Python devices",
)


def real_data(name, folder):
    """A copy of a real graph's files, since PyG writes beside them."""
    if not (SHARED_DATA / name).is_dir():
        pytest.skip(f"needs the {name} files")
    shutil.copytree(SHARED_DATA / name, folder / name)
    (folder / name).chmod(0o755)
    return str(folder)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def effort(count):
    """How many seeded cases to run. Each number of ranks draws others, and more cost more."""
    return count // size()


def spread(cases):
    """All cases on 1 and 2 ranks. 3 and 4 ranks, which take turns on two cores, share them out."""
    cases = list(cases)
    if size() < 3:
        return cases
    random.Random(0).shuffle(cases)
    return cases[size() % 2 :: 2]


def divide(x):
    """A NodeTensor with the values of `x`, which it does not share."""
    data = pn.FeatureSlicedData.from_data(Data(x=x.detach().clone(), num_nodes=len(x)))
    return data.x.detach().requires_grad_(x.requires_grad)


def partitioned(x):
    """As `divide`, with the rows dealt out at random."""
    owners = torch.randint(size(), (len(x),), generator=torch.Generator().manual_seed(len(x)))
    data = Data(x=x.detach().clone(), num_nodes=len(x))
    data = pn.FeatureSlicedData.from_data(data, divide_edges=True, partition=owners)
    return data.x.detach().requires_grad_(x.requires_grad)


def whole(x):
    if isinstance(x, NodeView):
        return x.rows.full().movedim(0, x.axis)
    return x.full() if isinstance(x, pn.NodeTensor) else x


def assert_same(actual, expected, tol=1e-10, what=""):
    if isinstance(expected, tuple | list):
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b, tol, what)
        return
    actual = whole(actual)
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        actual, expected = (x.detach().clone().to_dense() for x in (actual, expected))
    torch.testing.assert_close(
        actual, expected, rtol=tol, atol=tol, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


def on_all_ranks(value):
    """Each rank's `value`."""
    found = [value] * size()
    if size() > 1:
        dist.all_gather_object(found, value)
    return found


def assert_equal_on_all_ranks(tensors):
    found = on_all_ranks([x.detach() for x in tensors])
    for other in found:
        assert_same(other, found[0], tol=0)


def assert_same_gradients(model, reference, tol=1e-10):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad, tol, name)


def random_data(nodes=23, edges=90, features=5, classes=3):
    """A directed graph, unsorted, with repeated edges, self-loops and an isolated node."""
    edge_index = torch.randint(max(1, nodes - 1), (2, edges))
    if edges > 8:
        edge_index[:, 1] = edge_index[:, 5]
        edge_index[1, 2:4] = edge_index[0, 2:4]
        edge_index[:, 7] = edge_index[:, 2]
    return Data(
        x=torch.randn(nodes, features, **DOUBLE),
        y=torch.randint(classes, (nodes,)),
        edge_index=edge_index,
        edge_weight=torch.rand(edges, **DOUBLE) + 0.1,
        train_mask=torch.arange(nodes) % 3 != 1,
    )


def in_form(form, edge_index, weight, nodes):
    """The graph arguments of a layer. `nodes` is a number, or sources and destinations."""
    sizes = (nodes, nodes) if isinstance(nodes, int) else nodes
    if form == "SparseTensor":
        return SparseTensor.from_edge_index(edge_index.flip(0), weight, sizes[::-1]), None
    if form in ("coo", "csr", "csc"):
        values = torch.ones(edge_index.size(1), **DOUBLE) if weight is None else weight
        adj_t = torch.sparse_coo_tensor(edge_index.flip(0), values, sizes[::-1]).coalesce()
        return adj_t if form == "coo" else getattr(adj_t, f"to_sparse_{form}")(), None
    return {
        "int64": lambda: edge_index,
        "int32": edge_index.int,
        "strided": lambda: edge_index.t().contiguous().t(),
        "EdgeIndex": lambda: EdgeIndex(edge_index, sparse_size=sizes),
        "Graph": lambda: pn.Graph(edge_index, sizes),
    }[form](), weight


def compare_with_pyg(
    reference, *args, divided=1, num_chunks=None, plain=False, tol=1e-10, **kwargs
):
    """Outputs and all gradients of the parallelized copy of a model.

    The first `divided` arguments, which may be pairs, become NodeTensors.
    """
    model = pn.parallelize(copy.deepcopy(reference))
    for module in model.modules():
        if hasattr(module, "propagator"):
            module.propagator = pn.ChunkedPropagator(num_chunks)

    def run(module, convert):
        inputs = []

        def leaf(x, as_nodes):
            if isinstance(x, tuple):
                return tuple(leaf(item, as_nodes) for item in x)
            if module is reference and type(x) is torch.Tensor and x.dtype == torch.int32:
                return x.long()  # On torch 2.13, PyG's own gradient is wrong for int32 ids.
            if (
                type(x) is not torch.Tensor
                or x.layout != torch.strided
                or not x.is_floating_point()
            ):
                return x
            inputs.append((convert(x) if as_nodes else x.detach().clone()).requires_grad_())
            return inputs[-1]

        given = [leaf(x, at < divided) for at, x in enumerate(args)]
        out = module(*given, **{key: leaf(x, False) for key, x in kwargs.items()})
        seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), dtype=out.dtype)
        (out * seed.to(out.device)).sum().backward()
        return out, [x.grad for x in inputs]

    reference.zero_grad()
    expected = run(reference, lambda x: x.detach().clone())
    actual = run(model, (lambda x: x.detach().clone()) if plain else divide)
    assert isinstance(actual[0], pn.NodeTensor) != plain
    assert_same(actual, expected, tol)
    assert_same_gradients(model, reference, tol)
    return model


@contextmanager
def traffic():
    """Lists the bytes that this rank hands to each collective. The collectives still run."""
    sent = []

    def spy(name, position):
        real = getattr(dist, name)

        def record(*args, **kwargs):
            sent.append(args[position].nbytes)
            return real(*args, **kwargs)

        return mock.patch.object(dist, name, record)

    with spy("all_to_all_single", 1), spy("all_reduce", 0), spy("broadcast", 0):
        yield sent


@contextmanager
def bytes_to_others():
    """Lists the bytes that leave this rank in each all-to-all and broadcast. They still run."""
    sent, exchange, broadcast = [], dist.all_to_all_single, dist.broadcast

    def all_to_all(out, x, receive, send, group, **options):
        sent.append(sum(send) - send[rank()])
        return exchange(out, x, receive, send, group, **options)

    def to_all(x, group_src, **options):
        sent.append(x.nbytes * (size() - 1) * (group_src == rank()))
        return broadcast(x, group_src=group_src, **options)

    with mock.patch.multiple(dist, all_to_all_single=all_to_all, broadcast=to_all):
        yield sent


@contextmanager
def counting_products():
    """Lists the width of each sum or maximum over neighbours that this rank's CPU computes."""
    widths, product, maximum = [], kernels.cpu.product, kernels.cpu.maximum

    def counted(matrix):
        run = product(matrix)
        return lambda x, *args, **kwargs: (widths.append(x.size(1)), run(x, *args, **kwargs))[1]

    def largest(matrix, x, out):
        widths.append(x.size(1))
        maximum(matrix, x, out)

    with mock.patch.multiple(kernels.cpu, product=counted, maximum=largest):
        yield widths


@contextmanager
def float64_by_default():
    """Some of PyG's modules make tensors of the default type."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def in_blocks(nbytes=4000):
    """Makes a small graph take the way of a large one, in blocks of a few edges."""
    with (
        mock.patch.object(passing, "SMALL", 0),
        mock.patch.multiple(blocks, CPU_BYTES=nbytes, GPU_BYTES=nbytes),
        mock.patch.object(evaluation, "compiled", lambda *_: "compiling is off"),
    ):
        yield


@contextmanager
def as_large():
    """Makes a small graph take the way of a large one, in several tasks for the threads."""
    with mock.patch.object(passing, "SMALL", 0), mock.patch.object(fused, "TASK", 32):
        yield


@contextmanager
def all_fused():
    """As `as_large`, and it fails unless every message is compiled."""
    with as_large(), pn.report() as report:
        yield report
    lines = str(report).splitlines()[1:]
    assert lines and all(" fused " in line or " gathered " in line for line in lines), str(report)


MOVES = ("empty", "copy", "clone", "zero", "cat")


class Arithmetic(TorchDispatchMode):
    """Counts the floats that torch computes on this rank, and those of its largest tensor."""

    def __init__(self):
        super().__init__()
        self.elements = self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        is_work = not func.is_view and "c10d" not in func.namespace
        for x in out if isinstance(out, tuple | list) else [out]:
            if is_work and type(x) is torch.Tensor and x.is_floating_point() and not x.is_meta:
                count = x.numel() if x.layout == torch.strided else x._nnz()
                self.elements += count * (not any(word in func.__name__ for word in MOVES))
                self.largest = max(self.largest, count)
        return out


@contextmanager
def cuda_code(triton=False):
    """Sends CPU tensors through the kernels that CUDA tensors take.

    These are Triton's, in its slow interpreter, or else their forms in torch's operations.
    """
    with (
        mock.patch.object(kernels, "backend", lambda x: kernels.cuda),
        mock.patch.object(compiler, "has_triton", lambda: triton),
    ):
        yield
    assert not compiler.failures


def skip_without_float64_dot():
    """Attention with edge features then falls back to torch's operations, with a warning."""
    pytest.importorskip("triton", "3.5")


@contextmanager
def _few_programs():
    """The interpreter's time goes by the program, whatever the size of its tile."""
    from pyg_neutron.kernels.cuda import one_pass, triton_fused

    tile_for = one_pass.tile_for
    with (
        mock.patch.object(
            one_pass, "tile_for", lambda *sizes: tile_for(*sizes)._replace(segments=16, unroll=2)
        ),
        mock.patch.multiple(
            triton_fused, tile_for=lambda *_: triton_fused.Tile(16, 2, 1), PROGRAMS=1, PARTIAL=1
        ),
    ):
        yield


@contextmanager
def in_triton():
    """On a GPU if there is one, and else in the interpreter.

    Rows of more than 4 entries are cut, and the smallest input is worth packing.
    """
    from pyg_neutron.kernels.cuda import segments, triton_spmm
    from pyg_neutron.ops import one_pass

    with (
        nullcontext() if torch.cuda.is_available() else cuda_code(triton=True),
        nullcontext() if torch.cuda.is_available() else _few_programs(),
        mock.patch.object(segments, "segment_limit", lambda entries: 4),
        mock.patch.multiple(triton_spmm, PACK_ENTRIES=0, SCALE_DEGREE=4),
        mock.patch.object(one_pass, "PADDED_EDGES", 0),
    ):
        yield


def randomized(model):
    """In float64, and with no bias left at zero."""
    for name, parameter in model.double().named_parameters():
        if name.endswith(("bias", "eps")):
            torch.nn.init.normal_(parameter)
    return model
