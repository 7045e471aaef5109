"""`digest.fold` in one pass."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .compiler import cdiv, launch
from .triton_random import scramble

TILE = 2048


@triton.jit(do_not_specialize=["block", "blocks"])
def fold_kernel(words, sums, count, block, blocks, TILE: tl.constexpr):
    """A program takes the same places of every block, since these share their weights."""
    place = tl.program_id(0) * TILE + tl.arange(0, TILE)
    keys = tl.full([], 1, tl.uint32), tl.full([], 2, tl.uint32)
    weights = (scramble(place.to(tl.uint32), keys[0], keys[1]) | 1).to(tl.int64)
    first = tl.zeros([], tl.int64)
    for index in range(blocks):
        at = tl.multiple_of(first, TILE) + place
        part = tl.load(words + at, at < count, 0).to(tl.int64)
        tl.store(sums + index * tl.num_programs(0) + tl.program_id(0), tl.sum(part * weights))
        first += block


def fold(words: Tensor, block: int) -> Tensor:
    count = words.numel()
    blocks, programs = cdiv(count, block), cdiv(min(block, count), TILE)
    sums = words.new_empty((blocks, programs), dtype=torch.int64)
    launch(fold_kernel, (programs,), words, sums, count, block, blocks, TILE)
    return sums.sum(1)
