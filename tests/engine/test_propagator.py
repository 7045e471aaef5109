from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch_geometric.utils import scatter

import pyg_neutron as pn
from pyg_neutron import kernels
from pyg_neutron.distributed import Group
from pyg_neutron.engine.exchanges import Transfer
from pyg_neutron.kernels.cuda import segments

from support import (
    DOUBLE,
    assert_same,
    cuda_code,
    divide,
    needs_interpreter,
    random_data,
    spread,
    traffic,
)


def reference(x, edge_index, weight, reduce):
    messages = x[edge_index[0]] * (1 if weight is None else weight.view(-1, *[1] * (x.dim() - 1)))
    return scatter(messages, edge_index[1], 0, len(x), reduce)


def check(propagator, data, reduce, weighted):
    results = []
    for run, convert in ((propagator, divide), (reference, torch.clone)):
        x = convert(data.x).requires_grad_()
        weight = data.edge_weight.clone().requires_grad_() if weighted else None
        out = run(x, data.edge_index, weight, reduce=reduce)
        inputs = [x, weight][: 1 + weighted]
        first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), inputs)
        results.append((out, first, second))
    assert_same(*results)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("num_chunks", [1, 2, 5])
def test_values_and_two_derivatives(num_chunks):
    for reduce, weighted, (nodes, width) in spread(
        product(["sum", "mean"], [False, True], [(23, 9), (3, 2), (12, 47)])
    ):
        propagator = pn.ChunkedPropagator(num_chunks, overlap=reduce == "sum")
        check(propagator, random_data(nodes, features=width), reduce, weighted)


@pytest.mark.ranks(1, 4)
def test_cuda_code_with_more_edges_than_one_call_takes():
    """With the limit of 2**31 lowered."""
    with cuda_code(), mock.patch.object(kernels.cuda.cusparse, "MAX_ENTRIES", 11):
        for num_chunks, weighted in product([1, 2], [False, True]):
            check(pn.ChunkedPropagator(num_chunks), random_data(), "mean", weighted)


@needs_interpreter
@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["auto", "cusparse"])
def test_each_backend_serves_every_chunk_and_every_derivative(backend):
    cusparse = kernels.cuda.cusparse
    with (
        cuda_code(triton=True),
        mock.patch.object(cusparse, "product", wraps=cusparse.product) as library,
        mock.patch.object(segments, "_build", wraps=segments._build) as ours,
    ):
        check(pn.ChunkedPropagator(2, backend=backend), random_data(6, 12), "mean", True)
    assert (ours.called, library.called) == (backend == "auto", backend == "cusparse")


@pytest.mark.ranks(3)
def test_other_shapes_and_uneven_rows():
    data = random_data()
    for shape in [(40,), (40, 2, 3)]:
        x = torch.randn(shape, **DOUBLE)
        out = pn.ChunkedPropagator(2)(divide(x)[2:25], data.edge_index)
        assert_same(out, reference(x[2:25], data.edge_index, None, "sum"))


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("overlap", [True, False])
def test_exchanges_are_outstanding_while_chunks_are_computed(overlap):
    data, outstanding, seen = random_data(60, 600, 8), set(), []
    exchange, prepare = dist.all_to_all_single, kernels.product

    class Watched:
        def __init__(self, *args, **kwargs):
            self.work = exchange(*args, **kwargs)
            outstanding.add(self)

        def wait(self, *timeout):
            self.work.wait(*timeout)
            outstanding.discard(self)

        def is_completed(self):
            return self.work.is_completed()

    def watched_product(matrix):
        multiply = prepare(matrix)
        return lambda *args: (seen.append(len(outstanding)), multiply(*args))

    x = divide(data.x).requires_grad_()
    with (
        mock.patch.object(dist, "all_to_all_single", Watched),
        mock.patch.object(kernels, "product", watched_product),
        # As on a slow link. Otherwise the counts would depend on the other ranks' pace.
        mock.patch.object(Transfer, "is_ready", lambda transfer: transfer.trade is None),
    ):
        out = pn.ChunkedPropagator(2, overlap)(x, data.edge_index)
        forward = list(seen)
        out.square().sum().backward()
    assert_same(out, reference(data.x, data.edge_index, None, "sum"))
    for counts in (forward, seen[len(forward) :]):
        if overlap:  # Only the first piece of the last part has nothing to hide.
            assert counts[0] > 0
            assert counts.count(0) == 1
        else:
            assert set(counts) == {0}


