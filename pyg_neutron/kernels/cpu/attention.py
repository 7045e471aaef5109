"""Attention on CPU. All phases of a node run together, while its neighbours' rows are in cache."""

from __future__ import annotations

import math

from torch import Tensor

from ..blockwise import score_edges, score_gradients
from ..keys import Keys, Neighbours
from ..matrix import Matrix
from .jit import Kernel, Vectors
from .language import Array, Builder, Value, Variable
from .maths import exp
from .sparse import ahead, row_bounds

__all__ = [
    "attention_by_source",
    "attention_by_target",
    "attention_forward",
    "score_edges",
    "score_gradients",
]


def _neighbour(
    x: Array, col: Array, entry: Value, end: Value, at: Value, tile: Vectors
) -> list[Value]:
    """One head of the row that `entry` names."""
    x.row(ahead(col, entry, end, tile.width * x.dtype.itemsize)).at(at).prefetch(tile.width)
    return tile.load(x.row(col[entry]).at(at))


def _add(sums: list[Variable], vectors: list[Value]) -> None:
    for total, vector in zip(sums, vectors, strict=True):
        total.value += vector


def _gated(own: list[Value], other: list[Value], grad: Value, slope: Value) -> list[Value]:
    """`grad` times the derivative of the leaky ReLU at `own + other`."""
    return [
        grad.where(a + b > 0.0, (grad * slope).spread(a.lanes))
        for a, b in zip(own, other, strict=True)
    ]


@Kernel
def _forward(
    k: Builder, start: Value, stop: Value, rowptr: Array, col: Array, edge: Array,
    source: Array | None, target: Array, att: Array, slope: Value, value: Array | None, out: Array,
    *, heads: int, depth: int, width: int, softmax: bool,
) -> None:  # fmt: skip
    real, end = edge.element, rowptr[stop]
    with k.loop(start, stop) as i:
        entries = (rowptr[i], rowptr[i + 1])
        if source is not None:
            tile = Vectors(k, depth, real)
            with k.loop(0, heads) as head:
                own, weights = (tile.load(x.at(head * depth)) for x in (target.row(i), att))
                with k.loop(*entries) as entry:
                    other = _neighbour(source, col, entry, end, head * depth, tile)
                    sums = [a + b for a, b in zip(own, other, strict=True)]
                    bent = [z.where(z > 0.0, z * slope.to(real)) for z in sums]
                    edge.row(entry)[head] = tile.dot(bent, weights)
        if softmax:
            tile = Vectors(k, heads, real)
            peaks, totals = tile.variables(-math.inf), tile.variables(0.0)
            with k.loop(*entries) as entry:
                for peak, score in zip(peaks, tile.load(edge.row(entry)), strict=True):
                    peak.value = score.max(peak.value)
            with k.loop(*entries) as entry:
                scores = zip(tile.load(edge.row(entry)), peaks, strict=True)
                powers = [exp(score - peak.value) for score, peak in scores]
                tile.store(edge.row(entry), powers)
                _add(totals, powers)
            shares = [1.0 / total.value for total in totals]
            with k.loop(*entries) as entry:
                pairs = zip(tile.load(edge.row(entry)), shares, strict=True)
                tile.store(edge.row(entry), [power * share for power, share in pairs])
        if value is not None:
            tile = Vectors(k, width, real)
            with k.loop(0, heads) as head:
                totals = tile.variables(0.0)
                with k.loop(*entries) as entry:
                    other = _neighbour(value, col, entry, end, head * width, tile)
                    _add(totals, [vector * edge.row(entry)[head] for vector in other])
                tile.store(out.row(i).at(head * width), [total.value for total in totals])


@Kernel
def _backward_by_target(
    k: Builder, start: Value, stop: Value, rowptr: Array, col: Array, alpha: Array | None,
    grad: Array, source: Array | None, target: Array, slope: Value, gated: Array,
    value: Array | None, grad_out: Array, *, heads: int, depth: int, width: int,
) -> None:  # fmt: skip
    real, end = grad.element, rowptr[stop]
    with k.loop(start, stop) as i:
        entries = (rowptr[i], rowptr[i + 1])
        if value is not None:
            tile = Vectors(k, width, real)
            with k.loop(0, heads) as head:
                own = tile.load(grad_out.row(i).at(head * width))
                with k.loop(*entries) as entry:
                    other = _neighbour(value, col, entry, end, head * width, tile)
                    grad.row(entry)[head] = tile.dot(own, other)
        if alpha is not None:
            tile = Vectors(k, heads, real)
            means = tile.variables(0.0)
            with k.loop(*entries) as entry:
                pairs = zip(tile.load(alpha.row(entry)), tile.load(grad.row(entry)), strict=True)
                _add(means, [a * g for a, g in pairs])
            with k.loop(*entries) as entry:
                rows = zip(
                    tile.load(alpha.row(entry)), tile.load(grad.row(entry)), means, strict=True
                )
                tile.store(grad.row(entry), [a * (g - mean.value) for a, g, mean in rows])
        if source is not None:
            tile = Vectors(k, depth, real)
            with k.loop(0, heads) as head:
                own, totals = tile.load(target.row(i).at(head * depth)), tile.variables(0.0)
                with k.loop(*entries) as entry:
                    other = _neighbour(source, col, entry, end, head * depth, tile)
                    _add(totals, _gated(own, other, grad.row(entry)[head], slope.to(real)))
                tile.store(gated.row(i).at(head * depth), [total.value for total in totals])


