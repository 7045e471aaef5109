"""Hands one rank's data to the others, each of which receives only its own rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed import Group, Layout, NodeTensor, collectives
from ..distributed.group import current_gpu


class _Announced(NamedTuple):
    """A tensor that follows in a collective of its own, not inside a pickle."""

    shape: torch.Size
    dtype: torch.dtype
    is_cuda: bool


def receive_from(
    src: int, mine: tuple[dict[str, Any], list[str], int] | None, group: Group
) -> dict[str, Any]:
    """`mine` is given on rank `src`: the attributes, which to divide, and the number of nodes."""
    values, outline = {}, None
    if mine is not None:
        values, divided, count = mine
        outline = ({key: _announce(x, key in divided) for key, x in values.items()}, divided, count)
    out, divided, count = group.share_object(outline)[src]
    rows = Layout.even(group, count)
    for key, item in out.items():
        if not isinstance(item, _Announced):
            continue
        device = current_gpu() if item.is_cuda else torch.device("cpu")
        if key not in divided:
            empty = (
                values[key] if mine else torch.empty(item.shape, dtype=item.dtype, device=device)
            )
            out[key] = group.broadcast(empty.detach().contiguous(), src)
            continue
        x = values[key].detach() if mine else torch.empty((0, *item.shape[1:]), dtype=item.dtype)
        receive = [rows.count * (rank == src) for rank in range(group.size)]
        send = rows.counts if mine else [0] * group.size
        own = collectives.send_rows(x.to(group.message_device), group, receive, send)
        out[key] = NodeTensor(own.to(device), rows)
    return out


def _announce(value: Any, divided: bool) -> Any:
    if divided or (type(value) is Tensor and value.layout == torch.strided):
        return _Announced(value.shape, value.dtype, value.is_cuda)
    return value
