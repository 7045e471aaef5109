"""Link prediction, tables that learn, and products with a sparse matrix."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data

import pyg_neutron as pn
from pyg_neutron.engine import scores

from support import (
    DOUBLE,
    Arithmetic,
    assert_same,
    assert_same_gradients,
    counting_products,
    divide,
    partitioned,
    random_data,
    rank,
    size,
)


def by_indexing(x, y, index):
    return (x[index[0]] * y[index[1]]).sum(-1)


@pytest.mark.ranks(1, 2, 4)
def test_edge_dot():
    given = [torch.randn(23, 5, **DOUBLE), torch.randn(3, 5, **DOUBLE)]
    pairs = [
        torch.stack([torch.randint(-23, 23, (n,)), torch.randint(3, (n,))]) for n in (40, 1, 0, 9)
    ]
    for converts in (
        (divide, divide),
        (partitioned, torch.clone),
        (torch.clone, divide),
        (divide,),
    ):
        for indices in (
            [pairs[0]] * 4,
            [pairs[1]] * 4,
            [pairs[2]] * 4,
            pairs,
        ):  # Then each its own.
            ours = [f(x).requires_grad_() for f, x in zip(converts, given, strict=False)]
            theirs = [x.clone().requires_grad_() for x in given[: len(ours)]]
            with mock.patch.object(scores, "SMALL", 1):
                out = pn.edge_dot(ours[0], ours[-1], indices[rank()])
            expected = [by_indexing(theirs[0], theirs[-1], index) for index in indices[: size()]]
            assert type(out) is torch.Tensor
            assert_same(out, expected[rank()])
            out.sin().sum().backward()
            (sum(x.sin().sum() for x in expected) / size()).backward()
            for a, b in zip(ours, theirs, strict=True):
                if isinstance(a, pn.NodeTensor) or indices is not pairs:
                    assert_same(a.grad, b.grad)


@pytest.mark.ranks(1, 3)
def test_edge_dot_on_divided_edges_and_bad_input():
    whole = random_data()
    data = pn.FeatureSlicedData.from_data(whole, divide_edges=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Code reads")
        out = pn.edge_dot(data.x, data.x, data.edge_index)
    assert_same(out, by_indexing(whole.x, whole.x, whole.edge_index))
    with pytest.raises(ValueError, match=r"shapes \[N, F\] and \[M, F\]"):
        pn.edge_dot(data.x, data.x[:, :2], whole.edge_index)
    with pytest.raises(ValueError, match=r"Pass 'edge_index\.t\(\)'"):
        pn.edge_dot(data.x, data.x, whole.edge_index.t())
    with pytest.raises(IndexError, match="23"):
        pn.edge_dot(data.x, data.x, torch.tensor([[0, 1, 2], [1, 2, 23]]))


@pytest.mark.ranks(1, 2)
def test_decoders_keep_no_features_for_an_edge():
    data, negatives = random_data(300, 40_000, 16), torch.randint(300, (2, 40_000))
    gae, light = pyg.GAE(pyg.GCNConv(16, 16)).double(), pyg.LightGCN(300, 16, 2).double()
    ours = pn.parallelize(copy.deepcopy(gae)), pn.parallelize(copy.deepcopy(light))
    ours[1].embedding = pn.NodeEmbedding(300, 16).double()
    ours[1].load_state_dict(light.state_dict())

    def loss(gae, light, x):
        total = gae.recon_loss(gae.encode(x, data.edge_index), data.edge_index, negatives)
        ranks = light(data.edge_index, negatives).chunk(2)
        total = total + light.recommendation_loss(*ranks, node_id=negatives[0, :50].unique())
        total.backward()
        return total

    with Arithmetic() as work:
        actual = loss(*ours, divide(data.x))
    assert_same(actual, loss(gae, light, data.x))
    assert work.largest < 2 * 40_000
    assert_same_gradients(ours[0], gae)
    assert_same_gradients(ours[1], light)


@pytest.mark.ranks(1, 3)
def test_a_node_embedding_takes_ids():
    table, reference = pn.NodeEmbedding(23, 4).double(), torch.nn.Embedding(23, 4).double()
    table.load_state_dict(reference.state_dict())
    some = torch.randint(23, (9, 2))
    for ids, convert, stays in (
        (some, torch.clone, False),
        (some, divide, True),
        (torch.arange(23), torch.clone, True),
    ):
        out = table(convert(ids))
        assert isinstance(out, pn.NodeTensor) == stays
        assert_same(out, reference(ids))
        out.sin().sum().backward(), reference(ids).sin().sum().backward()
    assert_same_gradients(table, reference)
    with pytest.raises(IndexError):
        table(torch.tensor([-1]))
    with pytest.raises(TypeError, match="int64 or int32 ids"):
        table(torch.ones(2))


@pytest.mark.ranks(2)
def test_a_large_plain_table_is_pointed_out_once():
    parts = [torch.nn.Embedding(20_000, 16), pyg.GCNConv(16, 16), pyg.TransformerConv(16, 2)]
    table, *layers = pn.parallelize(torch.nn.ModuleList(parts))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer in layers * 2:
            layer(table(torch.arange(20_000)), torch.randint(20_000, (2, 50)))
    assert ["NodeEmbedding" in str(w.message) for w in caught] == [True]


@pytest.mark.ranks(1, 3)
def test_sparse_mm_with_learned_values():
    data = random_data(200, 900, 6)
    for multiply in (torch.sparse.mm, torch.matmul):
        found = []
        for convert in (torch.clone, divide):
            x, values = convert(data.x).requires_grad_(), data.edge_weight.clone().requires_grad_()
            adj = torch.sparse_coo_tensor(data.edge_index, values, (200, 200))
            with counting_products() as widths, Arithmetic() as work:
                (out := multiply(adj, x)).sin().sum().backward()
            found.append((out, x.grad, values.grad))
        assert_same(found[1], found[0])
        assert isinstance(out, pn.NodeTensor) and set(widths) == {6 // size()}
        assert work.largest <= 200 * 6


def test_many_relations_take_little_memory():
    layer = pn.parallelize(pyg.RGCNConv(16, 64, 200, num_bases=5))
    data = Data(x=torch.randn(6000, 16), edge_index=torch.randint(6000, (2, 50_000)))
    with torch.no_grad(), Arithmetic() as work:
        layer(data.x, data.edge_index, torch.randint(200, (50_000,)))
    assert 4 * work.largest < 8 << 20
