"""Turns modules into steps that run by blocks of rows, and again in backward.

That is right only for modules that treat each row alone, so it is done for a list of known ones.
Any other module runs as usual, between two recomputed stretches. Dropout takes its values from
the position in the whole tensor. Batch norm first gets its statistics from a pass of its own,
which is differentiable like the rest, and is then a row-wise map.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.func import functional_call

from ...distributed import collectives
from ...distributed.agreement import Agreement
from ...kernels.counter import draw_key
from ...kernels.matrix import sum_dtype
from ...tensor import NodeTensor, rows_of
from ...tensor.equality import equal_on_all_ranks
from ...tensor.parameters import replicate_all
from ...tensor.rules.random import dropout_from, start_of
from ...tensor.rules.reductions import warn_if_partial
from ..base import has_hooks, is_simple_linear
from .blocks import Blocks, Step
from .chain import Function
from .transform import Bias, Transform

# Each batch norm repeats the stretch before it, so a new stretch begins after this many.
MAX_NORMS = 4
ROW_WISE = (
    *(nn.Identity, nn.Linear, pyg.Linear, Transform, nn.LayerNorm, nn.RMSNorm, nn.ReLU, nn.ReLU6),
    *(nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.Softplus, nn.Hardtanh, nn.Hardswish, Bias),
)
ROW_WISE_FUNCTIONS = (
    torch.relu,
    torch.tanh,
    torch.sigmoid,
    F.relu,
    F.elu,
    F.leaky_relu,
    F.gelu,
    F.silu,
)


def recomputed(
    modules: Sequence[nn.Module], x: Tensor, spills: Callable[[int], bool] | None = None
) -> Tensor:
    """`x` through the modules. See `Blocks` for `spills`."""
    stretch = _Stretch(x)
    for module in _flattened(modules):
        norm = module.module if type(module) is pyg.BatchNorm and not has_hooks(module) else module
        if (
            stretch.x.dim() != 2
            or stretch.x.layout != torch.strided
            or any(map(has_hooks, module.modules()))
        ):
            stretch = _Stretch(module(stretch.result()))
        elif type(module) is nn.Dropout:
            stretch.add_dropout(module)
        elif type(norm) is nn.BatchNorm1d and stretch.rows.total > 1:
            stretch = _Stretch(stretch.result()) if stretch.norms == MAX_NORMS else stretch
            stretch.add_norm(norm)
        elif _is_row_wise(module):
            stretch.add_module(module)
        else:
            stretch = _Stretch(module(stretch.result()))
    return stretch.result(spills)


def _flattened(modules: Sequence[nn.Module] | nn.Sequential) -> Iterator[nn.Module]:
    for module in modules:
        yield from (
            _flattened(module)
            if type(module) is nn.Sequential and not has_hooks(module)
            else [module]
        )


def _is_row_wise(module: Any) -> bool:
    if type(module) is Function:
        return module.function in ROW_WISE_FUNCTIONS
    if type(module) in (nn.LayerNorm, nn.RMSNorm):
        return len(module.normalized_shape) == 1
    if type(module) is pyg.LayerNorm:
        return module.mode == "node"
    return all(type(part) in ROW_WISE for part in module.modules())


class _Stretch:
    """Steps that have not run yet, and their input."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.rows, self.norms = x, rows_of(x)[0], 0
        self.steps: list[Step] = []

    def _shared(self, *tensors: Tensor) -> list[Tensor]:
        if not equal_on_all_ranks("DecoupledSequential", tensors, self.rows.group):
            raise ValueError("DecoupledSequential: the ranks differ in a module's weights")
        return replicate_all(tensors, self.rows.group)

    def add_module(self, module: nn.Module) -> None:
        named = dict(module.named_parameters())
        copies = bool(getattr(module, "inplace", False))

        def run(block: Tensor, _: int, *tensors: Tensor) -> Tensor:
            block = block.clone() if copies else block
            return (
                functional_call(module, dict(zip(named, tensors, strict=True)), block)
                if named
                else module(block)
            )

        is_linear = is_simple_linear(module) and list(named) in (["weight"], ["weight", "bias"])
        self.steps.append(Step(run, self._shared(*named.values()), is_linear))

    def add_dropout(self, module: nn.Dropout) -> None:
        if module.training and module.p > 0:
            key, p, rows = draw_key(), float(module.p), self.rows
            self.steps.append(
                Step(lambda block, row: dropout_from(block, p, key, start_of(rows, block, row)))
            )

    def add_norm(self, norm: Any) -> None:
        mean, variance = norm.running_mean, norm.running_var
        if norm.training or mean is None:
            warn_if_partial(self.rows, "batch_norm")
            mean, variance = self._statistics()
            self.norms += 1
            if norm.training and norm.track_running_stats:
                _update(norm, mean, variance * (self.rows.total / (self.rows.total - 1)))
        scale, shift = (variance + norm.eps).rsqrt(), torch.zeros_like(mean)
        scale, shift = (
            scale if norm.weight is None else scale * norm.weight,
            shift if norm.bias is None else norm.bias,
        )

        def run(block: Tensor, _: int, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
            return torch.addcmul(shift, block - mean, scale).to(block.dtype)

        self.steps.append(Step(run, self._shared(mean.clone(), scale, shift)))

    def _statistics(self) -> tuple[Tensor, Tensor]:
        """The mean and variance over all rows, joined from those of the blocks."""

        def moments(block: Tensor, _: int) -> Tensor:
            block = block.to(sum_dtype(block.dtype))
            mean = block.sum(0) / max(1, len(block))
            return torch.stack(
                [torch.full_like(mean, len(block)), mean, (block - mean).square().sum(0)]
            )[None]

        counts, means, squares = self._run([*self.steps, Step(moments)], reduces=True).unbind(1)
        group, total = self.rows.group, self.rows.total
        mean = collectives.sum_ranks((counts * means).sum(0), group) / total
        squares = squares + counts * (means - collectives.replicate(mean, group)).square()
        return mean, collectives.sum_ranks(squares.sum(0), group) / total

    def _run(self, steps: list[Step], reduces: bool, spills: Any = None) -> Tensor:
        if isinstance(self.x, NodeTensor) and reduces:
            with Agreement(self.rows.group, "batch_norm") as agreement:
                agreement.require(self.x._facts())
        tensors = [tensor for step in steps for tensor in step.tensors]
        blocks = Blocks(steps, self.rows.own.start, reduces, self.rows.budget, spills)
        return blocks(rows_of(self.x)[1], tensors)

    def result(self, spills: Callable[[int], bool] | None = None) -> Tensor:
        if not self.steps:
            return self.x
        out = self._run(self.steps, False, spills)
        return self.x._like(out) if isinstance(self.x, NodeTensor) else out


@torch.no_grad()
def _update(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked += 1
    momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.lerp_(value.to(running.dtype), momentum)
