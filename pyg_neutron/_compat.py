"""The private names of torch, PyG and torchmetrics that this package relies on, so that an upgrade
has one file to check. `.ci/oldest` tests the other end of the supported range.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from multiprocessing.context import get_spawning_popen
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
refuse_data_pointer: Callable[[Tensor], None] = _core._set_throw_on_mutable_data_ptr
is_view = Tensor._is_view


def swap_tensors(a: Tensor, b: Tensor) -> None:
    """`torch.utils.swap_tensors`, without its check that nothing else refers to the tensors."""
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    _core._swap_tensor_impl(a, b)


def schema_of(operation: Any) -> Any:
    return operation._schema


def decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's operations, written in simpler ones."""
    return torch._decomp.decomposition_table


# Autograd.
backward_id: Callable[[], int] = _core._current_graph_task_id  # It is -1 outside backward.
retains_graph: Callable[[], bool] = _core._autograd._get_current_graph_task_keep_graph
fills_every_grad: Callable[[], bool] = torch.autograd._is_checkpoint_valid
is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def after_backward(run: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(run)


def saved_tensors_hooks() -> object:
    return _core._autograd._top_saved_tensors_default_hooks(False)


def intercepts_saved_tensors() -> bool:
    """Whether hooks for saved tensors are active, as under activation checkpointing."""
    return saved_tensors_hooks() is not None


def is_in_custom_function() -> bool:
    """Whether this runs inside the `forward` of an `autograd.Function`."""
    return not (_core._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_transforming() -> bool:
    """Whether derivatives are taken in a way that neither collectives nor kernels follow."""
    return _core._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether only torch's own operations will do: in a trace, an export or a transform."""
    return is_transforming() or torch.jit.is_tracing() or torch.compiler.is_exporting()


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


def is_collective(func: Any) -> bool:
    """Whether it is a function of `torch.distributed`, or an operation behind one."""
    module = getattr(func, "__module__", None)
    return module in ("torch.distributed.distributed_c10d", "torch._ops.c10d")


def is_spawning() -> bool:
    """Whether `multiprocessing` is pickling the arguments of a new process."""
    return get_spawning_popen() is not None


# Modules.
def backward_hooks(module: Module) -> Sequence[dict[int, Any]]:
    """The module's own dicts of backward hooks, so that hooks added later show up in them."""
    return module._backward_hooks, module._backward_pre_hooks


def has_global_backward_hooks() -> bool:
    return bool(_modules._global_backward_hooks or _modules._global_backward_pre_hooks)


def has_forward_hooks(module: Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_hooks(module: Module) -> bool:
    """Whether a call does more than the class's `forward`. Lazy modules do until their first."""
    return (
        has_forward_hooks(module)
        or any(backward_hooks(module))
        or "forward" in vars(module)
        or (bool(_modules._has_any_global_hook()) and _has_acting_global_hooks())
    )


def observer(hook: Callable[..., None]) -> Callable[..., None]:
    """Marks a global hook that may miss a call, so that it does not change how a model runs."""
    marked = partial(hook)
    marked.only_observes = True  # type: ignore[attr-defined]
    return marked


def _has_acting_global_hooks() -> bool:
    forward = [
        *_modules._global_forward_pre_hooks.values(),
        *_modules._global_forward_hooks.values(),
    ]
    has_backward = bool(_modules._global_backward_hooks or _modules._global_backward_pre_hooks)
    return has_backward or not all(hasattr(hook, "only_observes") for hook in forward)


# PyG.
_MESSAGE_HOOKS = [
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("pre_", "")
]


def drop_hooks(layer: Any, hooks: Sequence[Callable[..., Any]]) -> None:
    for table in (layer._propagate_forward_pre_hooks, layer._forward_hooks):
        for key in [key for key, hook in table.items() if hook in hooks]:
            del table[key]


def has_message_hooks(layer: Module) -> bool:
    return any(getattr(layer, hooks) for hooks in _MESSAGE_HOOKS)


def forward_hooks(module: Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def stated_size(layer: Any, graph: Any, size: Any) -> list[int | None]:
    """The numbers of sources and targets that PyG reads from a call. It checks the graph too."""
    return layer._check_input(graph, size)


def set_size(layer: Any, size: list[int | None], side: int, x: Tensor) -> None:
    layer._set_size(size, side, x)


def special_arguments(layer: Any, graph: Any, size: list[int | None]) -> dict[str, Any]:
    """Those of `message` and its kin that come from the graph, such as `index`."""
    return layer._collect(set(), graph, size, {})


def lift(layer: Any, x: Tensor, index: Tensor) -> Tensor:
    """`x_j` from `x`, with PyG's error message for a bad id."""
    return layer._index_select(x, index)


def store_of(data: Any) -> Any:
    """The attributes of a homogeneous `Data`."""
    return data._store


def type_of(store: Any) -> Any:
    """The node or edge type of a store, or `None` in a homogeneous `Data`."""
    return store._key


def release_saved(ctx: Any) -> None:
    """Makes autograd let go of what a Function has saved, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


# torchmetrics.
def updating_metrics() -> Iterator[Any]:
    """The metrics whose `update` is on the call stack. torchmetrics has no hook for that."""
    source = vars(sys.modules["torchmetrics.metric"])
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals is source and "update" in frame.f_code.co_freevars:
            yield frame.f_locals["self"]


def wrap_metric_sync(metric_class: Any, wrapper: Callable[..., None]) -> None:
    """Has every sync call `wrapper(metric, gather, join)`. `join(gather)` is the usual sync."""
    join = metric_class._sync_dist
    default = sys.modules["torchmetrics.metric"].gather_all_tensors

    def sync(metric: Any, dist_sync_fn: Any = default, process_group: Any = None) -> None:
        wrapper(metric, dist_sync_fn, partial(join, metric, process_group=process_group))

    metric_class._sync_dist = sync


def timeout_of(group: Any) -> timedelta | None:
    """The timeout of a process group of gloo or NCCL, and `None` for any other."""
    for backend in map(group._get_backend, group._device_types):
        if type(backend).__name__ in ("ProcessGroupGloo", "ProcessGroupNCCL"):
            return backend.options._timeout
    return None


def set_timeout(timeout: timedelta, group: Any) -> None:
    """Newer versions of torch have a public name for this, and warn about the private one."""
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)
