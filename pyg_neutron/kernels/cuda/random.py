"""Dropout and random bits, with the bits of the CPU kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..counter import Key, drop_threshold, keep_scale, scramble, spans
from ..matrix import sum_dtype
from .compiler import prefers_triton

BLOCK = 1 << 22  # Bounds the int64 temporaries.


def _bits(key: Key, start: int, out: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for part, first, words in spans(key, start, out.numel()):
        for at in range(part.start, part.stop, BLOCK):
            size = min(BLOCK, part.stop - at)
            counter = torch.arange(size, device=out.device) + (first + at - part.start)
            yield slice(at, at + size), scramble(counter, *words)


def random_bits(key: Key, start: int, out: Tensor) -> None:
    for part, bits in _bits(key, start, out):
        out[part] = bits


@prefers_triton("triton_random")
def dropout(key: Key, start: int, p: float, x: Tensor, out: Tensor) -> None:
    x, out = x.view(-1), out.view(-1)
    for part, bits in _bits(key, start, out):
        factor = (bits >> 1 >= drop_threshold(p)).to(sum_dtype(x.dtype)) * keep_scale(p)
        torch.mul(x[part], factor, out=out[part])
