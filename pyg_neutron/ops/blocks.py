"""Runs expressions on one block of targets after another, and again in backward.

Only the inputs are saved, so nothing with a row for each edge outlives its block.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..kernels import memory
from ..kernels.matrix import sum_dtype
from ..kernels.spans import span
from .expressions import Expression, in_order
from .segments import add_to, take

# What all tensors of a block may take. A CPU's should stay in cache, and a GPU's fill the device.
CPU_BYTES, GPU_BYTES = 32 << 20, 1 << 30
HUB_BLOCKS = 2  # A target with more edges than so many blocks is cut, where that is possible.


@dataclass(frozen=True)
class EdgesByTarget:
    """The edges into this rank's targets. Those of one target keep the user's order."""

    rowptr: Tensor
    sources: Tensor  # For each edge, its row in a tensor of sources.
    targets: Tensor
    rows: Tensor | None  # Its row in a tensor of this rank's edges, unless that is its place here.
    edge_ids: Tensor | None  # For each such row, its place in the whole graph, if that differs.
    target_ids: Tensor

    @cached_property
    def bounds(self) -> Tensor:
        return self.rowptr.cpu()


@dataclass(frozen=True)
class Block:
    """Some targets with all their edges, or one target with some."""

    graph: EdgesByTarget
    targets: slice
    edges: slice

    def count(self, space: str) -> int:
        rows = self.targets if space == "targets" else self.edges
        return rows.stop - rows.start

    @cached_property
    def index(self) -> Tensor:
        """Each edge's target, counted from the block's first."""
        return self.graph.targets[self.edges] - self.targets.start

    @cached_property
    def rowptr(self) -> Tensor:
        """For a block of whole targets."""
        return self.graph.rowptr[self.targets.start : self.targets.stop + 1] - self.edges.start

    @cached_property
    def sources(self) -> Tensor:
        return self.graph.sources[self.edges]

    @cached_property
    def rows(self) -> Tensor | slice:
        return self.edges if self.graph.rows is None else self.graph.rows[self.edges].long()

    def ids(self, space: str) -> Tensor:
        """Where its rows stand in the whole graph."""
        if space == "targets":
            return self.graph.target_ids[self.targets]
        if self.graph.edge_ids is not None:
            return self.graph.edge_ids[self.rows]
        if isinstance(self.rows, Tensor):
            return self.rows
        return torch.arange(self.edges.start, self.edges.stop, device=self.graph.rowptr.device)

    def place(self, space: str | None) -> Tensor | slice:
        """Its rows in a tensor that has all of this rank's."""
        return (
            self.targets if space == "targets" else self.rows if space == "edges" else self.sources
        )

    def read(self, x: Tensor, space: str | None) -> Tensor:
        if space == "whole":
            return x
        rows = self.place(space)
        return x[rows] if isinstance(rows, slice) else take(x, rows)

    def add(self, total: Tensor, x: Tensor, space: str | None) -> None:
        """The adjoint of `read`, in place."""
        if space == "whole":
            total.add_(x)
        elif isinstance(rows := self.place(space), slice):
            total[rows].add_(x)
        else:
            add_to(total, rows, x)


