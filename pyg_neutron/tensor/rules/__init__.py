"""What each torch operation does with a `NodeTensor`.

A rule takes a `Call` and returns its result, or `NotImplemented` to have the operands gathered.
An operation without a rule is gathered too, so it is slow but never wrong.

Whether a result is a `NodeTensor` must not depend on the number of ranks, because that decides
which generator a later dropout draws from.
"""

from typing import Any

import torch

from ... import _compat
from ...kernels.eager import eager
from ..node_tensor import NodeTensor
from . import identity, indexing, losses, optimizers, random, reductions, rowwise, shapes  # noqa: F401
from .call import RULES, Call
from .gathering import gathered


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
    if kwargs.get("out") is not None:
        rule = rowwise.pointwise_into if rule is rowwise.pointwise else None
    result = NotImplemented if rule is None else rule(call)
    return gathered(call) if result is NotImplemented else result


@eager
def _dispatch_below_autograd(func: Any, args: Any, kwargs: Any) -> Any:
    """For torch's C++ code, which skips `__torch_function__`. Autograd has seen the call."""
    if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
        return args[0]._like(args[0]._stored.detach())
    with torch.no_grad():
        return gathered(Call(func, args, kwargs), below_autograd=True)


NodeTensor._dispatch = staticmethod(_dispatch)
NodeTensor._dispatch_below_autograd = staticmethod(_dispatch_below_autograd)
