"""The rule for `torch.cat` along the nodes, which leaves each row on its rank."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch

from ...distributed.agreement import hash_of
from ...distributed.layout import Layout, RowIds
from ..node_tensor import NodeTensor
from ..node_view import NodeView
from .call import Call, rule

CPU = torch.device("cpu")


@rule("cat concat concatenate")
def _cat(call: Call) -> Any:
    parts = call.input
    if not all(isinstance(x, NodeTensor) for x in parts):
        return NotImplemented
    layouts = [x._rows for x in parts]
    first = layouts[0]
    if call.get(1, "dim axis", 0) not in (0, -parts[0].dim()):
        return NotImplemented
    if len(parts) == 1:  # As from a loader. This keeps a budget and a receptive field.
        return parts[0].clone()
    if any(
        rows.group is not first.group or rows.budget or rows.ids is not None for rows in layouts
    ):
        return NotImplemented
    return NodeTensor(torch.cat([x._local for x in parts]), _joined(layouts), call.history())


def _joined(layouts: list[Layout]) -> Layout:
    counts = tuple(map(sum, zip(*(rows.counts for rows in layouts), strict=True)))
    starts = accumulate((rows.total for rows in layouts), initial=0)
    with torch.inference_mode(False):
        own = torch.cat([rows.own_ids(CPU) + at for rows, at in zip(layouts, starts, strict=False)])
    positions = RowIds(hash_of([rows.signature for rows in layouts]), own, {"parts": layouts})
    return layouts[0].selected(counts, positions)


def unjoined(x: NodeTensor, shape: torch.Size) -> Any:
    """A view of `[H * N, ...]` as `[H, N, ...]`, if it was joined from `H` tensors alike."""
    positions = x._rows.positions
    parts = positions.derived.get("parts", ()) if positions is not None else ()
    if not parts or any(rows != parts[0] for rows in parts):
        return NotImplemented
    if shape != (len(parts), parts[0].total, *x.shape[1:]):
        return NotImplemented
    own = x._local.unflatten(0, (len(parts), parts[0].count)).transpose(0, 1)
    return NodeView(x._like(own, parts[0]), axis=1)
