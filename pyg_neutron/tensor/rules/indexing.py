"""Rules for indexing.

A mask or a slice that is equal on all ranks leaves the selected rows where they are. An index
tensor moves only the rows that it names.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...distributed import collectives
from ...distributed.agreement import Agreement, hash_of
from ...distributed.layout import Layout, RowIds
from ...kernels import readings
from ...storage.selection import taken
from ...storage.streamed import streams
from ..equality import equal_on_all_ranks, same_mask
from ..node_tensor import NodeTensor
from .call import Call, rule
from .gathering import gathered, whole_of
from .local import locally, wrap
from .lookups import fetch, look_up, stays_divided
from .rowwise import spares_rows
from .streaming import is_large

ALL = slice(None)


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def _is_basic(index: Any) -> bool:
    return index is None or index is Ellipsis or type(index) in (int, slice)


def _is_all(index: Any) -> bool:
    return isinstance(index, slice) and index == ALL


def _parts(x: Tensor, index: Any) -> tuple[Any, tuple[Any, ...]]:
    """What an index does to axis 0, and the rest of it."""
    parts = list(index) if isinstance(index, tuple) else [index]
    for at, part in enumerate(parts):
        if isinstance(part, np.integer):
            parts[at] = int(part)
        elif isinstance(part, np.ndarray) or (
            isinstance(part, list | range) and part and all(type(i) in (int, bool) for i in part)
        ):
            parts[at] = torch.tensor(part)
        elif isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            parts[at] = slice(*(b if b is None else b.__index__() for b in bounds))
    if not parts or parts[0] is Ellipsis:
        used = sum(p.dim() if _is_mask(p) else p is not None for p in parts[1:])
        return (ALL, tuple(parts)) if used < x.dim() else (Ellipsis, ())
    return parts[0], tuple(parts[1:])


def _keeps_rows_first(rest: tuple[Any, ...]) -> bool:
    """Several index tensors may move their axis to the front."""
    advanced = [part for part in rest if not _is_basic(part)]
    return not advanced or (
        len(advanced) == 1 and isinstance(advanced[0], Tensor) and advanced[0].dim() > 0
    )


@rule("__getitem__")
def _getitem(call: Call) -> Any:
    x = call.input
    if not isinstance(x, NodeTensor):
        return NotImplemented
    first, rest = _parts(x, call.args[1])
    if any(part is x for part in rest):
        return NotImplemented
    if _is_all(first):
        if not _keeps_rows_first(rest):
            return NotImplemented
        return locally(Call(call.func, (x, (ALL, *rest)), {}), [x])

    if isinstance(first, Tensor) and first.dim() == 0 and first.dtype in (torch.int32, torch.int64):
        first = int(first)
    if type(first) is int:
        row = _select(x, slice(first, first + 1 or None))
        if row is None or len(row) == 0:
            return NotImplemented
        return gathered(Call(call.func, (row, (0, *rest)), {}))
    if _skips_among_positions(x, first):
        return NotImplemented
    is_ids = isinstance(first, Tensor) and not _is_mask(first)
    if isinstance(first, slice) or (_is_mask(first) and first.dim() > 0):
        if not all(map(_is_basic, rest)):
            return NotImplemented
        if (selected := _select(x, first)) is not None:
            return selected[(ALL, *rest)] if rest else selected
        if isinstance(first, slice):
            first = torch.arange(*first.indices(len(x)))
        else:
            first, *more = first.nonzero(as_tuple=True)
            rest = (*more, *rest)
    if isinstance(first, Tensor) and first.dtype in (torch.int32, torch.int64):
        if is_ids and all(map(_is_basic, rest)) and stays_divided(x, first, "indexing"):
            selected = look_up(x, first, "indexing", lowest=-len(x))
            return selected[(*[ALL] * first.dim(), *rest)] if rest else selected
        rows, positions = fetch(x, first, "indexing", lowest=-len(x))
        return rows[(positions, *rest)]
    return NotImplemented


def _skips_among_positions(x: NodeTensor, index: Any) -> bool:
    """Whether this is a slice with a step of partitioned rows, which no view can express."""
    return (
        x._rows.positions is not None and isinstance(index, slice) and index.step not in (None, 1)
    )


def _select(x: NodeTensor, index: Any) -> NodeTensor | None:
    """The rows that a slice or mask selects, or `None` if it differs between ranks."""
    if (found := _selection(x, index)) is None:
        return None
    own, rows = found
    if isinstance(own, Tensor) and own.dtype != torch.bool:
        own = taken(x._local, own, is_large(x._local, replace(rows, budget=x._rows.budget)))
        rows = replace(rows, budget=x._rows.budget) if streams(own) else rows
        return NodeTensor(own, rows, x._history)
    return wrap(x._local[own], x, rows, x._history)


def _selection(x: NodeTensor, index: Any) -> tuple[Any, Layout] | None:
    """A slice or mask as it applies to the stored rows, and the layout of what it selects.

    A mask of one axis becomes the positions of those rows.
    """
    rows, group, device = x._rows, x._rows.group, x._stored.device
    divided = isinstance(index, NodeTensor) and index._rows == rows and rows.positions is None
    if isinstance(index, Tensor) and not divided:
        index = whole_of(index, "indexing")
    is_mask = isinstance(index, Tensor)
    with Agreement(group, "indexing", defer=is_mask) as agreement:
        if isinstance(index, slice) and (index.step or 1) < 0:
            raise ValueError("step must be greater than zero")
        if is_mask and index.shape != x.shape[: index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(x.shape)}"
            )
        agreement.require(index._facts("the mask") if divided else {})
        if not is_mask:
            agreement.compare(index)
    if not (divided or (same_mask(index, group) if is_mask else agreement.alike)):
        return None

    if rows.positions is not None:
        own, selected = _among_positions(index, rows, rows.positions)
        return own if isinstance(own, slice) else own.to(device), selected
    if divided:
        own = index._local.bool()
        own = own.nonzero().view(-1) if own.dim() == 1 else own
        count = len(own) if own.dtype != torch.bool else int(own.sum())
        return own, rows.selected(tuple(count for (count,) in group.share(count)))
    if is_mask:
        own, counts = readings.once(index, f"rows {rows.counts}", lambda: _selected(index, rows))
        return own.to(device), rows.selected(counts)
    chosen = range(*index.indices(rows.total))
    before = [
        len(range(chosen.start, min(bound, chosen.stop), chosen.step)) for bound in rows.bounds
    ]
    mine, start = chosen[before[group.rank] : before[group.rank + 1]], rows.own.start
    own = (
        slice(mine[0] - start, mine[-1] - start + 1, mine.step) if mine else slice(0, 0, mine.step)
    )
    return own, rows.selected(tuple(np.diff(before).tolist()))


def _among_positions(index: Any, rows: Layout, positions: RowIds) -> tuple[Any, Layout]:
    """`_selection`, for a layout with `positions`. The layout caches the last result."""
    name = str(index) if isinstance(index, slice) else readings.fingerprints([index])[0]
    if (last := positions.derived.get("selection")) is not None and last[0] == name:
        return last[1]
    with torch.inference_mode(False):
        if isinstance(index, slice):
            start, stop, _ = index.indices(rows.total)
            bounds = torch.tensor([start, max(start, stop)])
            own: Any = slice(*torch.searchsorted(positions.own, bounds).tolist())
            chosen = positions.own[own] - start
        else:
            mask = index.bool().cpu()
            own = mask[positions.own]
            chosen = mask.flatten().cumsum(0).view(mask.shape)[positions.own][own] - 1
            own = own.nonzero().view(-1) if own.dim() == 1 else own
    ends = chosen[[0, -1]].tolist() if len(chosen) else [0, 0]
    found = rows.group.share(len(chosen), *ends)
    counts, new = tuple(count for count, *_ in found), None
    ranges = zip(found, rows.selected(counts).bounds, strict=False)
    if any(count and (first, last) != (at, at + count - 1) for (count, first, last), at in ranges):
        new = RowIds(hash_of((positions.fingerprint, name)), chosen)
    positions.derived["selection"] = name, (own, rows.selected(counts, new))
    return positions.derived["selection"][1]


def _selected(mask: Tensor, rows: Layout) -> tuple[Tensor, tuple[int, ...]]:
    """This rank's part of a whole mask, and how much it selects on each rank."""
    own = mask[rows.own] if rows.group.size > 1 else mask
    own = own.nonzero().view(-1) if mask.dim() == 1 else own.bool()
    if rows.group.size == 1 and mask.dim() == 1:
        return own, (len(own),)
    counts = torch.stack([part.count_nonzero() for part in mask.split(rows.counts)])
    return own, tuple(counts.tolist())


