"""Dropout and random bits, with the bits of the CPU kernels."""

from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from ..counter import Key, drop_threshold, keep_scale, scramble, spans

BLOCK = 1 << 22  # Bounds the int64 temporaries.


@cache
def has_triton() -> bool:
    """CUDA builds of torch bring it, except on Windows."""
    return find_spec("triton") is not None


def _bits(key: Key, start: int, out: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for part, first, words in spans(key, start, out.numel()):
        for at in range(part.start, part.stop, BLOCK):
            size = min(BLOCK, part.stop - at)
            counter = torch.arange(size, device=out.device) + (first + at - part.start)
            yield slice(at, at + size), scramble(counter, *words)


def random_bits(key: Key, start: int, out: Tensor) -> None:
    for part, bits in _bits(key, start, out):
        out[part] = bits


def dropout(key: Key, start: int, p: float, x: Tensor, out: Tensor) -> None:
    if has_triton():
        from . import triton_dropout

        triton_dropout.dropout(key, start, p, x, out)
        return
    for part, bits in _bits(key, start, out):
        factor = (bits >> 1 >= drop_threshold(p)).to(out.dtype) * keep_scale(p)
        torch.mul(x[part], factor, out=out[part])
