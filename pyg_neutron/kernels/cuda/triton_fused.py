"""Compiles and launches the kernels of a `Pass`: one for each loop, and one for the rest."""
# mypy: allow-untyped-defs

from __future__ import annotations

import hashlib
import linecache
import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import FLOATS
from ..matrix import Matrix
from ..passes import PARTIAL, Pass, Rows
from .compiler import cdiv, launch
from .layouts import padded
from .segments import segments_of
from .triton_random import dropout_factor
from .triton_source import TABLE_COPIES, Source
from .triton_spmm import VECTOR, fold, join_pieces, larger

PROGRAMS = 4096  # A kernel with partial sums gets at least so many, which fill any device.
LONG = 64  # Terms. A longer loop hides its loads without unrolling, and would take long to compile.


@triton.jit
def expm1(x):
    """Triton's interpreter has no `libdevice`."""
    series = 1 + x * 0
    for order in tl.static_range(14 if x.dtype == tl.float64 else 8, 1, -1):
        series = tl.fma(series, x * (tl.full([], 1.0, x.dtype) / order), tl.full([], 1.0, x.dtype))
    return tl.where(tl.abs(x) < 0.35, series * x, tl.exp(x) - 1)


class Tile(NamedTuple):
    segments: int
    unroll: int
    warps: int


def tile_for(width: int, itemsize: int) -> Tile:
    """As for attention: one warp, in which each thread holds one 16-byte vector of a row."""
    warp = 32 * VECTOR // itemsize
    return Tile(
        max(1, min(32, warp // width)),
        4 if width <= warp else 2,
        max(1, min(8, width // (2 * warp))),
    )


class Compiled(NamedTuple):
    kernel: Any
    indices: Tensor
    width: int  # Of its widest block that is loaded or stored for a node or an edge.
    is_long: bool


@cache
def _compiled(steps: Pass, widths: tuple[int, ...], device: torch.device) -> Compiled:
    source = Source(steps, dict(zip(steps.reads, widths, strict=True)))
    text = source.text
    name = f"<fused {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)  # Triton reads it there.
    helpers = {"expm1": expm1, "fold": fold, "larger": larger, "dropout_factor": dropout_factor}
    scope = {"__name__": __name__, "tl": tl, **helpers}
    exec(compile(text, name, "exec", dont_inherit=True), scope)
    moved = [x for x in steps.terms if steps.loaded(x) and x.space != "whole"]
    moved += [x.term for x in steps.writes if not x.sums]
    sizes = [math.prod(padded(source.axes(x.size))) for x in (*moved, *steps.terms)]
    width = max([1, *sizes[: len(moved)], max(sizes) // 16])
    indices = torch.tensor([*source.indices, 0], dtype=torch.int32, device=device)
    kernel = triton.jit(scope["fused_kernel"], do_not_specialize=["count"])
    return Compiled(kernel, indices, width, sum(len(x.body) for x in steps.loops) > LONG)


def run_pass(steps: Pass, edges: Rows, tensors: dict[str, Tensor], real: torch.dtype) -> bool:
    for part in steps.by_loops:
        _launch(part, edges, tensors, real)
    return True


def _launch(steps: Pass, edges: Rows, tensors: dict[str, Tensor], real: torch.dtype) -> None:
    rowptr, col = edges.rowptr, edges.col
    segments, reads = segments_of(Matrix(rowptr, col)), [tensors[name] for name in steps.reads]
    kernel, indices, width, is_long = _compiled(steps, tuple(x.size(1) for x in reads), col.device)
    tile = tile_for(width, min([real.itemsize, *(x.itemsize for x in reads if x.dtype in FLOATS)]))
    tile = tile._replace(unroll=1) if is_long else tile
    count = segments.total if steps.loops else len(rowptr) - 1
    programs = max(1, cdiv(count, tile.segments))
    if totals := [x.term.size for x in steps.writes if x.sums and x.ids is None]:
        programs = min(programs, max(PROGRAMS, PARTIAL // max(totals)))

    outs: list[tuple[Tensor, Tensor | None]] = []
    for x in steps.writes:
        size, pieces = x.term.size, None
        if x.ids is not None:
            out = col.new_zeros(TABLE_COPIES, x.table_rows * size, dtype=real)
        else:
            rows = programs if x.sums else len(col) if x.space == "edges" else len(rowptr) - 1
            out = col.new_empty(rows, size, dtype=real)
        if steps.loops and x.space != "edges":
            pieces = segments.scratch(col, size, dtype=real)
        outs.append((out, pieces))

    graph = (*segments.arguments[:4], count, col, edges.positions, indices)
    constants = (tl.float64 if real == torch.float64 else tl.float32, *tile[:2])
    arguments: Any = (*graph, *reads, *(x for pair in outs for x in pair), *constants)
    launch(kernel, (programs,), *arguments, num_warps=tile.warps, enable_fp_fusion=False)
    for x, (out, pieces) in zip(steps.writes, outs, strict=True):
        if pieces is not None:
            join_pieces(segments, pieces, out, x.term.detail)
        tensors[x.name] = out.sum(0) if x.sums else out
