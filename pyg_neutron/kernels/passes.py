"""`Pass`: the skeleton of a fused kernel. For each row of a CSR, it loops over the row's edges.

A reduction that depends on another, as a softmax's sum does on its maximum, takes a later loop.
Whatever is the same for all edges of a row is computed outside the loops.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from .terms import Space, Term, in_order

PARTIAL = 1 << 22  # Elements that the partial sums of one gradient may take.


class Rows(NamedTuple):
    """The edges, sorted by one of their ends."""

    rowptr: Tensor
    col: Tensor  # Each edge's other end.
    positions: Tensor | None  # Its row in a tensor on edges, unless that is its place here.


class Write(NamedTuple):
    """A result of a pass: the term for each of the edges or rows, or its sum over all of them."""

    name: str
    term: Term
    space: Space
    sums: bool = False
    ids: Term | None = None  # If the sum is a table, the row that each term is added to.
    table_rows: int = 1

    @property
    def terms(self) -> list[Term]:
        return [self.term] if self.ids is None else [self.term, self.ids]


class Loop(NamedTuple):
    before: list[Term]  # Computed once for the row.
    body: list[Term]
    reductions: list[Term]
    writes: list[Write]


class Pass:
    """One kernel, whose rows are the sources or the targets, as `end` says.

    It does not compute the `stored` terms, but loads each from the tensor of that name.
    """

    def __init__(self, end: Space, writes: Sequence[Write], stored: Mapping[Term, str]) -> None:
        self.end, self.writes, self.stored = end, list(writes), dict(stored)
        self.terms = in_order(_terms_of(writes), self.stored.__contains__)
        assert all(x.space == end for x in self.terms if self._is_reduced_here(x))
        self.constants = [x for x in self.terms if x.space == "whole"]
        self._known = set(self.constants)

        depth: dict[Term, int] = {}  # How many loops must have run before it is known.
        for x in self.terms:
            before = max(map(depth.__getitem__, self.operands_of(x)), default=0)
            depth[x] = before + self._is_reduced_here(x)
        on_edges = [write for write in writes if write.space == "edges"]
        count = max([*depth.values(), *(depth[x] + 1 for x in _terms_of(on_edges))], default=0)
        self.loops = [
            self._loop(
                [x for x in self.terms if self._is_reduced_here(x) and depth[x] == at],
                on_edges if at == count else [],
            )
            for at in range(1, count + 1)
        ]
        self.row_writes = [write for write in writes if write.space != "edges"]
        self.after = self._missing(_terms_of(self.row_writes))

    def operands_of(self, x: Term) -> tuple[Term, ...]:
        return () if x in self.stored else x.operands

    def loaded(self, x: Term) -> tuple[str, int] | None:
        """The tensor that it is read from, if any, and its first column there."""
        return (self.stored[x], 0) if x in self.stored else x.detail if x.op == "load" else None

    @cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(found[0] for x in self.terms if (found := self.loaded(x))))

    @cached_property
    def takes_positions(self) -> bool:
        loads = [x for x in self.terms if self.loaded(x) and not self.operands_of(x)]
        places = [*loads, *(write for write in self.writes if not write.sums)]
        return any(x.space == "edges" for x in places)

    def _is_reduced_here(self, x: Term) -> bool:
        return x.op == "reduce" and x not in self.stored

    def _missing(self, results: Iterable[Term]) -> list[Term]:
        order = in_order(results, lambda x: x in self._known or x in self.stored)
        return [x for x in order if x not in self._known]

    def _loop(self, reductions: list[Term], writes: list[Write]) -> Loop:
        needed = self._missing([*(x.operands[0] for x in reductions), *_terms_of(writes)])
        before = [x for x in needed if x.space == self.end]
        self._known.update(before, reductions)
        return Loop(before, [x for x in needed if x.space != self.end], reductions, writes)

    @cached_property
    def by_loops(self) -> list[Pass]:
        """Passes with the same results, for a device that cuts long rows into pieces.

        Each has one loop and stores its bare reductions, so that the pieces can be joined. The last
        may have no loop, and computes the rest.
        """
        found: list[Pass] = []
        stored, left = dict(self.stored), list(self.row_writes)
        for loop in self.loops:
            writes = [x for x in left if x.term in loop.reductions and not x.sums]
            left = [x for x in left if x not in writes]
            names = {write.term: write.name for write in writes}
            for at, x in enumerate(x for x in loop.reductions if x not in names):
                writes.append(Write(f"loop_{len(found)}_{at}", x, self.end))
            found.append(Pass(self.end, [*writes, *loop.writes], stored))
            stored.update({write.term: write.name for write in writes})
        return [*found, Pass(self.end, left, stored)] if left else found


def _terms_of(writes: Iterable[Write]) -> list[Term]:
    return [x for write in writes for x in write.terms]
