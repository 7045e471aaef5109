"""`parallelize`."""

from __future__ import annotations

from itertools import chain
from typing import Protocol, TypeVar

import torch
from torch.distributed import ProcessGroup
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..distributed import Group
from ..distributed.group import rank_device
from ..distributed.placement import Placement
from ..tensor import NodeTensor
from ..tensor.parameters import Replicas
from .base import swap_layers
from .embedding import NodeEmbedding

M = TypeVar("M", bound=Module)


class PlanLike(Protocol):
    """What `parallelize` needs of the result of `make_plan`."""

    @property
    def placement(self) -> Placement | None: ...

    def _check(self, model: Module, group: Group) -> None: ...


def parallelize(model: M, plan: PlanLike | None = None, *, group: ProcessGroup | None = None) -> M:
    """Readies a model built from PyG layers to train across ranks, in place, and returns it.

    PyG's layers become their `TP*` forms, every rank gets rank 0's parameters and buffers, and
    each backward ends by averaging the parameters' gradients over the ranks. `Parameter`
    objects, attribute paths and `state_dict` keys stay as they were. Any other
    `MessagePassing` layer keeps its class, and its messages are divided. Every rank must call
    this; under torchrun it joins the process group.

    Args:
        model: The model. Several modules go in as a `torch.nn.ModuleList`.
        plan: From `make_plan`. It is checked against the model and the ranks, and the rows of any
            `NodeEmbedding` move to its T ranks. It takes effect through `plan.place(data)`.
        group: The process group, if not the default one.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"parallelize takes a torch.nn.Module (got {type(model).__name__}). Pass several "
            "modules as a torch.nn.ModuleList"
        )
    if plan is not None and not hasattr(plan, "placement"):
        raise TypeError(f"'plan' must come from make_plan, or be None (got {type(plan).__name__})")
    replicas = Replicas(Group.join(group))
    if plan is not None:
        plan._check(model, replicas.group)
        for module in model.modules():
            if isinstance(module, NodeEmbedding):
                module._place(plan.placement)
    model._apply(lambda x: x.to(rank_device(x.device, replicas.group)) if x.is_cuda else x)
    replicas.synchronize(
        x
        for x in chain(model.parameters(), model.buffers())
        if not is_lazy(x) and not isinstance(x, NodeTensor) and x.layout == torch.strided
    )
    swap_layers(model)
    replicas.manage(model)
    return model
