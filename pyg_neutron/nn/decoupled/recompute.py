"""Runs T tasks by blocks of rows, keeps only their input, and runs them again in backward.

That is right only for modules that treat each row alone, so it is done for a list of known ones.
Any other module runs as usual, between two recomputed stretches. Dropout takes its values from
the position in the whole tensor. Batch norm first gets its statistics from a pass of its own,
which is differentiable like the rest, and is then a row-wise map.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.func import functional_call

from ...distributed import NodeTensor, collectives
from ...distributed.agreement import Agreement
from ...distributed.rules.local import equal_on_all_ranks
from ...distributed.rules.random import dropout_from
from ...kernels import memory
from ...kernels.counter import draw_key
from ...kernels.dense import refuse_second_derivative
from ...kernels.matrix import sum_dtype
from ...propagation.inputs import rows_of
from ..base import has_hooks
from .chain import Function
from .transform import Transform

# Rows in a block. On CPU a block's activations stay in cache; a GPU needs more to stay busy.
BLOCK_ROWS = {"cpu": 4096, "cuda": 1 << 17}
# Each batch norm repeats the stretch before it, so a new stretch begins after this many.
MAX_NORMS = 4
ROW_WISE = (
    *(nn.Identity, nn.Linear, pyg.Linear, Transform, nn.LayerNorm, nn.RMSNorm, nn.ReLU, nn.ReLU6),
    *(nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.Softplus, nn.Hardtanh, nn.Hardswish),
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


class Step(NamedTuple):
    """`run(block, first_row, *tensors)`, with no state but its tensors."""

    run: Callable[..., Tensor]
    tensors: Sequence[Tensor] = ()


def recomputed(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    """`x` through the modules."""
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
    return stretch.result()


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
        return collectives.replicate_all(tensors, self.rows.group)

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

        self.steps.append(Step(run, self._shared(*named.values())))

    def add_dropout(self, module: nn.Dropout) -> None:
        if module.training and module.p > 0:
            key, p = draw_key(), float(module.p)
            self.steps.append(
                Step(lambda block, row: dropout_from(block, p, key, row * block.size(1)))
            )

    def add_norm(self, norm: Any) -> None:
        mean, variance = norm.running_mean, norm.running_var
        if norm.training or mean is None:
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

    def _run(self, steps: list[Step], reduces: bool) -> Tensor:
        if isinstance(self.x, NodeTensor) and reduces:
            with Agreement(self.rows.group, "batch_norm") as agreement:
                agreement.require(self.x._facts())
        tensors = [tensor for step in steps for tensor in step.tensors]
        return _ByBlocks.apply(steps, self.rows.own.start, reduces, rows_of(self.x)[1], *tensors)

    def result(self) -> Tensor:
        if not self.steps:
            return self.x
        out = self._run(self.steps, reduces=False)
        return self.x._like(out) if isinstance(self.x, NodeTensor) else out


@torch.no_grad()
def _update(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked += 1
    momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.lerp_(value.to(running.dtype), momentum)


def _through(steps: list[Step], block: Tensor, row: int, tensors: Sequence[Tensor]) -> Tensor:
    remaining = iter(tensors)
    for step in steps:
        block = step.run(block, row, *(next(remaining) for _ in step.tensors))
    return block


class _ByBlocks(torch.autograd.Function):
    """Gives a row for each row of `x` or, if the last step `reduces`, one for each block."""

    @staticmethod
    def forward(
        ctx: Any, steps: list[Step], first: int, reduces: bool, x: Tensor, *tensors: Tensor
    ) -> Tensor:
        device, size = x.device.type, BLOCK_ROWS["cpu" if x.is_cpu else "cuda"]
        ctx.plan = (steps, first, size, 1 if reduces else size)
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.save_for_backward(x, *tensors)
        blocks, places = x.split(size), None
        for at, block in enumerate(blocks):
            result = _through(steps, block, first + at * size, tensors)
            if places is None:
                out = memory.empty((len(blocks) if reduces else len(x), *result.shape[1:]), result)
                places = out.split(ctx.plan[3])
            places[at].copy_(result)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("recompute=True")
        (steps, first, size, out_size), needs = ctx.plan, ctx.needs_input_grad[3:]
        x, *tensors = (
            t.detach().requires_grad_(need)
            for t, need in zip(ctx.saved_tensors, needs, strict=True)
        )
        of_x = memory.empty(x.shape, x) if needs[0] else None
        sums = {
            at: torch.zeros_like(t, dtype=sum_dtype(t.dtype))
            for at, t in enumerate(tensors)
            if t.requires_grad
        }
        for at, (block, seed) in enumerate(
            zip(x.detach().split(size), grad.split(out_size), strict=True)
        ):
            block = block.detach().requires_grad_(needs[0])
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                result = _through(steps, block, first + at * size, tensors)
            found = torch.autograd.grad(
                result, [*(tensors[i] for i in sums), *[block] * needs[0]], seed
            )
            for total, part in zip(sums.values(), found, strict=False):
                total += part
            if of_x is not None:
                of_x[at * size :][:size] = found[-1]
        return None, None, None, of_x, *(sums.get(at) for at in range(len(tensors)))
