"""Under a budget, nothing that is nodes by width stays in memory, whatever the strategy."""

import copy
import errno
import os
import tempfile
from functools import reduce
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import pyg_neutron as pn
from pyg_neutron.data.budgeting import budget_of, laid_out_in_files
from pyg_neutron.distributed.placement import Placement
from pyg_neutron.engine.attention_rounds import AttentionInRounds
from pyg_neutron.storage import arrays, host
from pyg_neutron.storage.streamed import Source, streams

from support import DOUBLE, assert_same, assert_same_gradients, random_data, randomized, rank, size

NODES, WIDE, BUDGET = 400, 72, "200KiB"  # One activation is larger than the budget.


def graph():
    data = random_data(nodes=NODES, edges=3000, features=WIDE)
    data.edge_attr = torch.randn(3000, 2, **DOUBLE)
    return data


def chain(*layers, **options):
    return randomized(pn.DecoupledSequential(*layers, **{"reorder": False, **options}))


def gcn(**options):
    return chain(pyg.GCNConv(WIDE, WIDE), nn.ReLU(), pyg.GCNConv(WIDE, WIDE + 9), **options)


def never_whole():
    return mock.patch.object(Source, "whole", side_effect=AssertionError("It was read whole"))


def cross_entropy(out, data):
    return F.cross_entropy(out[data.train_mask], data.y[data.train_mask])


def compare(reference, data, ours, *names, loss=cross_entropy):
    """With the same chain on plain tensors, which other tests hold against PyG."""
    model, found = pn.parallelize(copy.deepcopy(reference)), []
    for layers, batch in ((reference, data), (model, ours)):
        layers.zero_grad()
        torch.manual_seed(1)
        with never_whole():
            out = layers(batch.x, batch.edge_index, *(batch[name] for name in names))
            found.append(loss(out, batch))
            found[-1].backward()
    assert_same(found[1], found[0], 1e-9)
    assert_same_gradients(model, reference, 1e-9)
    assert ours.edge_index._index is None and "_csr" not in vars(ours.edge_index._topology)
    return out


