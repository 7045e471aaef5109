"""Dropout and random bits on CPU."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from ..counter import Key, drop_threshold, keep_scale, scramble, spans
from .jit import Kernel, even_bounds, vector_bytes
from .language import I32, Array, Builder, Value


def _bits(
    k: Builder, start: Value, stop: Value, first: Value, inner: Value, outer: Value
) -> Iterator[tuple[Value, Value]]:
    """Emits a loop over whole vectors, then one over the rest. Yields a position and its bits."""
    wide = vector_bytes() // 4
    middle = stop - ((stop - start) & (wide - 1))
    for begin, end, lanes in ((start, middle, wide), (middle, stop, 1)):
        with k.loop(begin, end, lanes) as at:
            counter = (first + at).to(I32) + k.constant(list(range(lanes)), I32)
            yield at, scramble(counter, inner.to(I32), outer.to(I32))


@Kernel
def _random_bits(
    k: Builder, start: Value, stop: Value, first: Value, inner: Value, outer: Value, out: Array
) -> None:
    for at, bits in _bits(k, start, stop, first, inner, outer):
        out[at] = bits


def random_bits(key: Key, start: int, out: Tensor) -> None:
    for part, first, words in spans(key, start, out.numel()):
        count = part.stop - part.start
        _random_bits(even_bounds(count, count), first, *words, out[part])


@Kernel
def _dropout(
    k: Builder,
    start: Value,
    stop: Value,
    first: Value,
    inner: Value,
    outer: Value,
    threshold: Value,
    scale: Value,
    x: Array,
    out: Array,
) -> None:
    for at, bits in _bits(k, start, stop, first, inner, outer):
        factor = scale.to(out.element).spread(bits.lanes).where(bits >> 1 >= threshold.to(I32), 0.0)
        out[at] = x.load(at, bits.lanes) * factor


def dropout(key: Key, start: int, p: float, x: Tensor, out: Tensor) -> None:
    x, out = x.view(-1), out.view(-1)
    for part, first, words in spans(key, start, out.numel()):
        count = part.stop - part.start
        rate = (drop_threshold(p), keep_scale(p))
        _dropout(even_bounds(count, count), first, *words, *rate, x[part], out[part])
