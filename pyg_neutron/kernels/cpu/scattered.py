"""Dropout of rows that lie anywhere in a larger tensor, with the bits that they have there."""

from __future__ import annotations

from torch import Tensor

from ..counter import HIGH_STEP, Key, drop_threshold, keep_scale, scramble
from .jit import Kernel, Vectors, even_bounds
from .language import I32, I64, Array, Builder, Value


@Kernel
def _dropout(
    k: Builder, start: Value, stop: Value, ids: Array, inner: Value, outer: Value,
    threshold: Value, scale: Value, x: Array, out: Array, *, width: int,
) -> None:  # fmt: skip
    lanes = Vectors(k, width, out.element).lanes
    with k.loop(start, stop) as i, k.loop(0, width, lanes) as column:
        at = column.min(width - lanes)  # The last vector may overlap the one before it.
        position = ids[i] * width + at + k.constant(list(range(lanes)), I64)
        word = (outer + (position >> 32) * HIGH_STEP).to(I32)
        bits = scramble(position.to(I32), inner.to(I32), word)
        factor = scale.to(out.element).spread(lanes).where(bits >> 1 >= threshold.to(I32), 0.0)
        out.row(i)[at] = x.row(i).load(at, lanes) * factor


def dropout_rows(key: Key, ids: Tensor, p: float, x: Tensor, out: Tensor) -> None:
    rate, bounds = (drop_threshold(p), keep_scale(p)), even_bounds(len(x), x.numel())
    _dropout(bounds, ids.contiguous(), *key, *rate, x, out, width=x.size(1))
