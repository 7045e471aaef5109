"""Runs a row-wise call by blocks, where an operand is too large for the budget to hold."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...distributed.layout import Layout
from ...kernels.memory import are_aliases
from ...storage.blockwise import DEEPEST, Blockwise, cached_rows
from ...storage.streamed import depth_of, streams
from .call import Call, leaves, map_tensors

COPIES = 12  # Of a block: the operands, what backward saves and makes, and the files' buffers.


def row_bytes(x: Tensor) -> int:
    return x.shape[1:].numel() * x.itemsize


def is_large(x: Tensor, rows: Layout) -> bool:
    """Whether a tensor with this layout and the width of `x` should stay out of memory.

    All ranks decide alike.
    """
    return rows.budget is not None and rows.budget.is_large(max(rows.counts) * row_bytes(x))


def must_stream(on_rows: Sequence[Tensor], rows: Layout) -> bool:
    return rows.budget is not None and any(streams(x) and is_large(x, rows) for x in on_rows)


def by_blocks(
    run: Callable[[Call, int], Any], call: Call, on_rows: Sequence[Tensor], rows: Layout
) -> Any:
    """Runs `run(call, count)` on blocks of the stored rows.

    It returns `None` unless the call makes new tensors with a row for each row of its input. A
    large result is not stored, but computed whenever it is read.
    """
    weights = [x for x in call.tensors() if not any(x is other for other in on_rows)]
    slots = [torch.empty(0) for _ in (*on_rows, *weights)]
    known = dict(zip(map(id, (*on_rows, *weights)), slots, strict=True))
    template = call.mapped(lambda x: known[id(x)])

    def on_block(blocks: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
        given = dict(zip(map(id, slots), (*blocks, *weights), strict=True))
        return run(template.mapped(lambda slot: given[id(slot)]), len(blocks[0]))

    if call.in_place or rows.budget is None:
        return None
    count = 3 + (rows.count == 3)  # A call that names the number of rows must not pass.
    samples = [_sample(x, count) for x in on_rows]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            likes = leaves(result := on_block(samples, weights))
    except (RuntimeError, IndexError, ValueError):
        return None  # torch words the error by the true shapes.
    if not likes or not all(isinstance(x, Tensor) and x.shape[:1] == (count,) for x in likes):
        return None
    if any(are_aliases(like, x) for like in likes for x in samples):
        return None

    def on_each(blocks: Sequence[Tensor], row: int, weights: Sequence[Tensor]) -> list[Tensor]:
        return leaves(on_block(blocks, weights))

    widest, device = max(map(row_bytes, (*likes, *samples))), likes[0].device
    large = [is_large(like, rows) for like in likes]
    plan = Blockwise(
        name=f"'{call.name}' of a streamed tensor",
        run=on_each,
        again=on_each,
        size=cached_rows(widest, device, rows.budget.rows(widest, COPIES, device)),
        budget=rows.budget,
        spills=lambda at, width: large[at],
        deferred=likes[0].detach() if large == [True] and depth_of(*on_rows) < DEEPEST else None,
        saves_copies=True,
    )
    with torch.set_grad_enabled(any(like.requires_grad for like in likes)):
        outs = iter(plan(on_rows, weights))
    return map_tensors(lambda _: next(outs), result)


def _sample(x: Tensor, count: int) -> Tensor:
    shape = (count, *x.shape[1:])
    return torch.zeros(shape, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)
