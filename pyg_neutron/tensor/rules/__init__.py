"""What each torch operation does with a `NodeTensor`.

A rule takes a `Call` and returns its result, or `NotImplemented` to have the operands gathered.
An operation without a rule is gathered too, so it is slow but never wrong.

Whether a result is a `NodeTensor` must not depend on the number of ranks, because that decides
which generator a later dropout draws from.
"""

import sys
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ... import _compat
from ...distributed import Group
from ...kernels.eager import eager
from .. import metrics
from ..access import group_of
from ..dispatch import DividedTensor
from ..node_view import NodeView, divided_axis, divided_rows, on_axis
from ..workers import refuse_in_worker
from . import (  # noqa: F401
    identity,
    indexing,
    joining,
    losses,
    optimizers,
    random,
    reductions,
    rowwise,
    scattering,
    shapes,
)
from .any_axis import along_any_axis
from .axes import as_masked_fill
from .call import RULES, Call, Rule, leaves
from .gathering import gathered
from .views import with_views


@eager
def _dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    rule = RULES.get(func)
    if rule is identity.metadata or (rule is None and identity.is_plain_property(func)):
        with _compat.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    if _compat.is_transforming():
        raise NotImplementedError(
            "A NodeTensor supports neither torch.func nor forward-mode derivatives. Use "
            "torch.autograd, or plain tensors from .full()"
        )
    call = Call(func, args, kwargs)
    if get_worker_info() is not None:
        refuse_in_worker(_group_of(call))
    result = _by_rule(call, rule)
    if type(result) is torch.Tensor and "torchmetrics" in sys.modules and _group_of(call).size > 1:
        metrics.note_reader()
    return result


def _group_of(call: Call) -> Group:
    return group_of(*map(divided_rows, call.tensors()))


def _by_rule(call: Call, rule: Rule | None) -> Any:
    args, kwargs = call.args, call.kwargs
    if (fill := as_masked_fill(call)) is not None and divided_axis(call.input) is not None:
        fill.run()
        return None
    if any(isinstance(x, NodeView) for x in leaves((args, kwargs))):
        return with_views(call)
    if kwargs.get("out") is not None:
        rule = rowwise.pointwise_into if rule is rowwise.pointwise else None
    result = NotImplemented if rule is None else rule(call)
    result = along_any_axis(call) if result is NotImplemented else result
    return gathered(call) if result is NotImplemented else result


@eager
def _dispatch_below_autograd(func: Any, args: Any, kwargs: Any) -> Any:
    """For torch's C++ code, which skips `__torch_function__`. Autograd has seen the call."""
    if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
        x = divided_rows(args[0])
        return on_axis(x._like(x._stored.detach()), divided_axis(args[0]) or 0)
    with torch.no_grad():
        return gathered(Call(func, args, kwargs).mapped(_whole_view), below_autograd=True)


def _whole_view(x: torch.Tensor) -> torch.Tensor:
    return x.rows.full().detach().movedim(0, x.axis) if isinstance(x, NodeView) else x


DividedTensor._dispatch = staticmethod(_dispatch)
DividedTensor._dispatch_below_autograd = staticmethod(_dispatch_below_autograd)
