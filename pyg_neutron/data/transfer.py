"""Brings rows to the ranks that are to hold them: from one rank's data, or from another layout."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed import Group, Layout, collectives
from ..distributed.group import current_gpu
from ..tensor import NodeTensor, history_of, origin_of, rows_of
from .attributes import Place


class _Announced(NamedTuple):
    """A tensor that follows in a collective of its own, not inside a pickle."""

    shape: torch.Size
    dtype: torch.dtype
    is_cuda: bool
    divided: bool


def receive_from(
    src: int, values: dict[Place, Any], divided: set[Place], group: Group
) -> dict[Place, Any]:
    """Gives every rank the `values` of rank `src`: its own rows of those in `divided`."""
    outline = {at: _announce(x, at in divided) for at, x in values.items()}
    out, mine = group.share_object(outline)[src], group.rank == src
    for at, item in out.items():
        if not isinstance(item, _Announced):
            continue
        device = current_gpu() if item.is_cuda else torch.device("cpu")
        if not item.divided:
            x = values[at] if mine else torch.empty(item.shape, dtype=item.dtype, device=device)
            out[at] = group.broadcast(x.detach().contiguous(), src)
            continue
        x = values[at].detach() if mine else torch.empty((0, *item.shape[1:]), dtype=item.dtype)
        rows = Layout.even(group, item.shape[0])
        held = Layout(group, tuple(rows.total * (rank == src) for rank in range(group.size)))
        own = collectives.move_rows(x.to(group.message_device), held, rows)
        out[at] = NodeTensor(own.to(device), rows, origin_of(at, group))
    return out


def _announce(value: Any, divided: bool) -> Any:
    if divided or (type(value) is Tensor and value.layout == torch.strided):
        return _Announced(value.shape, value.dtype, value.is_cuda, divided)
    return value


def laid_out(x: Tensor, original: Tensor, rows: Layout, name: str) -> NodeTensor:
    """`x` in the layout `rows`. If `original` is `x` as a whole tensor, no rows travel."""
    (old, own), history = rows_of(x), history_of(x)
    if rows == old:
        return NodeTensor(own, rows, history)
    if isinstance(original, NodeTensor) and x.requires_grad:
        raise ValueError(
            f"{name} needs a gradient, and its rows cannot move once they are divided. Place the "
            "PyG Data itself, or use a NodeEmbedding"
        )
    if x.requires_grad and rows.positions is not None:
        raise ValueError(
            f"{name} needs a gradient, but a partition copies its rows, so they would miss its "
            "updates. Leave out the partition, use a NodeEmbedding, or call requires_grad_() on "
            "the divided tensor"
        )
    if isinstance(original, NodeTensor):
        own = collectives.move_rows(own, old, rows)
    elif original.requires_grad:  # Its rows must follow its updates.
        own = collectives.shard(original, rows)
    else:  # A copy lets the whole tensor be freed.
        own = original[rows.index(original.device)]
        own = own.to(x.device, copy=rows.positions is None and rows.count < rows.total).contiguous()
    return NodeTensor(own, rows, history)