@Kernel
def _backward_by_source(
    k: Builder, start: Value, stop: Value, rowptr: Array, col: Array, position: Array,
    alpha: Array, grad: Array, source: Array | None, target: Array, slope: Value, gated: Array,
    grad_out: Array | None, grad_value: Array, *, heads: int, depth: int, width: int,
) -> None:  # fmt: skip
    real, end = grad.element, rowptr[stop]

    def of_edge(x: Array, entry: Value, head: Value) -> Value:
        x.row(ahead(position, entry, end, 64)).at(head).prefetch(1)
        return x.row(position[entry])[head]

    with k.loop(start, stop) as j, k.loop(0, heads) as head:
        key_tile, value_tile = Vectors(k, max(1, depth), real), Vectors(k, max(1, width), real)
        gates, totals = key_tile.variables(0.0), value_tile.variables(0.0)
        own = [] if source is None else key_tile.load(source.row(j).at(head * depth))
        with k.loop(rowptr[j], rowptr[j + 1]) as entry:
            if source is not None:
                other = _neighbour(target, col, entry, end, head * depth, key_tile)
                _add(gates, _gated(own, other, of_edge(grad, entry, head), slope.to(real)))
            if grad_out is not None:
                weight = of_edge(alpha, entry, head)
                other = _neighbour(grad_out, col, entry, end, head * width, value_tile)
                _add(totals, [vector * weight for vector in other])
        if source is not None:
            key_tile.store(gated.row(j).at(head * depth), [gate.value for gate in gates])
        if grad_out is not None:
            value_tile.store(grad_value.row(j).at(head * width), [total.value for total in totals])


def _sizes(
    rowptr: Tensor, edge: Tensor, keys: Keys | None, value: Tensor | None
) -> tuple[list[int], dict[str, int]]:
    heads, depth = edge.size(1), 0 if keys is None else keys.att.size(1)
    width = 0 if value is None else value.size(2)
    bounds = row_bounds(rowptr, heads * (depth + width + 8))
    return bounds, {"heads": heads, "depth": depth, "width": width}


def attention_forward(
    a: Matrix, edge: Tensor, keys: Keys | None, softmax: bool, value: Tensor | None,
    out: Tensor | None,
) -> None:  # fmt: skip
    bounds, sizes = _sizes(a.rowptr, edge, keys, value)
    source, target, att, slope = keys[:4] if keys else (None,) * 4
    scoring = (source, a.of_rows(target), att, slope)
    _forward(bounds, a.rowptr, a.col, edge, *scoring, value, out, **sizes, softmax=softmax)


def attention_by_target(
    a: Matrix, alpha: Tensor | None, grad: Tensor, keys: Keys | None, gated: Tensor | None,
    value: Tensor | None, grad_out: Tensor | None,
) -> None:  # fmt: skip
    bounds, sizes = _sizes(a.rowptr, grad, keys, value)
    source, target, _, slope = keys[:4] if keys else (None,) * 4
    scoring = (source, a.of_rows(target), slope, gated)
    _backward_by_target(
        bounds, a.rowptr, a.col, alpha, grad, *scoring, value, a.of_rows(grad_out), **sizes
    )


def attention_by_source(
    edges: Neighbours, alpha: Tensor | None, grad: Tensor, keys: Keys | None, gated: Tensor | None,
    grad_out: Tensor | None, grad_value: Tensor | None,
) -> None:  # fmt: skip
    a = edges.matrix
    bounds, sizes = _sizes(a.rowptr, grad, keys, grad_out)
    source, target, _, slope = keys[:4] if keys else (None,) * 4
    scoring = (a.of_rows(source), target, slope, gated)
    csr = (a.rowptr, a.col, edges.position)
    _backward_by_source(bounds, *csr, alpha, grad, *scoring, grad_out, grad_value, **sizes)
