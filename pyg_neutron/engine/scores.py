"""`edge_dot`, the score of each edge in link prediction."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _compat, kernels
from ..distributed import ALONE, Group, Layout, collectives, notes
from ..distributed.agreement import Agreement
from ..graph import Operator, Topology
from ..graph.forms import check_index, read_edges
from ..kernels.eager import eager
from ..ops.spmm import sddmm
from ..tensor import NodeTensor, group_of, local_of
from ..tensor.equality import equal_on_all_ranks
from ..tensor.parameters import replicate_all
from ..tensor.rules.gathering import whole_of, without_view
from ..tensor.rules.lookups import checked_ids, named_rows
from .divided import DividedGraph
from .inputs import refuse_deferred

NAME = "edge_dot"
SMALL = 1 << 18  # Below so many elements on edges, indexing is faster than sorting the edges.


@eager
def edge_dot(x: Tensor, y: Tensor, edge_index: Tensor) -> Tensor:
    """`(x[edge_index[0]] * y[edge_index[1]]).sum(-1)`, with no row of features for each edge.

    It is differentiable in `x` and `y`. If one of them is a `NodeTensor`, every rank must call it.
    The ranks then share the edges out, or each scores its own if their `edge_index` differ.

    Args:
        x: The sources' features, of shape `[N, F]`.
        y: The targets', of shape `[M, F]`. It may be `x`.
        edge_index: The pairs to score, of shape `[2, E]`.

    Returns:
        A plain tensor of shape `[E]`.
    """
    refuse_deferred((x, y, edge_index))
    x, y, edge_index = without_view(x, NAME), without_view(y, NAME), whole_of(edge_index, NAME)
    group = group_of(x, y)
    is_stored = isinstance(edge_index, DividedGraph) and group.size > 1 and not edge_index._edited()
    with Agreement(group, NAME) as agreement:
        _check(x, y, edge_index)
        if not is_stored:
            edge_index = edge_index if group.size == 1 else edge_index.long()
            agreement.compare(edge_index)
        agreement.require({"whether 'y' is 'x'": x is y})
    notes.note(notes.FUSED, "it is an edge_dot")
    if group.size == 1:
        return _scores(local_of(x), local_of(y), edge_index)
    plain = [side for side in (x, y) if not isinstance(side, NodeTensor)]
    is_shared = agreement.alike and equal_on_all_ranks(NAME, plain, group)
    if isinstance(edge_index, DividedGraph) and is_stored and is_shared:
        rows, own = edge_index.stored.edge_layout(), edge_index.stored.own_ends().long()
    else:
        rows = Layout.even(group if is_shared else ALONE, edge_index.size(1))
        own = edge_index[:, rows.own]
    if x is y:
        x, ends = _rows(x, own.flatten(), group, is_shared)
        return collectives.gather(_scores(x, x, ends.view(2, own.size(1))), rows)
    x, sources = _rows(x, own[0], group, is_shared)
    y, targets = _rows(y, own[1], group, is_shared)
    return collectives.gather(_scores(x, y, torch.stack([sources, targets])), rows)


def _check(x: Tensor, y: Tensor, edge_index: Tensor) -> None:
    if x.dim() != 2 or y.dim() != 2 or x.size(1) != y.size(1):
        raise ValueError(
            f"{NAME} takes features of shapes [N, F] and [M, F] (got {list(x.shape)} and "
            f"{list(y.shape)})"
        )
    if x.dtype not in kernels.FLOATS or y.dtype not in kernels.FLOATS:
        raise ValueError(f"{NAME} needs floating-point features (got {x.dtype} and {y.dtype})")
    check_index(edge_index)
    if x.device != y.device:
        raise ValueError(f"'x' is on {x.device}, 'y' on {y.device}")


def _rows(x: Tensor, index: Tensor, group: Group, is_shared: bool) -> tuple[Tensor, Tensor]:
    """The rows that this rank's edges name, and `index` as positions among them."""
    if isinstance(x, NodeTensor):
        found, positions = named_rows(x, index, NAME, lowest=-len(x))
        return found if is_shared else collectives.release(found, group), positions
    with Agreement(group, NAME, defer=True):
        index = checked_ids(Layout(ALONE, (len(x),)), index.to(x.device), lowest=-len(x))
    return replicate_all([x], group)[0] if is_shared else x, index


def _scores(x: Tensor, y: Tensor, edge_index: Tensor) -> Tensor:
    if _compat.is_traced() or edge_index.size(1) * x.size(1) < SMALL:
        return (x[edge_index[0].long()] * y[edge_index[1].long()]).sum(-1)
    dtype = torch.promote_types(x.dtype, y.dtype)
    operator = Operator(_topology(edge_index.to(x.device), (len(x), len(y))), end=1)
    return sddmm(operator, y.to(dtype), x.to(dtype)).to(dtype)


def _topology(edge_index: Tensor, size: tuple[int, int]) -> Topology:
    if type(edge_index) is Tensor and int(edge_index.min()) < 0:  # These count from the end.
        counts = edge_index.new_tensor(size, dtype=torch.int64)[:, None]
        edge_index = edge_index + counts * ((edge_index < 0) & (edge_index >= -counts))
    return read_edges(edge_index, None, size).topology
