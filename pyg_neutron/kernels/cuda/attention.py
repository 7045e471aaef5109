"""Attention in Triton: one program for each node and head, over blocks of the node's edges.

The phases are those of the CPU kernels. A barrier stands between two of them, because a thread
reads edge values that another one wrote.
"""
# Triton reads annotations as its own, so the kernels' run-time arguments have none.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..keys import Keys, Transposed

TILE = 2048  # Elements of a block of edges by channels.


@triton.jit
def _own(x, row, head, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    channels = tl.arange(0, PADDED)
    return tl.load(x + (row * HEADS + head) * SIZE + channels, channels < SIZE, other=0.0)


@triton.jit
def _put(x, row, head, values, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    channels = tl.arange(0, PADDED)
    tl.store(x + (row * HEADS + head) * SIZE + channels, values, channels < SIZE)


@triton.jit
def _neighbours(
    x, col, entries, live, head, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr
):
    rows, channels = tl.load(col + entries, live, other=0).to(tl.int64), tl.arange(0, PADDED)
    offsets = (rows[:, None] * HEADS + head) * SIZE + channels[None, :]
    return tl.load(x + offsets, live[:, None] & (channels[None, :] < SIZE), other=0.0)


@triton.jit
def _gated(sums, grad, slope):
    return tl.sum(tl.where(sums > 0, grad[:, None], grad[:, None] * slope), 0)


@triton.jit
def forward_kernel(
    rowptr, col, edge, source, target, att, slope, value, out,
    HEADS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr,
    W: tl.constexpr, BLOCK: tl.constexpr, SOFTMAX: tl.constexpr,
):  # fmt: skip
    i, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, last = tl.load(rowptr + i), tl.load(rowptr + i + 1)
    real: tl.constexpr = edge.dtype.element_ty
    if DEPTH > 0:
        own = _own(target, i, head, HEADS, DEPTH, D)
        weights, leak = _own(att, 0, head, HEADS, DEPTH, D), tl.load(slope)
        for at in range(first, last, BLOCK):
            entries = at + tl.arange(0, BLOCK)
            z = own[None, :] + _neighbours(
                source, col, entries, entries < last, head, HEADS, DEPTH, D
            )
            scores = tl.sum(tl.where(z > 0, z, z * leak) * weights[None, :], 1)
            tl.store(edge + entries * HEADS + head, scores, entries < last)
        tl.debug_barrier()
    if SOFTMAX:
        peak, total = tl.full([], float("-inf"), real), tl.zeros([], real)
        for at in range(first, last, BLOCK):
            entries = at + tl.arange(0, BLOCK)
            scores = tl.load(edge + entries * HEADS + head, entries < last, other=float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 0))
            total = total * tl.exp(peak - higher) + tl.sum(tl.exp(scores - higher), 0)
            peak = higher
        tl.debug_barrier()
        for at in range(first, last, BLOCK):
            entries = at + tl.arange(0, BLOCK)
            scores = tl.load(edge + entries * HEADS + head, entries < last, other=float("-inf"))
            tl.debug_barrier()
            tl.store(edge + entries * HEADS + head, tl.exp(scores - peak) / total, entries < last)
        tl.debug_barrier()
    if WIDTH > 0:
        sums = tl.zeros([W], real)
        for at in range(first, last, BLOCK):
            entries = at + tl.arange(0, BLOCK)
            alpha = tl.load(edge + entries * HEADS + head, entries < last, other=0.0)
            rows = _neighbours(value, col, entries, entries < last, head, HEADS, WIDTH, W)
            sums += tl.sum(rows * alpha[:, None], 0)
        _put(out, i, head, sums, HEADS, WIDTH, W)


@triton.jit
def by_target_kernel(
    rowptr, col, alpha, grad, source, target, slope, gated, value, of_out,
    HEADS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr,
    W: tl.constexpr, BLOCK: tl.constexpr, SOFTMAX: tl.constexpr,
):  # fmt: skip
    i, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, last = tl.load(rowptr + i), tl.load(rowptr + i + 1)
    real: tl.constexpr = grad.dtype.element_ty
    if WIDTH > 0:
        incoming = _own(of_out, i, head, HEADS, WIDTH, W)
        for at in range(first, last, BLOCK):
            entries = at + tl.arange(0, BLOCK)
            rows = _neighbours(value, col, entries, entries < last, head, HEADS, WIDTH, W)
            tl.store(
                grad + entries * HEADS + head, tl.sum(rows * incoming[None, :], 1), entries < last
            )
        tl.debug_barrier()
    if SOFTMAX:
        mean = tl.zeros([], real)
        for at in range(first, last, BLOCK):
            entries = at + tl.arange(0, BLOCK)
            a = tl.load(alpha + entries * HEADS + head, entries < last, other=0.0)
            mean += tl.sum(a * tl.load(grad + entries * HEADS + head, entries < last, other=0.0), 0)
        tl.debug_barrier()
        for at in range(first, last, BLOCK):
            entries = at + tl.arange(0, BLOCK)
            a = tl.load(alpha + entries * HEADS + head, entries < last, other=0.0)
            g = tl.load(grad + entries * HEADS + head, entries < last, other=0.0)
            tl.debug_barrier()
            tl.store(grad + entries * HEADS + head, a * (g - mean), entries < last)
        tl.debug_barrier()
    if DEPTH > 0:
        own, gates, leak = (
            _own(target, i, head, HEADS, DEPTH, D),
            tl.zeros([D], real),
            tl.load(slope),
        )
        for at in range(first, last, BLOCK):
            entries = at + tl.arange(0, BLOCK)
            g = tl.load(grad + entries * HEADS + head, entries < last, other=0.0)
            other = _neighbours(source, col, entries, entries < last, head, HEADS, DEPTH, D)
            gates += _gated(own[None, :] + other, g, leak)
        _put(gated, i, head, gates, HEADS, DEPTH, D)


@triton.jit
def by_source_kernel(
    rowptr, col, position, alpha, grad, source, target, slope, gated, of_out, of_value,
    HEADS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr,
    W: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    j, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, last = tl.load(rowptr + j), tl.load(rowptr + j + 1)
    real: tl.constexpr = grad.dtype.element_ty
    gates, sums = tl.zeros([D], real), tl.zeros([W], real)
    if DEPTH > 0:
        own, leak = _own(source, j, head, HEADS, DEPTH, D), tl.load(slope)
    for at in range(first, last, BLOCK):
        entries = at + tl.arange(0, BLOCK)
        live = entries < last
        places = tl.load(position + entries, live, other=0).to(tl.int64) * HEADS + head
        if DEPTH > 0:
            other = _neighbours(target, col, entries, live, head, HEADS, DEPTH, D)
            gates += _gated(own[None, :] + other, tl.load(grad + places, live, other=0.0), leak)
        if WIDTH > 0:
            rows = _neighbours(of_out, col, entries, live, head, HEADS, WIDTH, W)
            sums += tl.sum(rows * tl.load(alpha + places, live, other=0.0)[:, None], 0)
    if DEPTH > 0:
        _put(gated, j, head, gates, HEADS, DEPTH, D)
    if WIDTH > 0:
        _put(of_value, j, head, sums, HEADS, WIDTH, W)


def sizes(heads: int, depth: int, width: int) -> dict[str, int]:
    d, w = (triton.next_power_of_2(max(1, size)) for size in (depth, width))
    block = max(2, min(64, TILE // max(d, w)))
    return {"HEADS": heads, "DEPTH": depth, "WIDTH": width, "D": d, "W": w, "BLOCK": block}


def _launch(
    kernel: Any,
    edge: Tensor,
    keys: Keys | None,
    value: Tensor | None,
    *arguments: Any,
    **flags: bool,
) -> None:
    """The first argument is `rowptr`."""
    depth, width = 0 if keys is None else keys.att.size(1), 0 if value is None else value.size(2)
    if (rows := arguments[0].numel() - 1) > 0:
        with torch.cuda.device_of(edge):
            kernel[rows, edge.size(1)](*arguments, **sizes(edge.size(1), depth, width), **flags)


def _unpacked(keys: Keys | None) -> tuple[Tensor | None, ...]:
    """The slope goes as a tensor, since Triton would round a number to float32."""
    return (None,) * 4 if keys is None else (*keys[:3], keys.att.new_full((1,), keys.slope))


def attention_forward(
    rowptr: Tensor, col: Tensor, edge: Tensor, keys: Keys | None, softmax: bool,
    value: Tensor | None, out: Tensor | None,
) -> None:  # fmt: skip
    arguments = (rowptr, col, edge, *_unpacked(keys), value, out)
    _launch(forward_kernel, edge, keys, value, *arguments, SOFTMAX=softmax)


def attention_by_target(
    rowptr: Tensor, col: Tensor, alpha: Tensor | None, grad: Tensor, keys: Keys | None,
    gated: Tensor | None, value: Tensor | None, of_out: Tensor | None,
) -> None:  # fmt: skip
    source, target, _, slope = _unpacked(keys)
    arguments = (rowptr, col, alpha, grad, source, target, slope, gated, value, of_out)
    _launch(by_target_kernel, grad, keys, value, *arguments, SOFTMAX=alpha is not None)


def attention_by_source(
    csr: Transposed, alpha: Tensor | None, grad: Tensor, keys: Keys | None, gated: Tensor | None,
    of_out: Tensor | None, of_value: Tensor | None,
) -> None:  # fmt: skip
    source, target, _, slope = _unpacked(keys)
    arguments = (*csr, alpha, grad, source, target, slope, gated, of_out, of_value)
    _launch(by_source_kernel, grad, keys, of_out, *arguments)
