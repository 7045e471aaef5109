"""Attention in phases, for weights that are written out. Each phase is a kernel over segments.

That is needed where the weights are returned, serve several hops, or travel between the ranks that
share a head. Otherwise `one_pass` keeps nothing for an edge.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import blockwise
from ..keys import EdgeDropout, Keys, Neighbours
from ..matrix import Matrix
from .compiler import prefers_triton
from .csr import expand
from .maximum import maximum
from .segments import segments_of
from .sparse import product, sddmm

if TYPE_CHECKING:
    from .one_pass import OnePass

score_edges = prefers_triton("one_pass")(blockwise.score_edges)
score_gradients = prefers_triton("one_pass")(blockwise.score_gradients)
sum_gates = prefers_triton("one_pass")(blockwise.sum_gates)


@prefers_triton("one_pass")
def one_pass(
    keys: Keys, value: Tensor, dropout: EdgeDropout | None, adds_loops: bool, learns: bool
) -> type[OnePass] | None:
    """The class that runs such inputs in one pass, if Triton has compiled its kernels."""
    return None


class _ByRow:
    """Reduces `[E, heads]` values over the entries of each row, and hands each entry the result."""

    def __init__(self, a: Matrix) -> None:
        self.entries = segments_of(a).entries
        self.row = expand(a.rowptr, self.entries.stop - self.entries.start)
        dtype = torch.int32 if len(a.col) < 2**31 else torch.int64
        self.identity = Matrix(a.rowptr, torch.arange(len(a.col), dtype=dtype, device=a.col.device))

    def maximum(self, x: Tensor) -> Tensor:
        maximum(self.identity, x, out := x.new_empty(self.identity.num_rows, x.size(1)))
        return out.index_select(0, self.row)

    def sum(self, x: Tensor) -> Tensor:
        product(self.identity)(x, out := x.new_empty(self.identity.num_rows, x.size(1)), False)
        return out.index_select(0, self.row)


def _weighted_sums(a: Matrix, weights: Tensor, x: Tensor, out: Tensor) -> None:
    for head in range(weights.size(1)):
        product(a._replace(values=weights[:, head]))(x[:, head], out[:, head], False)


def attention_forward(
    a: Matrix, edge: Tensor, keys: Keys | None, softmax: bool, value: Tensor | None,
    out: Tensor | None,
) -> None:  # fmt: skip
    if keys is not None:
        score_edges(a, keys, edge)
    if softmax:
        rows = _ByRow(a)
        edge[rows.entries].sub_(rows.maximum(edge)).exp_()
        edge[rows.entries].div_(rows.sum(edge))
    if value is not None and out is not None:
        _weighted_sums(a, edge, value, out)


def attention_by_target(
    a: Matrix, alpha: Tensor | None, grad: Tensor, keys: Keys | None, gated: Tensor | None,
    value: Tensor | None, grad_out: Tensor | None,
) -> None:  # fmt: skip
    if value is not None and grad_out is not None:
        own = grad_out[a.first_row :][: a.num_rows]
        for head in range(grad.size(1)):
            sddmm(a, own[:, head], value[:, head], grad[:, head])
    if alpha is not None:
        rows = _ByRow(a)
        weighted = grad[rows.entries].mul_(alpha[rows.entries])
        weighted.addcmul_(alpha[rows.entries], rows.sum(grad), value=-1)
    if keys is not None and gated is not None:
        sum_gates(Neighbours(a), keys, grad, gated)


def attention_by_source(
    edges: Neighbours, alpha: Tensor | None, grad: Tensor, keys: Keys | None, gated: Tensor | None,
    grad_out: Tensor | None, grad_value: Tensor | None,
) -> None:  # fmt: skip
    if keys is not None and gated is not None:
        sum_gates(edges, keys, grad, gated)
    if grad_out is not None and grad_value is not None:
        assert alpha is not None and edges.position is not None
        _weighted_sums(edges.matrix, alpha.index_select(0, edges.position), grad_out, grad_value)
