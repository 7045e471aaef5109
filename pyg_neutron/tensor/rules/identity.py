"""Rules for what a tensor is, not what it holds: metadata, conversions and autograd's state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...distributed import collectives
from ..equality import equal_on_all_ranks
from ..node_tensor import NodeTensor
from .axes import CONVERSIONS
from .call import RULES, Call, rule
from .local import wrap
from .shapes import whole_meta


def _property(names: str, accessor: str = "__get__") -> Any:
    def register(handler: Any) -> Any:
        RULES.update({getattr(getattr(Tensor, name), accessor): handler for name in names.split()})
        return handler

    return register


def is_plain_property(func: Any) -> bool:
    if getattr(func, "__name__", "") != "__get__":
        return False
    return getattr(func.__self__, "__name__", "") not in ("T", "mT", "H", "mH", "real", "imag")


@rule("""
    size dim ndimension numel nelement __len__ element_size get_device is_floating_point
    is_complex is_signed is_conj is_neg is_same_size has_names result_type __dir__
    _has_compatible_shallow_copy_type
""")
def metadata(call: Call) -> Any:
    """The outer object knows these. The dispatcher asks it directly."""
    return NotImplemented


@rule("stride is_contiguous")
def strides(call: Call) -> Any:
    return call.func(whole_meta(call.input), *call.args[1:], **call.kwargs)


@rule("""
    data_ptr untyped_storage storage_offset is_inference is_pinned is_shared record_stream
    retain_grad _is_view new new_tensor
""")
@_property("requires_grad is_leaf retains_grad _version output_nr")
def of_stored_rows(call: Call) -> Any:
    if not isinstance(call.input, NodeTensor):
        return NotImplemented
    return call.func(call.input._local, *call.args[1:], **call.kwargs)


@_property("grad_fn")
def _grad_fn(call: Call) -> Any:
    """After a custom Function it is that Function's node, where modules put their hooks."""
    node = call.input._local.grad_fn
    return node.next_functions[0][0] if getattr(node, "adopts", False) else node


@_property("_base")
def _base(call: Call) -> Any:
    return call.input._parent


@rule(CONVERSIONS)
def _convert(call: Call) -> Any:
    """Other tensors only lend a type. Arguments such as a device may depend on the rank."""
    x, local = call.input, call.mapped(lambda x: x._local if isinstance(x, NodeTensor) else x)
    if call.name == "detach_":
        x._stored = x._local.detach()
        x._link()
        return x
    result = local.run()
    return wrap(result, x, x._rows, x._history) if isinstance(x, NodeTensor) else result


@rule("requires_grad_ share_memory_")
@_property("requires_grad", "__set__")
def _set_flag(call: Call) -> Any:
    x = call.input
    result = call.func(x._local, *call.args[1:], **call.kwargs)
    x._link()
    return None if result is None else x


@_property("grad data")
def _get_tensor(call: Call) -> Any:
    stored = call.func(call.input._local)
    return None if stored is None else call.input._like(stored)


@_property("grad data", "__set__")
def _set_tensor(call: Call) -> None:
    x, value = call.args
    if value is not None and value.shape != x.shape:
        raise ValueError(f"'{call.name}' must have shape {list(x.shape)} (got {list(value.shape)})")
    history = call.history()
    if isinstance(value, NodeTensor) and value._rows == x._rows:
        value = value._local
    elif value is not None:
        value = value.full() if isinstance(value, NodeTensor) else value
        if not equal_on_all_ranks(call.name, [value.detach()], x._rows.group):
            raise ValueError(f"The new '{call.name}' of a NodeTensor differs between ranks")
        value = collectives.shard(value, x._rows).clone()
    call.func(x._local, value)
    if call.name == "data":
        with _compat.DisableTorchFunctionSubclass():
            Tensor.detach_(x)
            call.func(x, x._like(value.detach()))
        x._link()
        x._edits[0] ^= history
    return None


@rule("register_hook")
def _register_hook(call: Call) -> Any:
    (x, hook), rows = call.args, call.input._rows

    def on_stored_rows(grad: Tensor | None) -> Tensor | None:
        whole = None if grad is None else NodeTensor(grad, rows)
        result = hook(whole)
        return None if whole is None or result is None else whole._own_gradient(result)

    return x._local.register_hook(on_stored_rows)


@rule("register_post_accumulate_grad_hook")
def _register_accumulated_hook(call: Call) -> Any:
    x, hook = call.args
    return x._local.register_post_accumulate_grad_hook(lambda _: hook(x))


def _seeds(outputs: Any, grads: Any) -> tuple[list[Tensor], list[Tensor | None]]:
    """Where backward starts, and with which gradients."""
    grads = [grads] if isinstance(grads, Tensor) else grads or [None] * len(outputs)
    starts, seeds = [], []
    for output, grad in zip(outputs, grads, strict=True):
        if isinstance(output, NodeTensor) and grad is not None:
            grad, output = output._own_gradient(grad), output._local
        output, grad = (x.full() if isinstance(x, NodeTensor) else x for x in (output, grad))
        starts.append(output)
        seeds.append(grad)
    return starts, seeds


def _targets(inputs: Any) -> Any:
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs
    return inputs and [x._local if isinstance(x, NodeTensor) else x for x in inputs]


@rule("backward")
def _backward(call: Call) -> None:
    options = {**call.kwargs, "inputs": _targets(call.kwargs.get("inputs"))}
    outputs = [call.input] if isinstance(call.input, Tensor) else call.input
    grads = options.pop("gradient" if call.func is Tensor.backward else "grad_tensors", None)
    torch.autograd.backward(*_seeds(outputs, grads), **options)


def _grad(call: Call) -> tuple[Tensor | None, ...]:
    (outputs, inputs), options = call.args, dict(call.kwargs)
    starts, seeds = _seeds(outputs, options.pop("grad_outputs", None))
    grads = torch.autograd.grad(starts, _targets(inputs), seeds, **options)
    return tuple(
        x._like(grad) if isinstance(x, NodeTensor) and grad is not None else grad
        for x, grad in zip(inputs, grads, strict=True)
    )


RULES.update({torch.autograd.grad: _grad, torch.autograd.backward: _backward})
