"""Turns modules into row maps, so that they can run by blocks or chunks, and again in backward.

That is right only for modules that treat each row alone, so it is done for a list of known ones.
Dropout takes its values from the position in the whole tensor. Batch norm first gets its
statistics from a pass of its own, which is differentiable like the rest, and is then a row map.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.func import functional_call

from .._compat import has_hooks
from ..distributed import Layout, collectives
from ..kernels.matrix import sum_dtype
from ..tensor.rules.random import dropout_from, key_for, start_of
from ..tensor.rules.reductions import warn_if_partial
from .steps import CallModule, RowMap, Step, is_simple_linear, linear

ROW_WISE = (
    *(nn.Identity, nn.Linear, pyg.Linear, nn.LayerNorm, nn.RMSNorm, nn.ReLU, nn.ReLU6),
    *(nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.Softplus, nn.Hardtanh, nn.Hardswish),
)
ROW_WISE_FUNCTIONS = (
    *(torch.relu, torch.tanh, torch.sigmoid),
    *(F.relu, F.elu, F.leaky_relu, F.gelu, F.silu),
)


class Function(nn.Module):
    """Holds a plain function, such as `torch.relu`, among the modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


def flattened(step: Step) -> Iterator[Step]:
    """The call of a `torch.nn.Sequential` as those of its modules."""
    module = step.module if isinstance(step, CallModule) else None
    if type(module) is not nn.Sequential or has_hooks(module) or len(module) == 0:
        yield step
        return
    for at, child in enumerate(module):
        yield from flattened(CallModule(child, (step.output,) if at else step.inputs, step.output))


def _is_known(call: CallModule) -> bool:
    """Whether the call is of a module without hooks or further arguments."""
    module = call.module
    if call.arguments or not isinstance(module, nn.Module):
        return False
    return not any(map(has_hooks, module.modules()))


def batch_norm_of(call: CallModule) -> nn.BatchNorm1d | None:
    module: Any = call.module
    norm = module.module if type(module) is pyg.BatchNorm else module
    return norm if type(norm) is nn.BatchNorm1d and _is_known(call) else None


def treats_rows_alone(module: nn.Module) -> bool:
    """Whether the module, in its present mode, is known to treat each row alone."""
    for call in flattened(CallModule(module)):
        assert isinstance(call, CallModule)
        norm, own = batch_norm_of(call), call.module
        is_listed = type(own) is nn.Dropout or _is_row_wise(own)
        if uses_batch_statistics(norm) if norm else not (is_listed and _is_known(call)):
            return False
    return True


def as_row_map(call: CallModule, rows: Layout) -> RowMap | None:
    """The call as a row map, or `None` unless the module is known to treat each row alone."""
    module: Any = call.module
    if not _is_known(call):
        return None
    if is_simple_linear(module):
        return linear(module, call.inputs[0], call.output)  # type: ignore[return-value]
    if type(module) is nn.Dropout:
        return _dropout(call, rows, float(module.p) if module.training else 0.0)
    if not _is_row_wise(module):
        return None
    module = copy.copy(module)  # Its settings may change before the step runs again.
    named = dict(module.named_parameters())
    copies = bool(getattr(module, "inplace", False))

    def run(block: Tensor, *weights: Tensor) -> Tensor:
        block = block.clone() if copies else block
        given = dict(zip(named, weights, strict=True))
        return functional_call(module, given, block) if given else module(block)

    return RowMap(run, call.inputs, call.output, tuple(named.values()))


def _is_row_wise(module: Any) -> bool:
    if type(module) is Function:
        return module.function in ROW_WISE_FUNCTIONS
    if type(module) in (nn.LayerNorm, nn.RMSNorm):
        return len(module.normalized_shape) == 1
    if type(module) is pyg.LayerNorm:
        return module.mode == "node"
    return type(module) in ROW_WISE


def _dropout(call: CallModule, rows: Layout, p: float) -> RowMap:
    if p == 0:
        return RowMap(_identity, call.inputs, call.output, saves=False)
    key = key_for(rows.group)

    def run(block: Tensor, row: int) -> Tensor:
        return dropout_from(block, p, key, start_of(rows, block, row))

    return RowMap(run, call.inputs, call.output, saves=False, takes_row=True)


def _identity(x: Tensor) -> Tensor:
    return x


def uses_batch_statistics(norm: nn.BatchNorm1d) -> bool:
    return norm.training or norm.running_mean is None


def batch_norm(
    call: CallModule, norm: Any, rows: Layout, by_blocks: Callable[[RowMap], Tensor]
) -> RowMap:
    """Batch norm as a row map. Any batch statistics are computed here, in a pass of their own.

    `by_blocks` makes that pass: it runs a step on the norm's input, with one row of result for each
    block.
    """
    mean, variance = norm.running_mean, norm.running_var
    if uses_batch_statistics(norm):
        warn_if_partial(rows, "batch_norm")
        mean, variance = _statistics(by_blocks(RowMap(_moments, call.inputs, "moments")), rows)
        if norm.training and norm.track_running_stats:
            _update(norm, mean, variance * (rows.total / (rows.total - 1)))
    scale = (variance + norm.eps).rsqrt()
    scale = scale if norm.weight is None else scale * norm.weight
    shift = torch.zeros_like(mean) if norm.bias is None else norm.bias
    step = RowMap(_normalized, call.inputs, call.output)
    return replace(step, weights=(mean.clone(), scale, shift))


def _normalized(block: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, block - mean, scale).to(block.dtype)


def _moments(block: Tensor) -> Tensor:
    block = block.to(sum_dtype(block.dtype))
    mean = block.sum(0) / max(1, len(block))
    squares = (block - mean).square().sum(0)
    return torch.stack([torch.full_like(mean, len(block)), mean, squares])[None]


def _statistics(moments: Tensor, rows: Layout) -> tuple[Tensor, Tensor]:
    """The mean and variance over all rows, joined from those of the blocks."""
    (counts, means, squares), group = moments.unbind(1), rows.group
    mean = collectives.sum_ranks((counts * means).sum(0), group) / rows.total
    squares = squares + counts * (means - collectives.replicate(mean, group)).square()
    return mean, collectives.sum_ranks(squares.sum(0), group) / rows.total


@torch.no_grad()
def _update(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked += 1
    momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.lerp_(value.to(running.dtype), momentum)
