"""Products of a tall matrix and a small one, as in a linear map and its gradients.

Libraries tune for square matrices and copy both operands, and torch's MKL is slow on Zen. These
kernels read the tall one in place, once. A ragged last tile moves back to overlap its neighbour, so
there is no edge case.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .. import memory
from .jit import Kernel, Vectors, even_bounds, has_dense_rows, is_zen, vector_bytes
from .language import Array, Builder, Value, Variable

ROWS = 6  # Six rows of two vectors keep twelve sums in registers.
BLOCK = 96  # Rows of the tall matrix that stay in cache while the small one goes by.
PARTS = 16  # Partial sums of a gradient. The number is fixed, so threads change no bit.


def panel(x: Tensor) -> int:
    return 2 * vector_bytes() // x.itemsize


def takes(x: Tensor) -> bool:
    return memory.is_plain(x) and x.is_cpu and x.dtype == torch.float32


def is_faster(*matrices: Tensor) -> bool:
    """Measured on Zen, where torch's MKL reaches a third to two thirds of these kernels."""
    return is_zen() and all(takes(x) and min(x.shape) >= panel(x) for x in matrices)


def _starts(count: int, step: int) -> Tensor:
    """The indices that each tile covers."""
    return torch.arange(0, count, step).clamp_(max=count - step)[:, None] + torch.arange(step)


def _update(sums: list[list[Variable]], left: Callable[[int], Value], right: list[Value]) -> None:
    for row, totals in enumerate(sums):
        factor = left(row)
        for total, vector in zip(totals, right, strict=True):
            total.value += vector * factor


def _fetch(x: Array, cursor: Variable, lines: int) -> None:
    """Asks for the next few cache lines of the coming block."""
    count = lines * 64 // x.dtype.itemsize
    x.at(cursor.value).prefetch(count, level=2)
    cursor.value += count


@Kernel
def _linear(
    k: Builder, start: Value, stop: Value, x: Array, panels: Array, bias: Array | None, out: Array,
    count: Value, width: Value, *, depth: int, lanes: int, lines: int,
) -> None:  # fmt: skip
    tile, steps = Vectors(k, lanes, out.element), -(-depth // 32)
    with k.loop(start, stop) as block:
        top = block * BLOCK
        cursor = Variable((top + BLOCK) * x.stride)
        with k.loop(0, width, lanes) as at, k.loop(top, (top + BLOCK).min(count), ROWS) as i:
            column, i, weights = at.min(width - lanes), i.min(count - ROWS), panels.at(at * depth)
            rows = [x.row(i + row) for row in range(ROWS)]
            sums = [tile.variables(0.0) for _ in rows]
            with k.loop(0, steps * 32, 32) as first:
                _fetch(x, cursor, lines)
                with k.loop(first, (first + 32).min(depth)) as d:
                    _update(sums, lambda row: rows[row][d], tile.load(weights.at(d * lanes)))
            for row, totals in enumerate(sums):
                result = [total.value for total in totals]
                if bias is not None:
                    result = [
                        a + b for a, b in zip(result, tile.load(bias.at(column)), strict=True)
                    ]
                tile.store(out.row(i + row).at(column), result)
                out.row(i + row + BLOCK).at(column).prefetch(1, level=2)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """`x @ weight.t() + bias`."""
    (width, depth), lanes = weight.shape, panel(x)
    x = x if has_dense_rows(x) else x.contiguous()
    panels = weight[_starts(width, lanes)].transpose(1, 2).contiguous()
    lines = -(-ROWS * 32 * x.itemsize // (64 * len(panels)))
    # The last tile may reach into the block before it, and write the same values there again.
    bounds = even_bounds(-(-len(x) // BLOCK), out.numel() * depth // 16)
    bias = None if bias is None else bias.contiguous()
    _linear(bounds, x, panels, bias, out, len(x), width, depth=depth, lanes=lanes, lines=lines)
    return out


@Kernel
def _gram(
    k: Builder, start: Value, stop: Value, a: Array, b: Array, scratch: Array, out: Array,
    count: Value, share: Value, height: Value, width: Value, *, lanes: int, lines: tuple[int, int],
) -> None:  # fmt: skip
    tile = Vectors(k, lanes, out.element)
    with k.loop(start, stop) as part:
        packed, end = scratch.row(part), (part * share + share).min(count)
        with k.loop(part * share, end, BLOCK) as top:
            size, place = (end - top).min(BLOCK), Variable(part * out.stride)
            cursors = [Variable((top + BLOCK) * x.stride) for x in (a, b)]
            with k.loop(0, width, lanes) as at:
                with k.loop(0, size) as i:
                    vectors = tile.load(b.row(top + i).at(at.min(width - lanes)))
                    tile.store(packed.at(i * lanes), vectors)
                with k.loop(0, height, ROWS) as m:
                    left = a.row(top).at(m.min(height - ROWS))
                    sums = [tile.variables(0.0) for _ in range(ROWS)]
                    with k.loop(0, size, 16) as first:
                        for x, cursor, some in zip((a, b), cursors, lines, strict=True):
                            _fetch(x, cursor, some)
                        with k.loop(first, (first + 16).min(size)) as i:
                            _update(sums, left.row(i).load, tile.load(packed.at(i * lanes)))
                    for totals in sums:
                        pairs = zip(totals, tile.load(out.at(place.value)), strict=True)
                        tile.store(out.at(place.value), [new.value + old for new, old in pairs])
                        place.value += lanes


def gram(a: Tensor, b: Tensor) -> Tensor:
    """`a.t() @ b`."""
    lanes = panel(a)
    if -a.size(1) % lanes * b.size(1) < -b.size(1) % lanes * a.size(1):  # Less overlap.
        return gram(b, a).t().contiguous()
    a, b = (x if has_dense_rows(x) else x.contiguous() for x in (a, b))
    rows, columns = _starts(a.size(1), ROWS).view(-1), _starts(b.size(1), lanes).view(-1)
    # The partial sums stay much smaller than the operands.
    parts = max(1, min(PARTS, len(a) // (8 * min(len(rows), len(columns)))))
    tiles = a.new_zeros(parts, len(columns) // lanes, len(rows), lanes)
    steps = tiles[0].numel() // (lanes * ROWS)
    lines = tuple(-(-16 * x.size(1) * x.itemsize // (64 * steps)) for x in (a, b))
    sizes = (len(a), -(-len(a) // parts), a.size(1), b.size(1))
    scratch = a.new_empty(parts, BLOCK * lanes)
    _gram(range(parts + 1), a, b, scratch, tiles, *sizes, lanes=lanes, lines=lines)
    whole = tiles.sum(0).transpose(0, 1).flatten(1)
    for axis, (x, step) in enumerate(((a, ROWS), (b, lanes))):
        index, cut = torch.arange(x.size(1)), x.size(1) // step * step
        index[cut:] += -x.size(1) % step
        whole = whole.index_select(axis, index)
    return whole
