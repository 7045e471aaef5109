"""Cuts a compiled message into blocks of columns or heads, where those are independent.

A block's kernel is what its outputs need of the trace. If that reads a column of another block,
they are not independent. Backward is linear in the outputs' gradients, so each block finds its own
part of a shared input's gradient, and leaves out whatever only other blocks' gradients reach.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import terms
from ...kernels.passes import Write
from ...kernels.terms import Term, in_order, number, pick
from ..expressions import Expression, inputs_of, rebuilt
from .tracing import Traced


class Columns(NamedTuple):
    """One block's columns of each input and output. An input with `None` is whole in all blocks."""

    inputs: tuple[range | None, ...]
    outputs: tuple[range, ...]


class Dependent(Exception):
    """A block needs a column of another."""


def sliced(found: Traced, columns: Columns) -> Traced:
    own = {f"input_{at}": x for at, x in enumerate(columns.inputs) if x is not None}
    own |= {
        f"{role}_{at}": x for at, x in enumerate(columns.outputs) for role in ("out", "grad_out")
    }
    block = _Block(own, [x.term for _, x in found.gradients])

    def cut(write: Write, name: str) -> Write:
        places = own.get(name, range(write.term.size))
        others = (at for at in range(write.term.size) if at not in places)
        if name.startswith("input") and any(map(block.is_reached[write.term].__getitem__, others)):
            raise Dependent
        ids = None if write.ids is None else block.part(write.ids, [0])
        return write._replace(term=block.part(write.term, places), ids=ids)

    if not any(columns.outputs):  # A rank that holds no tile.
        return Traced([], [])
    results = [cut(x, x.name) for x in found.results if own.get(x.name, True)]
    return Traced(results, [(at, cut(x, f"input_{at}")) for at, x in found.gradients])


class _Block:
    def __init__(self, own: dict[str, range], gradients: Sequence[Term]) -> None:
        self.own, self._known = own, cache(self._make)
        # For a term of backward, whether this block's gradients reach each of its elements.
        self.is_reached: dict[Term, list[bool]] = {}
        for x in in_order(gradients):
            if x.op == "load" and x.detail[0].startswith("grad_out"):
                self.is_reached[x] = [x.detail[1] + at in own[x.detail[0]] for at in range(x.size)]
            elif any(y in self.is_reached for y in x.operands):
                self.is_reached[x] = self._reach(x)
        for x in gradients:  # That of `floor`, for one, is zero whatever the outputs' is.
            self.is_reached.setdefault(x, [False] * x.size)

    def _reach(self, x: Term) -> list[bool]:
        given = [self.is_reached.get(y, [False] * y.size) for y in x.operands]
        if x.op == "pick":
            flat = [flag for flags in given for flag in flags]
            return [flat[at] for at in x.detail]
        if x.op == "fold":
            return [any(given[0][y] for y in _folded(x, at)) for at in range(x.size)]
        return [any(flags[at % len(flags)] for flags in given) for at in range(x.size)]

    def part(self, x: Term, places: Iterable[int]) -> Term:
        """These elements of the term, from this block's columns."""
        places, flags = list(places), self.is_reached.get(x)
        needed = sorted({at for at in places if flags is None or flags[at]})
        found = [self._known(x, tuple(needed))] if needed else []
        ranks = {at: rank for rank, at in enumerate(needed)}
        return pick([*found, number(0).to(x.kind)], (ranks.get(at, len(needed)) for at in places))

    def _make(self, x: Term, places: tuple[int, ...]) -> Term:
        first, count = places[0], places[-1] - places[0] + 1
        if x.op in ("load", "dropout"):
            name, start, *rest = x.detail
            if (own := self.own.get(name)) is not None:
                if not (start + first in own and start + places[-1] in own):
                    raise Dependent
                start -= own.start
            operands = [self.part(y, [0]) for y in x.operands]
            span = terms.term(x.op, count, x.kind, operands, (name, start + first, *rest), x.space)
            return pick([span], (at - first for at in places))
        if x.op == "pick":
            every = terms.elements_of(x.operands)
            elements = [every[x.detail[at]] for at in places]
            order = sorted(set(elements), key=lambda pair: (x.operands.index(pair[0]), pair[1]))
            used = dict.fromkeys(y for y, _ in order)
            parts = [self.part(y, (at for z, at in order if z is y)) for y in used]
            return pick(parts, map({pair: at for at, pair in enumerate(order)}.get, elements))  # type: ignore[arg-type]
        if x.op == "fold":
            return self._fold(x, places)
        operands = [self.part(y, places if y.size > 1 else [0]) for y in x.operands]
        return terms.term(x.op, len(places), x.kind, operands, x.detail, x.space)

    def _fold(self, x: Term, places: tuple[int, ...]) -> Term:
        (how, count, inner), (y,) = x.detail, x.operands
        rows, flags = [_folded(x, at) for at in places], self.is_reached.get(y)
        kept = [at for at in range(count) if flags is None or any(flags[row[at]] for row in rows)]
        if inner == 1:
            return terms.fold(
                how, self.part(y, (row[at] for row in rows for at in kept)), len(kept), 1
            )
        order = (row[at] for at in kept for row in rows)
        return terms.fold(how, self.part(y, order), len(kept), len(places))


def _folded(x: Term, at: int) -> range:
    """The elements of a fold's operand that make one of its result."""
    _, count, inner = x.detail
    first = at // inner * count * inner + at % inner
    return range(first, first + count * inner, inner)


def on_columns(outputs: Sequence[Expression], columns: Columns) -> list[Expression]:
    """The same block as expressions for torch's operations, which a second derivative needs.

    They compute all columns, and keep the block's.
    """
    inputs = inputs_of(outputs)
    known = {
        x: _widened(x, own)
        for x, own in zip(inputs, columns.inputs, strict=True)
        if own is not None
    }
    return list(map(_narrowed, rebuilt(outputs, known=known), columns.outputs))


def _flat(x: Expression, own: range) -> Expression:
    return replace(x, axis=0, shape=torch.Size((x.shape[x.axis], len(own))))


def _widened(x: Expression, own: range) -> Expression:
    """The other blocks' columns get copies of this one's, which no kept output reads."""
    places = [(at - own.start) % max(1, len(own)) for at in range(x.row_size)]
    shape, axis = x.row_shape, x.axis

    def run(count: int, tile: Tensor) -> Tensor:
        return F.pad(tile, (0, 1))[:, places].view(count, *shape).movedim(0, axis)

    return replace(x, kind="map", run=run, operands=(_flat(x, own),), reads=None, tensor=None)


def _narrowed(x: Expression, own: range) -> Expression:
    size, axis = x.row_size, x.axis

    def run(count: int, out: Tensor) -> Tensor:
        return out.movedim(axis, 0).reshape(count, size)[:, own.start : own.stop]

    return replace(_flat(x, own), kind="map", run=run, operands=(x,))