def layouts():
    count = size()
    yield None, 1
    yield from ((None, groups) for groups in range(2, count + 1) if count % groups == 0)
    if count > 1:
        yield Placement(count, count // 2, strategy="task"), 1


@pytest.mark.ranks(1, 2, 3, 4)
def test_sums_under_every_strategy():
    data = graph()
    stored = pn.FeatureSlicedData.from_data(data, memory_budget=BUDGET)
    sage = chain(pyg.SAGEConv(WIDE, WIDE), nn.Tanh(), pyg.SAGEConv(WIDE, 3))
    others = [(gcn(reorder=True, teleport=0.2), "edge_weight"), (sage,)]
    for at, layout in enumerate(layouts()):
        ours = laid_out_in_files(stored, *layout)
        assert streams(compare(gcn(), data, ours)._local) or size() > 2
        model, *names = others[at % 2]
        compare(model, data, ours, *names)
        if layout[0] is not None:
            assert (len(ours.x._local) == 0) == (rank() in layout[0].propagators)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", ["rows", "task", "hybrid"])
def test_a_plan_streams_if_it_does_not_fit(strategy):
    data, model = graph(), gcn()
    rates = {"dense": 1e12, "memory": 1e11, "exchange": 1e10}
    stored = pn.FeatureSlicedData.from_data(data, memory_budget="1MiB")
    plan = pn.make_plan(model, stored, strategy=strategy, hardware=rates)
    assert "_csr" not in vars(stored.edge_index._topology) and stored.edge_index._index is None
    assert plan.streams and plan.strategy == strategy
    for given in (data, pn.FeatureSlicedData.from_data(data, memory_budget="5MiB")):
        ours = plan.place(given)
        assert budget_of(ours).total == 1 << 20
        compare(model, data, ours)
    if strategy == "rows":
        ours = pn.FeatureSlicedData.from_data(data, memory_budget=BUDGET, divide_edges=True)
        compare(model, data, ours)


ATTENTION = {
    "gatv2": (lambda: pyg.GATv2Conv(WIDE, WIDE // 2, 2),),
    "shared": (lambda: pyg.GATv2Conv(WIDE, 37, share_weights=True, edge_dim=2), "edge_attr"),
    "gat": (lambda: pyg.GATConv(WIDE, WIDE // 3, 3, edge_dim=2, residual=True), "edge_attr"),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_whose_keys_and_values_stream(name):
    (make, *names), data = ATTENTION[name], graph()
    ours = pn.FeatureSlicedData.from_data(data, memory_budget="400KiB")
    ours = laid_out_in_files(ours, Placement(2, 1), 1) if size() > 1 and name == "gat" else ours
    with mock.patch.object(
        AttentionInRounds, "new", autospec=True, side_effect=AttentionInRounds.new
    ) as spy:
        compare(chain(nn.Linear(WIDE, WIDE), make()), data, ours, *names)
    assert spy.called


@pytest.mark.ranks(2)
def test_attention_in_rounds_drops_the_weights_that_it_drops_in_memory():
    model, found = chain(pyg.GATv2Conv(WIDE, WIDE // 2, 2, dropout=0.4)), []
    for budget in (None, "400KiB"):
        torch.manual_seed(0)
        data, own = (
            pn.FeatureSlicedData.from_data(graph(), memory_budget=budget),
            copy.deepcopy(model),
        )
        loss = cross_entropy(own(data.x, data.edge_index), data)
        loss.backward()
        found.append([loss, *(x.grad for x in own.parameters())])
    assert_same(*found)


LOSSES = {
    "all": lambda out, d: F.cross_entropy(out, d.y, torch.rand(81, **DOUBLE), ignore_index=1),
    "softmax": lambda out, d: F.nll_loss(F.log_softmax(out, -1)[d.train_mask], d.y[d.train_mask]),
    "ids": lambda out, d: out[torch.tensor([7, -1, 7, 300])].square().sum(),
    "features": lambda out, d: F.mse_loss(F.linear(out, torch.ones(WIDE, 81, **DOUBLE)), d.x),
    "twice": lambda out, d: out.sigmoid().sum() + (out * 2 + 1).square().mean(1).mean(),
    "maximum": lambda out, d: out.max(1).values.sum(),
    "long": lambda out, d: reduce(lambda x, _: x.sin() + 1, range(6), out).sum(),
    "few": lambda out, d: out[torch.arange(NODES) % 90 == 0].tanh().sum(),
}


@pytest.mark.ranks(1, 2)
def test_losses_read_the_result_by_blocks():
    data = graph()
    ours = pn.FeatureSlicedData.from_data(data, memory_budget=BUDGET)
    for loss in LOSSES.values():
        compare(gcn(), data, ours, loss=loss)


@pytest.mark.ranks(1, 2)
def test_metrics_and_tables_read_the_result_as_it_was(tmp_path):
    import pyarrow.parquet

    data, model = graph(), gcn()
    ours = pn.FeatureSlicedData.from_data(data, memory_budget=BUDGET)
    expected = model(data.x, data.edge_index).detach()
    with never_whole():
        out = model(ours.x, ours.edge_index)
        cross_entropy(out, ours).backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        assert_same(out.argmax(1), expected.argmax(1))
        assert_same(out.detach().softmax(1).amax(1), expected.softmax(1).amax(1))
        ours.write_table(tmp_path / "t.parquet", score=out, label=out.argmax(1))
    if rank() == 0:
        table = pyarrow.parquet.read_table(tmp_path / "t.parquet")
        assert_same(torch.tensor(table["score_80"].to_numpy()), expected[:, 80])
    with pytest.raises(ValueError, match=r"too small for .* on a whole"):
        out.std(0)


@pytest.mark.ranks(1, 2)
def test_later_edits_reach_no_gradient_and_batch_norm_sees_all_rows():
    data, reference, found = graph(), chain(pyg.GCNConv(WIDE, WIDE)), []
    ours = pn.FeatureSlicedData.from_data(data, memory_budget="3MiB")
    for model, batch in ((reference, data), (copy.deepcopy(reference), ours)):
        out, other = model(batch.x, batch.edge_index), data.x.clone()
        (grad,) = torch.autograd.grad(F.mse_loss(out, other), out, retain_graph=True)
        loss = (out + other).sin().sum()
        other.zero_()
        loss.backward()
        norm = nn.BatchNorm1d(WIDE).double()
        found.append([grad, model[0].bias.grad, norm(out.detach()), norm.running_var])
    assert streams(out._local) or size() > 1
    assert_same(*found)


@pytest.mark.ranks(1, 2)
def test_a_full_disk_is_named_on_every_rank_and_loses_nothing():
    data, model, write = graph(), gcn(), os.pwrite
    ours = pn.FeatureSlicedData.from_data(data, memory_budget=BUDGET)

    def full(*args):
        if rank() == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*args)

    words = f"No space.*'{tempfile.gettempdir()}'.*TMPDIR"
    for _ in range(2):  # First in a P task, and once that is kept, in a T task.
        with mock.patch.object(os, "pwrite", full), pytest.raises(OSError, match=words):
            model(ours.x, ours.edge_index)
        model(ours.x, ours.edge_index)
    compare(model, data, ours)


def test_a_gpu_spills_to_the_host_until_that_is_full(monkeypatch):
    monkeypatch.setenv(host.VARIABLE, "20KiB")
    x, device = torch.randn(100, 20), torch.device("meta")  # Any other than the CPU.
    first, second = (arrays.Tiled(x.shape, x.dtype, device) for _ in "ab")
    assert first.is_pinned and not second.is_pinned
    for array in (first, second):
        array.write(0, x[:, :5])
        array.write(0, x[:, 5:], 5)
        blocks = arrays.stream([array.columns(slice(3, 18))], [(0, 60), (60, 100)], x.device)
        assert torch.cat([block.clone() for (block,) in blocks]).equal(x[:, 3:18])
    del first, array
    assert arrays.Tiled(x.shape, x.dtype, device).is_pinned