@pytest.mark.ranks(2)
def test_a_rank_computes_before_the_other_has_sent(tmp_path):
    """Rank 1 holds its features back until rank 0 has finished a chunk."""
    store = dist.FileStore(str(tmp_path / "store"), 2)
    data, exchange, prepare, finished = (
        random_data(60, 600, 8),
        dist.all_to_all_single,
        kernels.product,
        [],
    )

    def held_back(out, x, *args, **kwargs):
        if dist.get_rank() == 1 and x.nbytes > 200:
            finished.append(store.get("computed"))
        return exchange(out, x, *args, **kwargs)

    def announcing(matrix):
        multiply = prepare(matrix)
        return lambda *args: (multiply(*args), store.set("computed", "yes"))

    x = divide(data.x)
    with (
        mock.patch.object(dist, "all_to_all_single", held_back),
        mock.patch.object(kernels, "product", announcing),
    ):
        out = pn.ChunkedPropagator(2)(x, data.edge_index)
    assert bool(finished) == (dist.get_rank() == 1)
    assert_same(out, reference(data.x, data.edge_index, None, "sum"))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("num_chunks", [1, 2])
def test_short_rows_are_packed_by_a_kernel(num_chunks):
    with mock.patch.object(kernels, "MANY_ROWS", 1):
        check(pn.ChunkedPropagator(num_chunks), random_data(), "mean", False)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("num_chunks", [1, 2])
def test_bfloat16_halves_the_exchanges(num_chunks):
    data, found = random_data(300, 900, 48), []
    for wire in (None, torch.bfloat16):
        layer, x = pn.TPAPPNP(2, 0.1), divide(data.x.float()).requires_grad_()
        layer.propagator = pn.ChunkedPropagator(num_chunks, exchange_dtype=wire)
        with traffic() as sent:
            out = layer(x, data.edge_index)
            out.sin().sum().backward()
        found.append((out.full(), x.grad.full(), sum(count for count in sent if count > 200)))
    exact, rounded = found
    assert_same(rounded[:2], exact[:2], tol=2e-2)
    assert rounded[2] * 2 == exact[2]


@pytest.mark.ranks(2, 3, 4)
def test_between_hosts_messages_go_from_rank_to_rank():
    with (
        mock.patch.object(Group.join(), "spans_hosts", True),
        mock.patch.object(dist, "isend", wraps=dist.isend) as isend,
    ):
        for num_chunks, (nodes, width) in spread(product([1, 3], [(23, 9), (3, 2)])):
            check(pn.ChunkedPropagator(num_chunks), random_data(nodes, features=width), "sum", True)
        x = torch.arange(20, dtype=torch.bfloat16).view(10, 2)
        assert_same(divide(x)[torch.tensor([9, 0, 4])], x[[9, 0, 4]], tol=0)
    assert isend.called


def test_bad_settings():
    with pytest.raises(ValueError, match=r"got torch\.float16"):
        pn.ChunkedPropagator(exchange_dtype=torch.float16)
    with pytest.raises(ValueError, match=r"auto, cusparse \(got 'triton'"):
        pn.ChunkedPropagator(backend="triton")
    with pytest.raises(ValueError, match="got 0"):
        pn.ChunkedPropagator(0)
    with pytest.raises(ValueError, match="got 'median'"):
        pn.propagate(torch.ones(2, 2), torch.tensor([[0], [1]]), reduce="median")