@rule("index_select")
def _index_select(call: Call) -> Any:
    x, dim, index = call.input, call.get(1, "dim"), call.get(2, "index")
    if not isinstance(x, NodeTensor) or index is x or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if spares_rows(dim, x.dim()):
        return locally(call, [x])
    if dim not in (0, -x.dim()):
        return NotImplemented
    if index.dim() == 1 and stays_divided(x, index, call.name):
        return look_up(x, index, call.name, lowest=0)
    rows, positions = fetch(x, index, call.name, lowest=0)
    return rows.index_select(0, positions)


@rule("__setitem__")
def _setitem(call: Call) -> Any:
    x, index, value = call.args
    if not isinstance(x, NodeTensor) or not isinstance(value, Tensor | int | float):
        return NotImplemented
    first, rest = _parts(x, index)
    if not all(map(_is_basic, rest)) or _skips_among_positions(x, first):
        return NotImplemented
    plain = [value] if isinstance(value, Tensor) and not isinstance(value, NodeTensor) else []
    if isinstance(first, slice):
        target: Tensor | None = x if _is_all(first) else _select(x, first)
        if target is None or not equal_on_all_ranks(call.name, plain, x._rows.group):
            return NotImplemented
        target = target[(ALL, *rest)]
        if isinstance(value, Tensor) and value.dim() > target.dim():
            return NotImplemented
        target.copy_(value) if isinstance(value, Tensor) else target.fill_(value)
        return None
    if not _is_mask(first) or first.dim() != 1 or (found := _selection(x, first)) is None:
        return NotImplemented

    own, rows = found
    ndim = x._stored[(ALL, *rest)].dim()
    if isinstance(value, Tensor):
        spans = value.dim() == ndim and len(value) == rows.total
        if isinstance(value, NodeTensor) and spans and value._rows == rows:
            value = value._local
        elif not plain or not equal_on_all_ranks(call.name, plain, rows.group):
            return NotImplemented
        elif spans:
            value = collectives.shard(value, rows)
        elif value.dim() < ndim or (value.dim() == ndim and len(value) == 1):
            value = collectives.replicate(value, rows.group)
        else:
            return NotImplemented
    x._local[(own, *rest)] = value
    x._written(call.history())
    return None
