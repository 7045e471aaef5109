"""Runs a row-wise call by blocks, where an operand is too large for the budget to hold."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...distributed.layout import Layout
from ...kernels.memory import are_aliases
from ...storage.blockwise import Blockwise, cached_rows
from ...storage.streamed import streams
from .call import Call

COPIES = 12  # Of a block: the operands, what backward saves and makes, and the files' buffers.


def row_bytes(x: Tensor) -> int:
    return x.shape[1:].numel() * x.itemsize


def is_large(x: Tensor, rows: Layout) -> bool:
    """Whether such rows should stay out of memory. All ranks decide alike."""
    return rows.budget is not None and rows.budget.is_large(max(rows.counts) * row_bytes(x))


def must_stream(on_rows: Sequence[Tensor], rows: Layout) -> bool:
    return rows.budget is not None and any(streams(x) and is_large(x, rows) for x in on_rows)


def by_blocks(
    run: Callable[[Call, int], Any], call: Call, on_rows: Sequence[Tensor], rows: Layout
) -> Tensor | None:
    """`run(call, count)` on the stored rows, or `None` if it makes no new tensor with such rows.

    A large result is computed whenever it is read.
    """
    weights = [x for x in call.tensors() if not any(x is other for other in on_rows)]
    slots = [torch.empty(0) for _ in (*on_rows, *weights)]
    known = dict(zip(map(id, (*on_rows, *weights)), slots, strict=True))
    template = call.mapped(lambda x: known[id(x)])

    def on_block(blocks: Sequence[Tensor], row: int, weights: Sequence[Tensor]) -> list[Tensor]:
        given = dict(zip(map(id, slots), (*blocks, *weights), strict=True))
        return [run(template.mapped(lambda slot: given[id(slot)]), len(blocks[0]))]

    count = 3 + (rows.count == 3)  # A call that names the number of rows must not pass.
    samples = [_sample(x, count) for x in on_rows]
    if call.in_place or rows.budget is None:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (like,) = on_block(samples, 0, weights)
    except (RuntimeError, IndexError, ValueError):
        return None  # torch words the error by the true shapes.
    if not isinstance(like, Tensor) or like.shape[:1] != (count,):
        return None
    if any(are_aliases(like, x) for x in samples):
        return None
    widest = max(map(row_bytes, (like, *samples)))
    size = cached_rows(widest, like.device, rows.budget.rows(widest, COPIES, like.device))
    deferred = like.detach() if is_large(like, rows) else None
    name = f"'{call.name}' of a streamed tensor"
    plan = Blockwise(name, on_block, on_block, size, rows.budget, deferred=deferred)
    with torch.set_grad_enabled(like.requires_grad):
        return plan(on_rows, weights)[0]


def _sample(x: Tensor, count: int) -> Tensor:
    shape = (count, *x.shape[1:])
    return torch.zeros(shape, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)