class Program:
    """Its inputs and outputs have their rows on the first axis."""

    def __init__(self, outputs: Sequence[Expression]) -> None:
        order = in_order(outputs)
        self.inputs = [x for x in order if x.run is None]
        slots = {x: at for at, x in enumerate([*self.inputs, *(x for x in order if x.run)])}
        last_use = {slots[operand]: x for x in order for operand in x.operands}
        self.results = [slots[x] for x in outputs]
        # An expression changes once it is stored, so all that backward needs is copied here.
        self.reads = [(x.reads, x.axis) for x in self.inputs]
        self.writes = [(x.space, x.axis, x.row_shape, x.dtype, x.requires_grad) for x in outputs]
        self.steps = [
            (
                x.run,
                [slots[operand] for operand in x.operands],
                [at for at, user in last_use.items() if user is x and at not in self.results],
            )
            for x in order
            if x.run is not None
        ]
        dense = [x for x in order if x.kind != "reshape" and x.names is None]
        self.edge_bytes = sum(x.row_bytes for x in dense if x.space == "edges") + 16
        self.target_bytes = sum(
            x.row_bytes + x.scratch_bytes for x in dense if x.space == "targets"
        )
        self.cuts_hubs = all(x.kind == "sum" for x in outputs) and not any(
            x.kind in ("sum", "reduction") for x in in_order(y for x in outputs for y in x.operands)
        )

    def __call__(self, block: Block, inputs: Sequence[Tensor]) -> list[Tensor]:
        """From the block's rows of the inputs."""
        pairs = zip(inputs, self.reads, strict=True)
        values: list[Any] = [x.movedim(0, axis) if axis else x for x, (_, axis) in pairs]
        for run, operands, finished in self.steps:
            values.append(run(block, *(values[at] for at in operands)))
            for at in finished:
                values[at] = None
        outs = zip(self.results, self.writes, strict=True)
        return [values[at].movedim(axis, 0) if axis else values[at] for at, (_, axis, *_) in outs]

    def read(self, block: Block, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [block.read(x, space) for x, (space, _) in zip(inputs, self.reads, strict=True)]

    def edges_per_block(self, device: torch.device) -> int:
        return max(1, (CPU_BYTES if device.type == "cpu" else GPU_BYTES) // self.edge_bytes)

    def blocks(self, graph: EdgesByTarget) -> Iterator[Block]:
        rowptr, size = graph.bounds, self.edges_per_block(graph.rowptr.device)
        count = len(rowptr) - 1
        cost = rowptr + torch.arange(count + 1) * self.target_bytes // self.edge_bytes
        cuts = torch.searchsorted(cost, torch.arange(0, int(cost[-1]) + 1, size))
        hubs = (rowptr.diff() > size).nonzero().view(-1)
        cuts = torch.cat([cuts, hubs, hubs + 1, cuts.new_tensor([count])]).unique()
        ends = list(zip(cuts.tolist(), rowptr[cuts].tolist(), strict=True))
        for (start, first), (stop, last) in pairwise(ends if count else ends * 2):
            is_cut = self.cuts_hubs and last - first > HUB_BLOCKS * size
            for begin in range(first, last, size) if is_cut else [first]:
                end = min(begin + size, last) if is_cut else last
                yield Block(graph, slice(start, stop), slice(begin, end))


def has_large_hub(program: Program, graph: EdgesByTarget) -> bool:
    size = HUB_BLOCKS * program.edges_per_block(graph.rowptr.device)
    return bool((graph.bounds.diff() > size).any())


def run_by_blocks(
    program: Program, graph: EdgesByTarget, inputs: Sequence[Tensor], is_private: Sequence[bool]
) -> list[Tensor]:
    """Differentiable any number of times. An input that `is_private` is never written to."""
    with torch.autocast(graph.rowptr.device.type, enabled=False), span("P"):
        blocks = list(program.blocks(graph))
        if len(blocks) == 1:
            return _at_once(program, graph, inputs)
        # PyG saves copies for each edge, so its users may write to an input before backward.
        saves = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        prepared: dict[int, Tensor] = {}
        for x, private in zip(inputs, is_private, strict=True):
            if id(x) not in prepared:
                prepared[id(x)] = _contiguous(x, copies=saves and not private)
        return list(_ByBlocks.apply(program, blocks, *(prepared[id(x)] for x in inputs)))


def _contiguous(x: Tensor, copies: bool) -> Tensor:
    """Axes that merely repeat stay so."""
    if 0 in x.stride() and not x.requires_grad:
        once = x[tuple(slice(None if step else 1) for step in x.stride())]
        return once.clone().expand(x.shape)
    return x.clone(memory_format=torch.contiguous_format) if copies else x.contiguous()


def _at_once(program: Program, graph: EdgesByTarget, inputs: Sequence[Tensor]) -> list[Tensor]:
    """As one block, with autograd's own backward."""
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


def _fresh(blocks: Sequence[Block]) -> Iterator[Block]:
    """Copies, whose indices are freed with them."""
    return (Block(block.graph, block.targets, block.edges) for block in blocks)


class _ByBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, blocks: list[Block], *inputs: Tensor) -> Any:
        graph = blocks[0].graph
        counts = {"targets": len(graph.rowptr) - 1, "edges": len(graph.sources)}
        outs = [
            memory.empty((counts[space], *shape), graph.rowptr, dtype)
            for space, _, shape, dtype, _ in program.writes
        ]
        before = None
        for block in _fresh(blocks):
            parts = program(block, program.read(block, inputs))
            for out, part, (space, *_) in zip(outs, parts, program.writes, strict=True):
                if block.targets == before:  # Another piece of a hub.
                    block.add(out, part, space)
                elif isinstance(rows := block.place(space), slice):
                    out[rows] = part
                else:
                    out.index_copy_(0, rows, part)
            before = block.targets
        ctx.program, ctx.blocks = program, blocks
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(out for out, (*_, learns) in zip(outs, program.writes, strict=True) if not learns)
        )
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        learned = [at for at, is_needed in enumerate(needs) if is_needed]
        differentiate = _with_graph if torch.is_grad_enabled() else _block_by_block
        with torch.autocast(ctx.blocks[0].graph.rowptr.device.type, enabled=False), span("P"):
            found = differentiate(ctx.program, ctx.blocks, inputs, learned, grads)
        return None, None, *(found.get(at) for at in range(len(inputs)))


