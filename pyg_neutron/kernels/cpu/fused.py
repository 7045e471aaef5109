"""Emits a `Pass` for the CPU. A term is a list of SIMD vectors, of which the last may be short."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from .. import memory
from ..counter import HIGH_STEP, drop_threshold, keep_scale, scramble
from ..matrix import balanced_bounds
from ..passes import PARTIAL, Loop, Pass, Rows, Write
from ..terms import Term
from . import maths
from .jit import Kernel, vector_bytes
from .language import I32, I64, STORED, Array, Builder, Value, Variable
from .sparse import ahead

TASK = 1 << 14  # Edges for a thread to take at once. Each task has its own partial sums.
_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le")},
    **{name: getattr(maths, name) for name in ("exp", "expm1", "log", "sin", "cos", "erf")},
    "div": operator.truediv,
    "neg": lambda x: x * -1,
    "abs": lambda x: x.call("fabs"),
    "floor": lambda x: x.call("floor"),
    "sqrt": lambda x: x.call("sqrt"),
    "eq": Value.equals,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": lambda condition, a, b: a.where(condition, b),
    "lift": lambda x: x,
}


def run_pass(steps: Pass, edges: Rows, tensors: dict[str, Tensor], real: torch.dtype) -> bool:
    """Runs the pass, and adds its results to `tensors`. The number of threads changes no bit."""
    rowptr, col = edges.rowptr, edges.col
    sums = [x.term.size * x.table_rows for x in steps.writes if x.sums]
    tasks = min(1 + (len(col) + len(rowptr)) // TASK, max(16, PARTIAL // max([1, *sums])))
    outs = [
        torch.zeros(tasks, x.table_rows * x.term.size, dtype=real, device=col.device)
        if x.sums
        else memory.empty((len(col if x.space == "edges" else rowptr[1:]), x.term.size), col, real)
        for x in steps.writes
    ]
    bounds = rowptr.new_tensor(balanced_bounds(rowptr, tasks))
    given = (*(tensors[name] for name in steps.reads), *outs)
    _kernel(range(tasks + 1), bounds, *edges, *given, steps=steps, real=real)
    for x, out in zip(steps.writes, outs, strict=True):
        tensors[x.name] = out.sum(0) if x.sums else out
    return True


@Kernel
def _kernel(
    k: Builder, start: Value, stop: Value, bounds: Array, rowptr: Array, col: Array,
    positions: Array | None, *arrays: Array, steps: Pass, real: torch.dtype,
) -> None:  # fmt: skip
    k.flags = []
    named = dict(zip([*steps.reads, *(x.name for x in steps.writes)], arrays, strict=True))
    code = _Code(k, steps, named, STORED[real])
    code.compute(steps.constants)
    with k.loop(start, stop) as task:
        code.rows["task"], end = task, rowptr[bounds[task + 1]]
        totals = {x: code.variables(x.term, 0.0) for x in steps.writes if x.sums and x.ids is None}
        with k.loop(bounds[task], bounds[task + 1]) as row:
            code.rows[steps.end], first, last = row, rowptr[row], rowptr[row + 1]
            fetched: set[Term] = set()
            for loop in steps.loops:
                code.compute(loop.before)
                starts = {x: 0.0 if x.detail == "sum" else -math.inf for x in loop.reductions}
                sums = {x: code.variables(x, value) for x, value in starts.items()}
                with k.loop(first, last) as entry:
                    code.prefetch(loop, fetched, col, positions, entry, end)
                    code.rows["sources" if steps.end == "targets" else "targets"] = col[entry]
                    code.rows["edges"] = entry if positions is None else positions[entry]
                    code.compute(loop.body)
                    for x, variables in sums.items():
                        code.accumulate(x.detail, variables, x.operands[0])
                    code.write(loop.writes, totals)
                for x, variables in sums.items():
                    code.known[x] = [total.value.where(first < last, 0.0) for total in variables]
            code.compute(steps.after)
            code.write(steps.row_writes, totals)
        for write, variables in totals.items():
            code.store(named[write.name].row(task), [total.value for total in variables])


def _larger(a: Value, b: Value) -> Value:
    """NaN wins."""
    return a.max(b).where(a.equals(a), a)


_JOINS: dict[str, Callable[[Value, Value], Value]] = {"sum": operator.add, "max": _larger}


class _Code:
    def __init__(self, k: Builder, steps: Pass, arrays: dict[str, Array], real: ir.Type) -> None:
        self.k, self.steps, self.arrays = k, steps, arrays
        self.elements = {"real": real, "int": I64, "bool": ir.IntType(1)}
        self.lanes = vector_bytes() // (8 if real == STORED[torch.float64] else 4)
        self.known: dict[Term, list[Value]] = {}
        self.rows: dict[str, Value] = {"whole": k.constant(0, I64)}  # Where the kernel is now.

    def spans(self, size: int) -> list[range]:
        return [range(at, min(at + self.lanes, size)) for at in range(0, size, self.lanes)]

    def variables(self, x: Term, value: float) -> list[Variable]:
        start = self.k.constant(value, self.elements["real"])
        return [Variable(start.spread(len(span))) for span in self.spans(x.size)]

    def accumulate(self, how: str, variables: list[Variable], x: Term) -> None:
        for total, vector in zip(variables, self.known[x], strict=True):
            total.value = _JOINS[how](vector, total.value)

    def store(self, row: Array, vectors: list[Value]) -> None:
        for at, vector in enumerate(vectors):
            row[at * self.lanes] = vector

    def load(self, row: Array, size: int) -> list[Value]:
        return [row.load(span.start, len(span)) for span in self.spans(size)]

    def write(self, writes: Iterable[Write], totals: dict[Write, list[Variable]]) -> None:
        for x in writes:
            out, vectors = self.arrays[x.name], self.known[x.term]
            if x in totals:
                self.accumulate("sum", totals[x], x.term)
            elif x.ids is None:
                self.store(out.row(self.rows[x.space]), vectors)
            else:
                row = out.row(self.rows["task"]).at(self.known[x.ids][0] * x.term.size)
                self.store(row, list(map(operator.add, self.load(row, x.term.size), vectors)))

    def prefetch(
        self, loop: Loop, fetched: set[Term], col: Array, positions: Array | None, entry: Value,
        end: Value,
    ) -> None:  # fmt: skip
        """Asks for what a later edge reads, unless an earlier loop has."""
        steps = self.steps
        loads = [x for x in loop.body if steps.loaded(x) and not steps.operands_of(x)]
        nbytes = sum(max(64, x.size * 4) for x in loads)
        is_far = nbytes > 64  # The first level of the cache waits for few lines at once.
        for x in (x for x in loads if x not in fetched):
            name, first = steps.loaded(x) or ("", 0)
            if (index := positions if x.space == "edges" else col) is not None:
                later = ahead(index, entry, end, nbytes // 4 if is_far else nbytes)
                self.arrays[name].row(later).at(first).prefetch(x.size, level=1 + is_far)
        fetched.update(loads)

    def compute(self, order: Iterable[Term]) -> None:
        for x in order:
            self.known[x] = self._vectors(x)

    def _vectors(self, x: Term) -> list[Value]:
        element = self.elements[x.kind]
        operands = [self.known[operand] for operand in self.steps.operands_of(x)]
        if found := self.steps.loaded(x):
            row = self.arrays[found[0]].row(operands[0][0] if operands else self.rows[x.space])
            return [vector.to(element) for vector in self.load(row.at(found[1]), x.size)]
        if x.op == "number":
            return [self.k.constant(x.detail, element)]
        if x.op == "pick":
            lanes = _lanes_of([vector for vectors in operands for vector in vectors])
            return self._gather([lanes[at] for at in x.detail])
        if x.op == "fold":
            return self._fold(operands[0], element, *x.detail)
        if x.op == "dropout":
            return self._dropout(x, *(vectors[0] for vectors in operands))
        run: Any = (lambda a: a.to(element)) if x.op == "real" else _OPERATIONS[x.op]
        pairs = list(zip(x.operands, operands, strict=True))
        return [
            run(*(given[at if y.size > 1 else 0].spread(len(span)) for y, given in pairs))
            for at, span in enumerate(self.spans(x.size))
        ]

    def _gather(self, lanes: list[tuple[Value, int]]) -> list[Value]:
        """Vectors of these lanes of other vectors. LLVM finds the instructions."""
        found = []
        for span in self.spans(len(lanes)):
            wanted, out = lanes[span.start : span.stop], None
            for source in dict.fromkeys(vector for vector, _ in wanted):
                part = source.pick([at if vector is source else None for vector, at in wanted])
                takes = [vector is source for vector, _ in wanted]
                out = part if out is None else part.blend(takes, out)
            found.append(out)
        return found  # type: ignore[return-value]

    def _fold(
        self, vectors: list[Value], element: ir.Type, how: str, count: int, inner: int
    ) -> list[Value]:
        """Joins the halves of the middle axis, again and again."""
        nothing = self.k.constant(-math.inf if how == "max" else 0, element), 0
        while count > 1:
            lanes, half = _lanes_of(vectors), 1 << (count - 1).bit_length() - 1
            left, right = [], []
            for at in range(0, len(lanes), count * inner):
                left += lanes[at : at + half * inner]
                right += lanes[at + half * inner : at + count * inner]
                right += [nothing] * (len(left) - len(right))
            vectors, count = list(map(_JOINS[how], self._gather(left), self._gather(right))), half
        return vectors

    def _dropout(self, x: Term, row: Value, inner: Value, outer: Value) -> list[Value]:
        (rate, first, width), found = x.detail, []
        scale = self.k.constant(keep_scale(rate), self.elements["real"])
        for span in self.spans(x.size):
            position = row * width + first + self.k.constant(list(span), I64)
            high = (outer + (position >> 32) * HIGH_STEP).to(I32)
            bits = scramble(position.to(I32), inner.to(I32), high)
            found.append(scale.where(bits >> 1 >= drop_threshold(rate), 0.0))
        return found


def _lanes_of(vectors: list[Value]) -> list[tuple[Value, int]]:
    return [(vector, at) for vector in vectors for at in range(vector.lanes)]
