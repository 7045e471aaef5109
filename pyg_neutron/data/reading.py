"""Steps of `from_data`: reading the attributes, taking a rank's rows, and moving to a device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from ..distributed import Group, Layout, collectives
from ..distributed.agreement import Agreement
from ..distributed.group import rank_device
from ..kernels.memory import naming_the_budget
from ..tensor import NodeTensor, origin_of
from .attributes import Place, attributes, check_graphs, divided_places


def read_values(data: Any, group: Group) -> tuple[dict[Place, Any], set[Place]]:
    """Checks the user's data, and returns its attributes and which of them to divide by rows."""
    if not isinstance(data, Data | HeteroData):
        hint = " Pass src=0 if only rank 0 has the data." if data is None else ""
        raise TypeError(
            f"from_data takes a PyG Data or HeteroData (got {type(data).__name__}).{hint}"
        )
    check_graphs(data)
    return {at: _moved(x, None, group) for at, x in attributes(data).items()}, divided_places(data)


def own_rows(x: Tensor, place: Place, group: Group) -> NodeTensor:
    """This rank's rows of `x`, as a copy, so that the whole tensor can be freed.

    They share its memory if there is one rank, or if `x` needs a gradient and so will be updated.
    """
    rows = Layout.even(group, len(x))
    if x.requires_grad:
        own = collectives.shard(x.view_as(x) if group.size == 1 else x, rows)
        if own.requires_grad:
            own.retain_grad()
    elif group.size == 1:
        own = x.detach().contiguous()
    else:
        own = x[rows.own].clone(memory_format=torch.contiguous_format)
    return NodeTensor(own, rows, origin_of(place, group))


def to_device(
    values: dict[Place, Any], device: torch.device | str | int | None, group: Group
) -> dict[Place, Any]:
    """Moves the attributes. If one rank runs out of memory, all ranks raise."""
    with Agreement(group, "moving the data"), naming_the_budget():
        return {at: _moved(value, device, group) for at, value in values.items()}


def _moved(value: Any, device: torch.device | str | int | None, group: Group) -> Any:
    if isinstance(value, Tensor):
        return value.to(rank_device(value.device, group) if device is None else device)
    return value.to(device) if device is not None and hasattr(value, "to") else value