def _gradients(
    outs: Sequence[Tensor], grads: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    ends = [(x, g) for x, g in zip(outs, grads, strict=True) if g is not None and x.requires_grad]
    if not ends:
        return [None] * len(inputs)
    starts, seeds = zip(*ends, strict=True)
    keeps_graph = torch.is_grad_enabled()
    return torch.autograd.grad(starts, inputs, seeds, create_graph=keeps_graph, allow_unused=True)


def _with_graph(
    program: Program,
    blocks: Sequence[Block],
    inputs: Sequence[Tensor],
    learned: Sequence[int],
    grads: Sequence[Tensor | None],
) -> dict[int, Tensor | None]:
    """For a second derivative, which needs the tensors of all edges as PyG's does."""
    views = [x.view_as(x) for x in inputs]  # One input may be another, or come from it.
    outs = _at_once(program, blocks[0].graph, views)
    return dict(zip(learned, _gradients(outs, grads, [views[at] for at in learned]), strict=True))


def _block_by_block(
    program: Program,
    blocks: Sequence[Block],
    inputs: Sequence[Tensor],
    learned: Sequence[int],
    grads: Sequence[Tensor | None],
) -> dict[int, Tensor | None]:
    inputs = [x.detach() for x in inputs]
    grads = [None if grad is None else grad.contiguous() for grad in grads]
    totals: dict[int, Tensor] = {}
    for block in _fresh(blocks):
        leaves = program.read(block, inputs)
        for at in learned:
            leaves[at] = leaves[at].detach().requires_grad_()
        with torch.enable_grad():
            outs = program(block, leaves)
        pairs = zip(grads, program.writes, strict=True)
        seeds = [None if grad is None else block.read(grad, space) for grad, (space, *_) in pairs]
        parts = _gradients(outs, seeds, [leaves[at] for at in learned])
        for at, part in zip(learned, parts, strict=True):
            if part is not None:
                if at not in totals:
                    x = inputs[at]
                    dtype = x.dtype if x.is_complex() else sum_dtype(x.dtype)
                    totals[at] = memory.empty(x.shape, x, dtype).zero_()
                block.add(totals[at], part, program.reads[at][0])
    return {at: total.to(inputs[at].dtype) for at, total in totals.items()}
