"""The generator of `kernels.counter` in Triton, with the same bits, and dropout by it."""
# mypy: allow-untyped-defs

import struct

import triton
import triton.language as tl
from torch import Tensor

from ..counter import HIGH_STEP, Key, drop_threshold, keep_scale
from .compiler import cdiv, launch

BLOCK = 2048
_HIGH_STEP = tl.constexpr(HIGH_STEP)


@triton.jit
def _round(bits, word):
    bits = bits ^ word
    bits = (bits ^ (bits >> 16)) * tl.full([], 0x7FEB352D, tl.uint32)
    bits = (bits ^ (bits >> 15)) * tl.full([], 0x846CA68B, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def scramble(counter, inner, outer):
    return _round(_round(counter, inner), outer)


@triton.jit
def number(bits, real: tl.constexpr):
    """The inverse of `as_bits`."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(real)


@triton.jit
def dropout_factor(position, inner, outer, threshold, scale):
    """`scale` where the element at the int64 `position` is kept, and else 0."""
    high = (position >> 32).to(tl.uint32) * tl.full([], _HIGH_STEP, tl.uint32)
    bits = scramble(position.to(tl.uint32), inner.to(tl.uint32), outer.to(tl.uint32) + high)
    return tl.where((bits >> 1).to(tl.int32) >= threshold, scale, 0.0)


@triton.jit(do_not_specialize=["first", "inner", "outer", "threshold", "scale"])
def dropout_kernel(
    x, out, count, first: tl.int64, inner, outer, threshold, scale: tl.int64, BLOCK: tl.constexpr
):
    real: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    factor = dropout_factor(first + at, inner, outer, threshold, number(scale, real))
    tl.store(out + at, tl.load(x + at, at < count).to(real) * factor, at < count)


def as_bits(value: float) -> int:
    """Triton would round a Python number to float32, so it travels as the bits of a float64."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


def dropout_arguments(key: Key, p: float) -> tuple[int, int, int, int]:
    """The key's words are signed, so that Triton compiles one kernel for all keys."""
    inner, outer = ((word + 2**31) % 2**32 - 2**31 for word in key)
    return inner, outer, drop_threshold(p), as_bits(keep_scale(p))


def dropout(key: Key, start: int, p: float, x: Tensor, out: Tensor) -> None:
    if count := out.numel():
        grid = (cdiv(count, BLOCK),)
        arguments = (x, out, count, start, *dropout_arguments(key, p))
        launch(dropout_kernel, grid, *arguments, BLOCK)
