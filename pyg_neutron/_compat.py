"""The private names of torch and PyG that this package relies on, so that an upgrade has one file
to check. `.ci/oldest` tests the other end of the supported range.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["DisableTorchFunctionSubclass", "StorageWeakRef", "TorchDispatchMode", "tree_map_only"]

_core: Any = torch._C
_modules: Any = torch.nn.modules.module

# Tensor subclasses.
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
no_torch_function = _core._disabled_torch_function_impl
is_alias_of: Callable[[Tensor, Tensor], bool] = _core._is_alias_of
has_storage: Callable[[Tensor], bool] = _core._has_storage
is_zero_tensor = Tensor._is_zerotensor
is_view = Tensor._is_view


def schema_of(operation: Any) -> Any:
    return operation._schema


# Autograd.
backward_id: Callable[[], int] = _core._current_graph_task_id  # It is -1 outside backward.
retains_graph: Callable[[], bool] = _core._autograd._get_current_graph_task_keep_graph
fills_every_grad: Callable[[], bool] = torch.autograd._is_checkpoint_valid
is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def after_backward(run: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(run)


def intercepts_saved_tensors() -> bool:
    """As activation checkpointing does."""
    return _core._autograd._top_saved_tensors_default_hooks(False) is not None


def is_transforming() -> bool:
    """Whether derivatives are taken in a way that neither collectives nor kernels follow."""
    return _core._are_functorch_transforms_active() or forward_ad._current_level >= 0


@contextmanager
def without_tracing() -> Iterator[None]:
    state = _core._get_tracing_state()
    _core._set_tracing_state(None)
    try:
        yield
    finally:
        _core._set_tracing_state(state)


def count_gradient_hooks(parameter: Tensor) -> int:
    return len(parameter._backward_hooks or ()) + len(parameter._post_accumulate_grad_hooks or ())


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


# Modules.
def backward_hooks(module: Module) -> Sequence[dict[int, Any]]:
    """The tables themselves, which later hooks join."""
    return module._backward_hooks, module._backward_pre_hooks


def has_global_backward_hooks() -> bool:
    return bool(_modules._global_backward_hooks)


def has_forward_hooks(module: Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_hooks(module: Module) -> bool:
    """Whether a call does more than the class's `forward`. Lazy modules do until their first."""
    return (
        has_forward_hooks(module)
        or any(backward_hooks(module))
        or "forward" in vars(module)
        or bool(_modules._has_any_global_hook())
    )


# PyG.
_MESSAGE_HOOKS = [
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("pre_", "")
]


def has_message_hooks(layer: Module) -> bool:
    return any(getattr(layer, hooks) for hooks in _MESSAGE_HOOKS)


def propagate_pre_hooks(layer: Any) -> list[Callable[..., Any]]:
    return list(layer._propagate_forward_pre_hooks.values())


def store_of(data: Any) -> Any:
    """The attributes of a homogeneous `Data`."""
    return data._store


def type_of(store: Any) -> Any:
    """The node or edge type of a store, or `None` in a homogeneous `Data`."""
    return store._key


def release_saved(ctx: Any) -> None:
    """Makes autograd let go of what a Function has saved, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()
