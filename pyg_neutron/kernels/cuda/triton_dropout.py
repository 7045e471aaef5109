"""Dropout in one Triton kernel, with the bits of `counter.scramble`."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..counter import Key, drop_threshold, keep_scale, spans

BLOCK = 1024


@triton.jit
def _round(bits, word):
    bits = bits ^ word.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * tl.full([], 0x7FEB352D, tl.uint32)
    bits = (bits ^ (bits >> 15)) * tl.full([], 0x846CA68B, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit(do_not_specialize=["count", "first", "inner", "outer", "threshold"])
def dropout_kernel(x, out, scale, count, first, inner, outer, threshold, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = _round(_round((at + first).to(tl.uint32), inner), outer)
    factor = tl.where((bits >> 1).to(tl.int32) >= threshold, tl.load(scale), 0.0)
    tl.store(out + at, tl.load(x + at, at < count) * factor, at < count)


def dropout(key: Key, start: int, p: float, x: Tensor, out: Tensor) -> None:
    scale = out.new_full((1,), keep_scale(p))
    for part, first, words in spans(key, start, out.numel()):
        count = part.stop - part.start
        # Signed 32-bit numbers, so that Triton compiles one kernel for all of them.
        numbers = [(number + 2**31) % 2**32 - 2**31 for number in (first, *words)]
        with torch.cuda.device_of(out):
            dropout_kernel[(triton.cdiv(count, BLOCK),)](
                x[part], out[part], scale, count, *numbers, drop_threshold(p), BLOCK=BLOCK
            )
