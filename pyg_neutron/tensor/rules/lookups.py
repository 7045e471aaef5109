"""`x[index]`, for a tensor of node ids.

The result is plain, since the index may differ between ranks. It stays divided for a permutation
and under `divide_edges=True`, if the index is equal on all ranks.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ...distributed import collectives
from ...distributed.agreement import Agreement, hash_of
from ...distributed.layout import Layout
from ...storage.selection import taken
from ...storage.streamed import streams
from ..node_tensor import NodeTensor
from .gathering import note_gather, whole_of


def stays_divided(x: NodeTensor, index: Tensor, name: str) -> bool:
    """Whether `x[index]` is to be a `NodeTensor`. All ranks must call this together."""
    rows = x._rows
    if isinstance(index, NodeTensor):
        return index._rows.group is rows.group and (
            rows.divides_indexing or index._rows.divides_indexing
        )
    if rows.budget is not None or rows.ids is not None:
        return False
    is_wanted = index.dim() == 1 and (
        rows.divides_indexing or (len(index) == rows.total and _is_permutation(index))
    )
    with Agreement(rows.group, name) as agreement:
        agreement.compare(index if is_wanted else None)
    return is_wanted and agreement.alike


def _is_permutation(index: Tensor) -> bool:
    if len(index) < 2 or int(index.min()) != 0 or int(index.max()) != len(index) - 1:
        return False
    return bool(index.new_zeros(len(index), dtype=torch.bool).index_fill_(0, index.long(), 1).all())


def own_entries(index: Tensor, rows: Layout) -> Tensor:
    """This rank's part of an index that is divided as `rows`, or is equal on all ranks."""
    return index._local if isinstance(index, NodeTensor) else index[rows.index(index.device)]


def look_up(
    x: NodeTensor, index: Tensor, name: str, lowest: int, are_nodes: bool = False
) -> NodeTensor:
    """`x[index]`, with a row for each entry of an index that `stays_divided`.

    The entries count as edges, unless they `are_nodes` or a permutation.
    """
    if isinstance(index, NodeTensor):
        rows, history = index._rows, index._history
    else:
        rows, history = x._rows if len(index) == len(x) else x._rows.rows(len(index)), 0
    if not are_nodes and (isinstance(index, NodeTensor) or not _is_permutation(index)):
        rows = replace(rows, ends=(x._rows, *rows.ends), divides_indexing=True)
    own = own_entries(index, rows)
    found, positions = named_rows(x, own.flatten(), name, lowest)
    found = found.index_select(0, positions).unflatten(0, own.shape)
    return NodeTensor(found, rows, hash_of((x._history, history)))


def rows_named(table: Tensor, ids: Tensor) -> Tensor:
    """`F.embedding` of a divided table. It stays divided for divided ids, and for a permutation."""
    assert isinstance(table, NodeTensor)
    if isinstance(ids, NodeTensor) or stays_divided(table, ids, "NodeEmbedding"):
        return look_up(table, ids, "NodeEmbedding", lowest=0, are_nodes=True)
    found, positions = fetch(table, ids, "NodeEmbedding", lowest=0)
    return torch.nn.functional.embedding(positions, found)


def fetch(x: NodeTensor, index: Tensor, name: str, lowest: int) -> tuple[Tensor, Tensor]:
    """Each row that this rank's own `index` names, once, and `index` as positions among them."""
    index, group = whole_of(index, name).to(x.device), x._rows.group
    if group.size == 1 and not streams(x._local):
        return x._local, index
    found, positions = named_rows(x, index, name, lowest)
    if len(found) > 0.9 * len(x) and group.size > 1:
        note_gather(name, x)
    return collectives.release(found, group), positions


def checked_ids(rows: Layout, index: Tensor, lowest: int) -> Tensor:
    """The ids as int64, with negative ones counted from the end. A bad id is an `IndexError`."""
    low, high = map(int, index.aminmax()) if index.numel() else (0, -1)
    if low < lowest or high >= rows.total:
        bad = low if low < lowest else high
        raise IndexError(f"index {bad} is out of bounds for {rows.total} rows")
    return index.long() % rows.total if low < 0 else index.long()


def in_slots(rows: Layout, ids: Tensor) -> Tensor:
    slots = collectives.slots_of_ids(rows, ids.device)
    return ids if slots is None else slots[ids]


def named_rows(x: NodeTensor, index: Tensor, name: str, lowest: int) -> tuple[Tensor, Tensor]:
    """`fetch` without the scaling of gradients, for a result that stays divided."""
    rows = x._rows
    with Agreement(rows.group, name, defer=True) as agreement:  # Until the ranks swap their counts.
        agreement.require(x._facts())
        index = checked_ids(rows, index.to(x.device), lowest)
    if rows.group.size == 1 and not streams(x._local):
        return x._local, index
    index = in_slots(rows, index)
    if index.numel() < rows.total // 8:
        wanted, positions = index.unique(return_inverse=True)
    else:  # Marking is faster than sorting.
        named = torch.zeros(rows.total, dtype=torch.bool, device=x.device)
        named[index] = True
        wanted, positions = named.nonzero().view(-1), (named.cumsum(0) - 1)[index]
    if rows.group.size == 1:
        return taken(x._local, wanted), positions
    return collectives.fetch_slots(x._local, rows, wanted), positions
