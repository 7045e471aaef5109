"""`FeatureSlicedData`: a PyG `Data` whose per-node tensors are divided among the ranks."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch_geometric.data import Data, HeteroData

from ..distributed import Group, Layout, NodeTensor, collectives
from ..distributed.agreement import Agreement, hash_of
from ..distributed.group import rank_device
from .attributes import Place, attributes, check_graphs, describe, divided_places, name_of
from .transfer import receive_from


class FeatureSlicedData(Data):
    """A `Data` whose per-node features and labels are `NodeTensor`s.

    Masks, index tensors, edge attributes and the graph are whole on every rank.
    """

    @classmethod
    def from_data(
        cls,
        data: Data | HeteroData | None,
        *,
        group: ProcessGroup | None = None,
        src: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> FeatureSlicedData:
        """Keeps this rank's rows of `data`, which is left as it is.

        Every rank must call this; under torchrun it joins the process group. Ranks whose data
        differ get an error that names the attribute.

        Args:
            data: Any PyG `Data`. A `HeteroData` gives a `HeteroData`, with each node type divided.
            group: The process group, if not the default one.
            src: The rank, within the group, whose data counts. The others may pass `None`.
            device: Where to put the result. By default, tensors stay on the CPU or the GPU.
        """
        ranks = Group.join(group)
        with Agreement(ranks, "from_data") as agreement:
            agreement.require({"'src'": src})
            if src is not None and src not in range(ranks.size):
                raise ValueError(f"'src' must be a rank from 0 to {ranks.size - 1} (got {src})")
            values, divided = _read(data, ranks) if src in (None, ranks.rank) else ({}, set())
            if src is None and ranks.size > 1:
                places = sorted(values, key=name_of)
                agreement.require({name_of(place): describe(values[place]) for place in places})
        if src is not None and ranks.size > 1:
            values = receive_from(src, values, divided, ranks)
        else:
            values = {
                at: _own_rows(x, at, ranks) if at in divided else x for at, x in values.items()
            }

        out = FeatureSlicedHeteroData() if any(kind is not None for kind, _ in values) else cls()
        for (kind, key), value in values.items():
            (out if kind is None else out[kind])[key] = _moved(value, device, ranks)
            if key == "x" and ranks.size > 1 and not isinstance(value, NodeTensor):
                warnings.warn(
                    f"{name_of((kind, key))} is not a dense tensor with a row for each node, so it "
                    "stays whole and every rank does all the work",
                    stacklevel=2,
                )
        return out

    def feature_slice(self) -> Tensor:
        """This rank's columns of `x`, for all nodes. Every rank must call it."""
        x = self.x
        if not isinstance(x, NodeTensor):
            raise ValueError(f"data.x must be a NodeTensor (got {type(x).__name__})")
        group, width = x._rows.group, math.prod(x.shape[1:])
        with Agreement(group, "feature_slice") as agreement:
            agreement.require(x._facts("data.x"))
        local = x._local.reshape(x._rows.count, width)
        columns = collectives.to_columns(local, x._rows, Layout.even(group, width))
        return collectives.release(columns, group)


class FeatureSlicedHeteroData(HeteroData):
    """What `FeatureSlicedData.from_data` makes of a `HeteroData`."""


def _read(data: Any, group: Group) -> tuple[dict[Place, Any], set[Place]]:
    if not isinstance(data, Data | HeteroData):
        hint = " Pass src=0 if only rank 0 has the data." if data is None else ""
        raise TypeError(
            f"from_data takes a PyG Data or HeteroData (got {type(data).__name__}).{hint}"
        )
    check_graphs(data)
    return {at: _moved(x, None, group) for at, x in attributes(data).items()}, divided_places(data)


def _own_rows(x: Tensor, place: Place, group: Group) -> NodeTensor:
    """A copy, so that the whole tensor can be freed. One rank shares it instead.

    So do the rows of a learnable tensor, which must follow its updates.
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
    return NodeTensor(own, rows, hash_of(place))


def _moved(value: Any, device: torch.device | str | int | None, group: Group) -> Any:
    if isinstance(value, Tensor):
        return value.to(rank_device(value.device, group) if device is None else device)
    return value.to(device) if device is not None and hasattr(value, "to") else value
