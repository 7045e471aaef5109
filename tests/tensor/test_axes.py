"""Operations that move the nodes to another axis, contract them, join them or look them up."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn.attention import PolynormerAttention, SGFormerAttention
from torch_geometric.utils import scatter

import pyg_neutron as pn

from support import (
    DOUBLE,
    Arithmetic,
    assert_same,
    divide,
    float64_by_default,
    partitioned,
    rank,
    size,
)

NODES = 600


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (2 * x).transpose(0, -1)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.transpose(0, -1)


@float64_by_default()
def compare(function, convert):
    """Returns the most elements that an operation of this rank wrote."""
    plain = torch.randn(NODES, 8, **DOUBLE)
    x, reference = convert(plain).requires_grad_(), plain.clone().requires_grad_()
    with Arithmetic() as work:
        (out := function(x)).sin().sum().backward()
    (expected := function(reference)).sin().sum().backward()
    assert_same((out, x.grad), (expected, reference.grad), 1e-9)
    return work.largest


@pytest.mark.ranks(1, 4)
def test_no_rank_gets_all_rows():
    weight, order = torch.randn(8, 8, **DOUBLE), torch.randperm(NODES)
    attentions = [kind(8, 2, 4).double() for kind in (SGFormerAttention, PolynormerAttention)]
    cell = torch.nn.GRUCell(8, 2).double()
    for at, function in enumerate([
        lambda x: torch.einsum("nhm,nhd->hmd", x.view(-1, 2, 4), x.view(-1, 2, 4).tanh()),
        lambda x: torch.einsum("nhm,md->hnd", x.view(-1, 2, 4), weight[:4, :4]),
        lambda x: x @ (x.t() @ x / NODES),
        lambda x: (weight @ x.T).softmax(0).t(),
        lambda x: (x.unsqueeze(0) @ weight[None]).relu().mean(0),
        lambda x: x[None] - x[None].mean(1, keepdim=True),
        lambda x: torch.stack([x[:, :4], x[:, 4:]]).sum(0),
        lambda x: x * x[order],
        lambda x: torch.cat([x[:, :4], x[:, 4:].sin()])[NODES:] + x[:, :4],
        lambda x: cell(x, x[:, :2]),
        *(lambda x, attention=attention: attention(x[None]) for attention in attentions[:1]),
    ]):  # fmt: skip
        for convert in (divide, partitioned):
            assert compare(function, convert) < NODES * 8 * (0.6 if size() > 1 else 9), at
    compare(lambda x: attentions[1].eval()(x[None]), divide)


@pytest.mark.ranks(1, 2)
def test_views_in_custom_functions_hooks_and_grad():
    def with_hook(x):
        (view := x.t() * 1).register_hook(lambda grad: grad * 3)
        return view

    def with_grad(x):
        view = x[None] * 1
        return torch.autograd.grad(view.sin().sum(), view, create_graph=True)[0]

    def written_through_a_reshape(x):
        (stacked := torch.stack([x, -x])).reshape(2 * NODES, 8).mul_(3)
        return stacked + x.t().contiguous().view(-1)[:8]

    def as_a_graph(x):
        return (
            pn.propagate(x, torch.stack([x.argmax(1), x.argmin(1)]))
            + pn.propagate(x[:8].t(), torch.eye(8).long()[:2]).sum()
        )

    for function in (lambda x: Doubled.apply(x.t()), Doubled.apply, with_hook, with_grad):
        compare(function, divide)
    for function in (written_through_a_reshape, as_a_graph):
        compare(function, divide)


@pytest.mark.ranks(1, 2, 3)
def test_indexing_is_divided_only_with_divided_edges():
    whole = Data(x=torch.randn(9, 3, **DOUBLE), edge_index=torch.randint(9, (2, 30)))
    index = torch.randint(-9, 9, (14,))
    assert type(pn.FeatureSlicedData.from_data(whole).x[index]) is torch.Tensor
    data = pn.FeatureSlicedData.from_data(whole, divide_edges=True)

    def by_hand(data):
        torch.manual_seed(1)
        x, (source, target) = data.x.requires_grad_(), data.edge_index
        messages = F.dropout(x[source] * x[target], 0.3)
        pooled = torch.zeros(9, 3, **DOUBLE).index_add_(0, target, messages)
        outs = [x[index], messages, scatter(x[index], index % 9, 0, 9, "min") + pooled]
        return *outs, torch.autograd.grad(sum(out.sin().sum() for out in outs), x)[0]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Code reads")
        found = by_hand(data)
    assert all(isinstance(x, pn.NodeTensor) for x in found)
    assert_same(found, by_hand(whole))
    own = data.x[index[rank() :]]  # An index that differs between ranks keeps its meaning.
    assert_same(own, whole.x[index[rank() :]])
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        data.x[torch.tensor([0, 1, 9])]
