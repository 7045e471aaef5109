"""What the rest of the package may know of a `NodeTensor`.

These functions take plain tensors too. A plain tensor is one rank on its own.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..distributed import ALONE, Group, Layout, collectives
from ..distributed.agreement import hash_of
from ..distributed.ledger import Facts
from ..distributed.placement import Placement
from .node_tensor import NodeTensor
from .node_view import NodeView


def layout_of(x: Tensor) -> Layout:
    return x._rows if isinstance(x, NodeTensor) else Layout(ALONE, (len(x),))


def local_of(x: Tensor) -> Tensor:
    """The rows that are stored here. Unlike `local()`, their gradient is not scaled."""
    return x._local if isinstance(x, NodeTensor) else x


def rows_of(x: Tensor) -> tuple[Layout, Tensor]:
    return layout_of(x), local_of(x)


def history_of(x: Tensor) -> int:
    """A hash that is equal on ranks that computed `x` in the same way."""
    return x._history if isinstance(x, NodeTensor) else 0


def origin_of(name: object, group: Group) -> int:
    """The first history of an attribute that the ranks are dividing together.

    It differs from one such occasion to the next. So ranks that a sampler hands different data of
    one shape get an error, and never put their rows together.
    """
    return hash_of((name, group.ledger.handshakes))


def facts_of(x: Tensor, role: str = "the NodeTensor") -> Facts:
    """What the ranks must agree on before they exchange the rows of `x`."""
    return x._facts(role) if isinstance(x, NodeTensor) else {}


def gathered(x: Tensor, name: str) -> Tensor:
    """The whole tensor, to be read only, for a caller that has warned of the cost itself."""
    if isinstance(x, NodeView):
        return x.rows._gather(name).movedim(0, x.axis)
    return x._gather(name) if isinstance(x, NodeTensor) else x


def is_dropped(x: Tensor) -> bool:
    """Whether dropout made `x`, so that the next step will bring other values."""
    return isinstance(x, NodeTensor) and x._dropped


def group_of(*tensors: Any) -> Group:
    return next((x._rows.group for x in tensors if isinstance(x, NodeTensor)), ALONE)


def placement_of(*tensors: Any) -> Placement | None:
    return next((x._rows.placement for x in tensors if isinstance(x, NodeTensor)), None)


def layout_like(group: Group, count: int, *tensors: Any) -> Layout:
    """The layout of the first `NodeTensor` with `count` rows, or else an even one."""
    layouts = [x._rows for x in tensors if isinstance(x, NodeTensor)]
    fitting = next((rows for rows in layouts if rows.total == count), None)
    return fitting or (layouts[0].rows(count) if layouts else Layout.even(group, count))


def in_ranges(x: Any) -> Any:
    """`x` with a contiguous range of rows on each rank, which a partition does not give."""
    if not isinstance(x, NodeTensor) or x._rows.positions is None:
        return x
    return moved(x, x._rows.rows(len(x)))


def moved(x: Tensor, rows: Layout) -> NodeTensor:
    """A `NodeTensor` in another layout."""
    old, own = rows_of(x)
    own = own if rows == old else collectives.move_rows(own, old, rows)
    return NodeTensor(own, rows, history_of(x))


def move_in_place(x: Tensor, rows: Layout) -> None:
    """Gives a leaf another layout. The object stays, as an optimiser needs it to."""
    assert isinstance(x, NodeTensor)
    old, own = rows_of(x)
    x._rows = rows
    if rows != old:
        x._stored = collectives.move_rows(own.detach(), old, rows).requires_grad_(own.requires_grad)
        x._link()
