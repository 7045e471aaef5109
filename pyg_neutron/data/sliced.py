"""`FeatureSlicedData`: a PyG `Data` whose per-node tensors are divided among the ranks."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch_geometric.data import Data

from ..distributed import Group, Layout, NodeTensor, collectives
from ..distributed.agreement import Agreement
from ..distributed.group import rank_device
from .attributes import check_graph, describe, divided_keys
from .transfer import receive_from


class FeatureSlicedData(Data):
    """A `Data` whose per-node features and labels are `NodeTensor`s.

    Masks, index tensors, edge attributes and the graph are whole on every rank.
    """

    @classmethod
    def from_data(
        cls,
        data: Data | None,
        *,
        group: ProcessGroup | None = None,
        src: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> FeatureSlicedData:
        """Keeps this rank's rows of `data`, which is left as it is.

        Every rank must call this; under torchrun it joins the process group. Ranks whose data
        differ get an error that names the attribute.

        Args:
            data: Any homogeneous PyG `Data`.
            group: The process group, if not the default one.
            src: The rank, within the group, whose data counts. The others may pass `None`.
            device: Where to put the result. By default, tensors stay on the CPU or the GPU.
        """
        ranks = Group.join(group)
        values: dict[str, Any] = {}
        with Agreement(ranks, "from_data") as agreement:
            agreement.require({"'src'": src})
            if src is not None and src not in range(ranks.size):
                raise ValueError(f"'src' must be a rank from 0 to {ranks.size - 1} (got {src})")
            if src in (None, ranks.rank):
                if not isinstance(data, Data):
                    hint = " Pass src=0 if only rank 0 has the data." if data is None else ""
                    raise TypeError(
                        f"from_data takes a PyG Data (got {type(data).__name__}).{hint}"
                    )
                check_graph(data)
                values = data.to_dict()
                values = {key: _moved(x, None, ranks) for key, x in values.items()}
                divided, count = divided_keys(data), data.num_nodes or 0
                if src is None and ranks.size > 1:
                    agreement.require(
                        {f"data.{key}": describe(values[key]) for key in sorted(values)}
                    )
        if src is not None and ranks.size > 1:
            mine = (values, divided, count) if ranks.rank == src else None
            values = receive_from(src, mine, ranks)
        else:
            rows = Layout.even(ranks, count)
            for key in divided:
                values[key] = NodeTensor(_own_rows(values[key], rows), rows)

        out = cls()
        for key, value in values.items():
            out[key] = _moved(value, device, ranks)
        if ranks.size > 1 and isinstance(out.x, Tensor) and not isinstance(out.x, NodeTensor):
            warnings.warn(
                "data.x is not a dense tensor with a row for each node, so it stays whole and "
                "every rank does all the work",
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


def _own_rows(x: Tensor, rows: Layout) -> Tensor:
    """A copy, so that the whole tensor can be freed. One rank shares it instead."""
    if rows.group.size == 1 and not x.requires_grad:
        return x.detach().contiguous()
    own = collectives.shard(x, rows).clone(memory_format=torch.contiguous_format)
    if own.requires_grad:
        own.retain_grad()
    return own


def _moved(value: Any, device: torch.device | str | int | None, group: Group) -> Any:
    if isinstance(value, Tensor):
        return value.to(rank_device(value.device, group) if device is None else device)
    return value.to(device) if device is not None and hasattr(value, "to") else value
