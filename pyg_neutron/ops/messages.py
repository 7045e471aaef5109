"""Runs a message's work on edges, fused or by blocks, and again in backward.

Only the inputs and a fused kernel's reductions are saved, so nothing with a row for each edge is.
Backward replays the expressions and not the layer's code, so statistics are updated once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..kernels import memory
from ..kernels.matrix import sum_dtype
from ..kernels.spans import span
from .blocks import Block, EdgesByTarget, Program
from .compiler import Fused


def on_edges(
    program: Program,
    fused: Fused | None,
    graph: EdgesByTarget,
    inputs: Sequence[Tensor],
    is_private: Sequence[bool],
) -> list[Tensor]:
    """Runs the program on this rank's edges. It is differentiable any number of times.

    An input that `is_private` is one that the user cannot write to, so backward needs no copy of
    it.
    """
    with torch.autocast(graph.rowptr.device.type, enabled=False), span("P"):
        if fused is None and len(list(islice(program.blocks(graph), 2))) == 1:
            return at_once(program, graph, inputs)
        return list(_OnEdges.apply(program, fused, graph, *saved_as(inputs, is_private)))


def saved_as(inputs: Sequence[Tensor], is_private: Sequence[bool]) -> list[Tensor]:
    """The inputs in the form that backward keeps: contiguous, and copied unless private.

    PyG saves copies for each edge, so its users may write to an input before backward.
    """
    saves = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    prepared: dict[int, Tensor] = {}
    for x, private in zip(inputs, is_private, strict=True):
        if id(x) not in prepared:
            prepared[id(x)] = _contiguous(x, copies=saves and not private)
    return [prepared[id(x)] for x in inputs]


def _contiguous(x: Tensor, copies: bool) -> Tensor:
    """A contiguous `x`, except that a constant's broadcast axes are not written out."""
    if 0 in x.stride() and not x.requires_grad:
        once = x[tuple(slice(None if step else 1) for step in x.stride())]
        return once.clone().expand(x.shape)
    return x.clone(memory_format=torch.contiguous_format) if copies else x.contiguous()


def at_once(program: Program, graph: EdgesByTarget, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Runs the program on all edges as one block, with autograd's own backward."""
    block = Block(graph, slice(0, len(graph.rowptr) - 1), slice(0, len(graph.sources)))
    found = []
    for out, (space, *_) in zip(
        program(block, program.read(block, inputs)), program.writes, strict=True
    ):
        if isinstance(rows := block.place(space), Tensor):
            found.append(out.new_empty(out.shape).index_copy(0, rows, out))
        else:
            found.append(out.clone(memory_format=torch.contiguous_format))
    return found


class _OnEdges(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, program: Program, fused: Fused | None, graph: EdgesByTarget, *inputs: Tensor
    ) -> Any:
        outs, saved = forward_of(program, fused, graph, inputs)
        ctx.program, ctx.fused, ctx.graph = program, None if saved is None else fused, graph
        ctx.save_for_backward(*inputs, *(saved or []))
        return as_results(ctx, program, outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needs, graph = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.graph
        inputs, saved = tensors[: len(needs)], tensors[len(needs) :]
        learned = [at for at, is_needed in enumerate(needs) if is_needed]
        with torch.autocast(graph.rowptr.device.type, enabled=False), span("P"):
            found: Mapping[int, Tensor | None] | None = None
            if torch.is_grad_enabled():
                found = _with_graph(ctx.program, graph, inputs, learned, grads)
            elif ctx.fused is not None:
                found = ctx.fused.backward(graph, inputs, saved, grads)
            if found is None:
                found = block_by_block(ctx.program, graph, inputs, learned, grads, {})
        pairs = ((found.get(at), x) for at, x in enumerate(inputs))
        return None, None, None, *(grad if grad is None else grad.to(x.dtype) for grad, x in pairs)


def forward_of(
    program: Program, fused: Fused | None, graph: EdgesByTarget, inputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor] | None]:
    """The results, and what a fused backward needs, unless they came from blocks."""
    found = None if fused is None else fused.forward(graph, inputs)
    outs, saved = found or (_by_blocks(program, graph, inputs), None)
    pairs = zip(outs, program.writes, strict=True)
    return [x.view(len(x), *shape).to(dtype) for x, (_, _, shape, dtype, _) in pairs], saved


def _by_blocks(program: Program, graph: EdgesByTarget, inputs: Sequence[Tensor]) -> list[Tensor]:
    counts = {"targets": len(graph.rowptr) - 1, "edges": len(graph.sources)}
    outs = [
        memory.empty((counts[space], *shape), graph.rowptr, dtype)
        for space, _, shape, dtype, _ in program.writes
    ]
    before = None
    for block in program.blocks(graph):
        parts = program(block, program.read(block, inputs))
        for out, part, (space, *_) in zip(outs, parts, program.writes, strict=True):
            if block.targets == before:  # Another piece of a hub.
                block.add(out, part, space)
            elif isinstance(rows := block.place(space), slice):
                out[rows] = part
            else:
                out.index_copy_(0, rows, part)
        before = block.targets
    return outs


def gradients(
    outs: Sequence[Tensor], grads: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    ends = [(x, g) for x, g in zip(outs, grads, strict=True) if g is not None and x.requires_grad]
    if not ends:
        return [None] * len(inputs)
    starts, seeds = zip(*ends, strict=True)
    keeps_graph = torch.is_grad_enabled()
    return torch.autograd.grad(starts, inputs, seeds, create_graph=keeps_graph, allow_unused=True)


def as_results(ctx: Any, program: Program, outs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Prepares the outputs of an `autograd.Function`, such that the user may write to them."""
    outs = [x.detach() for x in outs]
    pairs = zip(outs, program.writes, strict=True)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(x for x, (*_, learns) in pairs if not learns))
    return tuple(outs)


def _with_graph(
    program: Program,
    graph: EdgesByTarget,
    inputs: Sequence[Tensor],
    learned: Sequence[int],
    grads: Sequence[Tensor | None],
) -> dict[int, Tensor | None]:
    """For a second derivative, which needs the tensors of all edges as PyG's does."""
    views = [x.view_as(x) for x in inputs]  # One input may be another, or come from it.
    outs = at_once(program, graph, views)
    return dict(zip(learned, gradients(outs, grads, [views[at] for at in learned]), strict=True))


def block_by_block(
    program: Program,
    graph: EdgesByTarget,
    inputs: Sequence[Tensor],
    learned: Sequence[int],
    grads: Sequence[Tensor | None],
    totals: dict[int, Tensor],
) -> dict[int, Tensor]:
    """Adds the inputs' gradients to `totals`, in the type of a sum."""
    inputs = [x.detach() for x in inputs]
    grads = [None if grad is None else grad.contiguous() for grad in grads]
    for block in program.blocks(graph):
        leaves = program.read(block, inputs)
        for at in learned:
            leaves[at] = leaves[at].detach().requires_grad_()
        with torch.enable_grad():
            outs = program(block, leaves)
        pairs = zip(grads, program.writes, strict=True)
        seeds = [None if grad is None else block.read(grad, space) for grad, (space, *_) in pairs]
        parts = gradients(outs, seeds, [leaves[at] for at in learned])
        for at, part in zip(learned, parts, strict=True):
            if part is not None:
                if at not in totals:
                    totals[at] = zeros_for(inputs[at])
                block.add(totals[at], part, program.reads[at][0])
    return totals


def zeros_for(x: Tensor) -> Tensor:
    return memory.empty(x.shape, x, x.dtype if x.is_complex() else sum_dtype(x.dtype)).zero_()
