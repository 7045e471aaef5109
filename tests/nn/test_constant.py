"""The first layer keeps the propagation of its input, for as long as that stays right."""

import copy
import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, GINConv, GraphConv, SAGEConv

import pyg_neutron as pn
from pyg_neutron.data.placing import place
from pyg_neutron.distributed.placement import Placement
from pyg_neutron.engine import reuse
from pyg_neutron.nn import base

from support import (
    DOUBLE,
    assert_same,
    assert_same_gradients,
    counting_products,
    divide,
    on_all_ranks,
    random_data,
    randomized,
    rank,
    size,
)

LAYERS = {
    "GCN": lambda: GCNConv(5, 2),
    "SAGE": lambda: SAGEConv(5, 2),
    "SAGE, max": lambda: SAGEConv(5, 2, "max"),
    "GraphConv": lambda: GraphConv(5, 6),
    "GIN": lambda: GINConv(torch.nn.Linear(5, 2), train_eps=True),
}


@contextmanager
def compared(layer):
    """Gives the parallel layer, and a step that checks it and says whether it propagated."""
    reference = randomized(layer)
    model = pn.parallelize(copy.deepcopy(reference))

    def step(ours, theirs):
        model.zero_grad(), reference.zero_grad(), widths.clear()
        out, expected = model(*ours), reference(*theirs)
        assert_same(out, expected)
        for result in (out, expected):
            result.relu_().square().sum().backward()
        assert_same_gradients(model, reference)
        return any(on_all_ranks(bool(widths)))

    with mock.patch.multiple(reuse, SMALL=1, COLUMNS=1), counting_products() as widths:
        yield model, step


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", LAYERS)
def test_every_change_is_noticed(name):
    for placement in [None, *([Placement(size(), size() - 1)] if size() > 1 else [])]:
        data = random_data()
        placed = place(data.clone(), placement)
        ours, theirs = [placed.x, placed.edge_index], [data.x, data.edge_index]
        with compared(LAYERS[name]()) as (_, step):
            assert [step(ours, theirs) for _ in range(3)] == [True, False, False]
            for x in (placed.x, data.x):
                x.mul_(2)
            assert [step(ours, theirs) for _ in range(2)] == [True, False]
            data.x[0] = 7
            if rank() == 0:  # torch counts no such edit, and the other ranks see none.
                placed.x.local().numpy()[0] = 7
            assert [step(ours, theirs) for _ in range(2)] == [True, False]
            ours[1] = theirs[1] = data.edge_index[:, 9:].clone()
            assert [step(ours, theirs) for _ in range(3)] == [True, True, False]
            ours[1][0, 0] = 22
            assert step(ours, theirs)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["GCN", "GraphConv"])
def test_edge_weights_and_inputs_that_learn(name):
    data = random_data()
    ours = [divide(data.x), data.edge_index, data.edge_weight.clone()]
    theirs = [data.x, data.edge_index, data.edge_weight]
    with compared(LAYERS[name]()) as (_, step):
        assert [step(ours, theirs) for _ in range(2)] == [True, False]
        ours[2].data[3] = theirs[2][3] = 9
        assert step(ours, theirs)
        for at in (2, 0):
            ours[at].requires_grad_(), theirs[at].requires_grad_()
            assert all(step(ours, theirs) for _ in range(3))
            assert_same(ours[at].grad, theirs[at].grad)
            ours[at].requires_grad_(False), theirs[at].requires_grad_(False)


@pytest.mark.ranks(1, 3)
def test_two_node_types():
    x, other, index = torch.randn(9, 5, **DOUBLE), torch.randn(4, 3, **DOUBLE), torch.arange(20)
    graph = torch.stack([index % 9, index % 4])
    ours = [(divide(x), divide(other)), graph]
    with compared(SAGEConv((5, 3), 2)) as (_, step):
        assert [step(ours, [(x, other), graph]) for _ in range(2)] == [True, False]


@pytest.mark.ranks(1, 2)
def test_nothing_is_kept_under_a_budget_or_without_reuse():
    data = random_data()
    theirs = [data.x, data.edge_index]
    tight = pn.FeatureSlicedData.from_data(data.clone(), memory_budget="1GiB")
    with compared(LAYERS["GCN"]()) as (model, step):
        assert all(step([tight.x, tight.edge_index], theirs) for _ in range(2))
        model.propagator = pn.ChunkedPropagator(reuse=False)
        assert all(step(theirs, theirs) for _ in range(2))
        assert model not in reuse._kept


def test_the_result_dies_with_the_input_and_is_not_copied():
    data = random_data()
    with compared(LAYERS["GCN"]()) as (model, step):
        step(*[[data.x, data.edge_index]] * 2)
        kept = weakref.ref(reuse._kept[model].result[0])
        assert copy.deepcopy(model) not in reuse._kept
        del data.x
        gc.collect()
        assert kept() is None


def test_no_bit_depends_on_earlier_steps():
    data = random_data()
    data = pn.FeatureSlicedData.from_data(Data(x=data.x.float(), edge_index=data.edge_index))
    model = pn.TPGCNConv(5, 2)
    with mock.patch.object(reuse, "SMALL", 1), mock.patch.object(base, "FEW_ROWS", 0):
        first = model(data.x, data.edge_index)
        assert_same(model(data.x, data.edge_index), first.full(), tol=0)
        kept = reuse._kept[model]
        model(F.dropout(data.x), data.edge_index)  # It is wider, and known to be new each time.
        assert reuse._kept[model] is kept
        model(data.x * 2, data.edge_index)
        assert_same(model(data.x, data.edge_index), first.full(), tol=0)
