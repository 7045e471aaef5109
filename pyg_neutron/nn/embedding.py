"""`NodeEmbedding`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Parameter

from ..distributed import Group, Layout
from ..distributed.placement import Placement
from ..tensor import NodeTensor, layout_of
from ..tensor.access import move_in_place
from ..tensor.rules.lookups import rows_named


class NodeEmbedding(torch.nn.Module):
    """A learnable row for each node. The ranks divide its rows, gradients and optimiser state.

    Calling it gives a `NodeTensor` of shape `[num_nodes, channels]`. The values start as standard
    normal ones, the same for any number of ranks. The `state_dict` is that of a
    `torch.nn.Embedding`. Saving it gathers the rows, so every rank must call `torch.save`.

    Args:
        num_nodes: The number of rows.
        channels: Their width.
        group: The process group, if not the default one. Under torchrun, it is joined here.
    """

    def __init__(self, num_nodes: int, channels: int, *, group: ProcessGroup | None = None) -> None:
        super().__init__()
        if min(num_nodes, channels) < 0:
            raise ValueError(f"NodeEmbedding cannot have the shape [{num_nodes}, {channels}]")
        self.num_nodes, self.channels = num_nodes, channels
        rows = Layout.even(Group.join(group), num_nodes)
        self.weight = Parameter(NodeTensor(torch.empty(rows.count, channels), rows))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.weight.normal_()

    def forward(self, ids: Tensor | None = None) -> Tensor:
        """The whole table or, as from a `torch.nn.Embedding`, the rows of these `ids`."""
        if ids is None:
            return self.weight
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
            found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise TypeError(f"NodeEmbedding takes a tensor of int64 or int32 ids (got {found})")
        return rows_named(self.weight, ids)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle holds the whole table, which the ranks that load it divide again."""
        super().__setstate__(state)
        self._divide(Layout.even(Group.join(), self.num_nodes))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        rows = layout_of(self.weight)
        super()._load_from_state_dict(*args, **kwargs)
        self._divide(rows)  # With `assign=True`, the whole table has taken its place.

    def _divide(self, rows: Layout) -> None:
        if not isinstance(whole := self.weight, NodeTensor):
            own = NodeTensor(whole.detach()[rows.own].clone(), rows)
            self.weight = Parameter(own, whole.requires_grad)

    def _place(self, placement: Placement | None) -> None:
        """Moves the rows to the ranks that hold the data's. The `Parameter` object stays."""
        rows = replace(layout_of(self.weight), placement=placement)
        move_in_place(self.weight, rows.rows(self.num_nodes))

    def extra_repr(self) -> str:
        return f"{self.num_nodes}, {self.channels}"
