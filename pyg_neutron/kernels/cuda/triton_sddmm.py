"""The SDDMM in Triton: a dot product for each entry, over segments."""
# mypy: allow-untyped-defs

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..matrix import Matrix
from .compiler import cdiv, launch, power_of_two
from .segments import segments_of
from .triton_spmm import ALIGN_DEGREE, VECTOR, copying_pays, is_aligned, packed, padded_width

COLUMNS = 256  # At a time. One warp holds them, so a dot product needs no barrier.


@triton.jit(do_not_specialize=["count", "first_column"])
def sddmm_kernel(
    start, length, row, slot, count, col, left, right, out, first_column,
    LEFT_STRIDE: tl.constexpr, RIGHT_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, ACCUMULATE: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """A program takes `R` segments, and four entries of each at a time."""
    real: tl.constexpr = out.dtype.element_ty
    lane = tl.arange(0, R * 4)
    s = tl.program_id(0) * R + lane // 4
    c = (first_column // C * C + tl.arange(0, C))[None, :]
    first = tl.load(start + s, s < count, 0) + lane % 4
    n = tl.load(length + s, s < count, 0) - lane % 4
    i = tl.load(row + s, s < count, 0).to(tl.int64)
    own = tl.load(left + i[:, None] * LEFT_STRIDE + c, c < WIDTH, 0.0).to(real)
    for k in range(0, tl.max(n), 4):
        j = tl.load(col + first + k, k < n, 0).to(tl.int64)
        other = tl.load(right + j[:, None] * RIGHT_STRIDE + c, (k < n)[:, None] & (c < WIDTH), 0.0)
        dots = tl.sum(own * other.to(real), 1)
        place = out + (first + k) * OUT_STRIDE
        if ACCUMULATE:
            dots += tl.load(place, k < n, 0.0)
        tl.store(place, dots, k < n)


def edge_dots(a: Matrix, left: Tensor, right: Tensor, out: Tensor) -> None:
    segments = segments_of(a)
    if left.size(1) == 0 or segments.entries.start == segments.entries.stop:
        return
    if not is_aligned(right) and copying_pays(a, segments, right, ALIGN_DEGREE):
        width = padded_width(right)
        left, right = packed(left, width), packed(right, width)
    width = left.size(1)
    columns = min(COLUMNS, power_of_two(width))
    rows = min(4, max(1, 32 * VECTOR // right.itemsize // columns))
    for first_column in range(0, width, columns):
        launch(
            sddmm_kernel,
            (cdiv(segments.total, rows),),
            *segments.arguments,
            *(a.col, left, right, out, first_column),
            *(left.stride(0), right.stride(0), out.stride(0), width, first_column > 0),
            *(rows, columns),
            num_warps=1,
        )
