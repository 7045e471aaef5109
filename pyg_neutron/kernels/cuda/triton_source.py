"""Writes the Triton source of a `Pass` that has at most one loop.

A program takes `R` segments at a time, and walks their edges in step. The result of a cut row's
piece goes to a scratch buffer. Only a table's gradient needs atomics.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from ..counter import drop_threshold, keep_scale
from ..passes import Pass, Write
from ..terms import FUNCTIONS, Term
from .layouts import Axes, Layouts, factors_of, padded, slots

TABLE_COPIES = 4  # Programs spread their atomic additions over so many.
_OPERATIONS = {name: f"tl.{name}({{}})" for name in FUNCTIONS} | {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "{} * -1",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "{} == 0",
    "real": "{}.to(REAL)",
    "lift": "{}",
    "where": "tl.where({}, {}, {})",
    "expm1": "expm1({})",
}
_TYPES = {"real": "REAL", "int": "tl.int64", "bool": "tl.int1"}


def _shape(sides: Sequence[int]) -> str:
    return f"[{', '.join(map(str, ['R', *sides]))}]"


def _widened(name: str, count: int) -> str:
    """One value for each row, as a block with so many more axes."""
    return f"{name}[:{', None' * count}]" if count else name


class Source:
    """`widths` are those of the tensors that the pass reads."""

    def __init__(self, steps: Pass, widths: Mapping[str, int]) -> None:
        self.steps, self.widths, self.axes = steps, widths, Layouts(steps.terms)
        self.indices: list[int] = []  # The tables of all gathers, which the kernel takes as one.
        self.names: dict[Term, str] = {}
        self.top: list[str] = []
        self.lines: list[str] = []
        self.depth, self.live = 1, "every"
        self.rows = {"whole": "first_row", steps.end: "i", "edges": "edge"}
        self._write_kernel()

    @property
    def text(self) -> str:
        outs = [f"{x.name}, {x.name}_pieces" for x in self.steps.writes]
        names = [
            "start, length, row, slot, count, col, positions, indices",
            *self.steps.reads,
            *outs,
        ]
        constants = "REAL: tl.constexpr, R: tl.constexpr, U: tl.constexpr"
        header = f"def fused_kernel({', '.join(names)}, {constants}):"
        return "\n".join([header, *(f"    {line}" for line in self.top), *self.lines, ""])

    def _line(self, *lines: str) -> None:
        self.lines += ["    " * self.depth + line for line in lines]

    def _let(self, value: str) -> str:
        self._line(f"{(name := f'v{len(self.lines)}')} = {value}")
        return name

    def _write_kernel(self) -> None:
        steps = self.steps
        self._line("first_row = tl.zeros([R], tl.int64)", "every = first_row == 0")
        self._compute(steps.constants)
        totals = [x for x in steps.writes if x.sums and x.ids is None]
        for x in totals:
            self._line(f"{x.name}_total = tl.zeros({self._shape_of(x.term)}, REAL)")
        self._line("for group in range(tl.program_id(0), tl.cdiv(count, R), tl.num_programs(0)):")
        self.depth, self.live = 2, "live"
        self._line("s = group * R + tl.arange(0, R)", "live = s < count")
        if steps.loops:
            self._loop()
        else:
            self._line("i = s.to(tl.int64)")
            self._compute(steps.after)
            self._write(steps.row_writes)
        self.depth = 1
        for x in totals:
            axes = self.axes(x.term.size)
            own = "(first_row + tl.program_id(0))"
            total = (
                f"tl.sum({x.name}_total, 0)[None{', :' * len(axes)}]"
                if axes
                else f"tl.sum({x.name}_total, 0)"
            )
            total = self._let(f"tl.broadcast_to({total}, {self._shape_of(x.term)})")
            self._store("store", x.name, own, "(tl.arange(0, R) == 0)", x.term.size, total)

    def _loop(self) -> None:
        (loop,) = self.steps.loops
        self._line(
            "begin = tl.load(start + s, live, 0)",
            "n = tl.load(length + s, live, 0)",
            "i = tl.load(row + s, live, 0).to(tl.int64)",
            "piece = tl.load(slot + s, live, -1).to(tl.int64)",
        )
        self._compute(loop.before)
        nothing = {x: "0.0" if x.detail == "sum" else 'float("-inf")' for x in loop.reductions}
        sums = {
            x: self._let(f"tl.full({self._shape_of(x)}, {y}, REAL)") for x, y in nothing.items()
        }
        self._line("for k in range(0, tl.max(n), U):", "    for u in tl.static_range(U):")
        self.depth, self.live = 4, "ok"
        self._line("ok = k + u < n", "edge = begin + k + u")
        self._line("j = tl.load(col + edge, ok, 0).to(tl.int64)", "if positions is not None:")
        self._line("    edge = tl.load(positions + edge, ok, 0).to(tl.int64)")
        self._compute(loop.body)
        for x, total in sums.items():
            part = self._masked("ok", x.operands[0], nothing[x])
            self._line(
                f"{total} = "
                + ("{} + {}" if x.detail == "sum" else "larger({}, {})").format(total, part)
            )
        self._write(loop.writes)
        self.depth, self.live = 2, "live"
        for name, x, *_ in self.steps.row_writes:
            self.names[x] = sums[x]
            total = self._masked("(n > 0)", x, "0.0")
            self._store("store", name, "i", "(live & (piece < 0))", x.size, total)
            self._store("store", f"{name}_pieces", "piece", "(piece >= 0)", x.size, total)

    def _shape_of(self, x: Term) -> str:
        return _shape(padded(self.axes(x.size)))

    def _masked(self, mask: str, x: Term, other: str) -> str:
        return self._let(
            f"tl.where({_widened(mask, len(self.axes(x.size)))}, {self.names[x]}, {other})"
        )

    def _along(self, axes: Axes, at: int) -> str:
        """The index along one axis of a block."""
        where = ", ".join(":" if axis == at else "None" for axis in range(-1, len(axes)))
        return f"tl.arange(0, {padded(axes)[at]})[{where}]"

    def _places(self, row: str, width: int, live: str, size: int) -> tuple[str, str]:
        """The offsets of a term's elements in a matrix, and their mask."""
        axes = self.axes(size)
        offsets, mask = [f"{_widened(row, len(axes))} * {width}"], [_widened(live, len(axes))]
        for at, side in enumerate(padded(axes)):
            offsets.append(f"{self._along(axes, at)} * {math.prod(axes[at + 1 :])}")
            mask += [f"({self._along(axes, at)} < {axes[at]})"] * (side > axes[at])
        return " + ".join(offsets), " & ".join(mask)

    def _store(self, how: str, name: str, row: str, live: str, size: int, value: str) -> None:
        offsets, mask = self._places(row, size, live, size)
        self._line(f"tl.{how}({name} + ({offsets}), {value}, {mask})")

    def _write(self, writes: Iterable[Write]) -> None:
        for x in writes:
            value, size = self.names[x.term], x.term.size
            if not x.sums:
                self._store("store", x.name, self.rows[x.space], self.live, size, value)
            elif x.ids is None:
                self._line(f"{x.name}_total += {self._masked(self.live, x.term, '0.0')}")
            else:
                row = f"(tl.program_id(0) % {TABLE_COPIES} * {x.table_rows} + {self.names[x.ids]})"
                self._store("atomic_add", x.name, row, self.live, size, value)

    def _compute(self, order: Iterable[Term]) -> None:
        for x in order:
            self.names[x] = self._let(self._value(x))

    def _value(self, x: Term) -> str:
        operands, axes = self.steps.operands_of(x), self.axes(x.size)
        given = [self.names[y] for y in operands]
        if found := self.steps.loaded(x):
            row = given[0] if given else self.rows.get(x.space, "j")
            offsets, mask = self._places(row, self.widths[found[0]], self.live, x.size)
            return f"tl.load({found[0]} + ({offsets} + {found[1]}), {mask}, 0).to({_TYPES[x.kind]})"
        if x.op == "number":
            value = f'float("{x.detail}")' if x.kind == "real" else int(x.detail)
            return f"tl.full([R], {value}, {_TYPES[x.kind]})"
        if x.op == "fold":
            return self._fold(x, given[0])
        if x.op == "pick":
            return self._pick(x, given)
        if x.op == "dropout":
            rate, first, width = x.detail
            position = f"{self._places(given[0], width, self.live, x.size)[0]} + {first}"
            inner, outer = (_widened(word, len(axes)) for word in given[1:])
            scale = f"tl.full([], {keep_scale(rate)!r}, REAL)"
            return f"dropout_factor({position}, {inner}, {outer}, {drop_threshold(rate)}, {scale})"
        pairs = zip(operands, given, strict=True)
        return _OPERATIONS[x.op].format(
            *(_widened(name, len(axes) * (y.size == 1)) for y, name in pairs)
        )

    def _pick(self, x: Term, given: list[str]) -> str:
        if (factors := factors_of(x)) is not None:
            outer, count, inner = map(self.axes, factors)
            name = self._converted(given[0], x.kind, self.axes(x.operands[0].size), outer + inner)
            where = [":"] * (1 + len(outer)) + ["None"] * len(count) + [":"] * len(inner)
            sides = _shape(padded(outer + count + inner))
            name = self._let(f"tl.broadcast_to({name}[{', '.join(where)}], {sides})")
            return self._converted(name, x.kind, outer + count + inner, self.axes(x.size))
        axes, first = self.axes(x.size), 0
        if len(set(x.detail)) == 1 and x.kind == "real":
            name = self._element(given[0], self.axes(x.operands[0].size), x.detail[0])
            return f"tl.broadcast_to({_widened(name, len(axes))}, {self._shape_of(x)})"
        out = f"tl.zeros({_shape(padded(axes))}, {_TYPES[x.kind]})"
        for y, name in zip(x.operands, given, strict=True):
            places = [at - first if 0 <= at - first < y.size else None for at in x.detail]
            if y.space == "whole" and (found := self.steps.loaded(y)):  # Such as a weight's column.
                table = self._table([None if at is None else found[1] + at for at in places], axes)
                table = f"tl.reshape({table}, {self._shape_of(x)})"
                is_own = f"{table} >= 0"
                part = f"tl.load({found[0]} + {table}, {is_own}, 0).to({_TYPES[x.kind]})"
            else:
                part, is_own = self._gathered(name, x.kind, self.axes(y.size), places, axes)
            out, first = self._let(f"tl.where({is_own}, {part}, {out})"), first + y.size
        return out

    def _element(self, name: str, axes: Axes, place: int) -> str:
        """As a sum with negative zeros, which changes no bit and leaves the block's layout."""
        steps = [math.prod(axes[at + 1 :]) for at in range(len(axes))]
        tests = [
            f"({self._along(axes, at)} == {place // x % axes[at]})" for at, x in enumerate(steps)
        ]
        name = self._let(f"tl.where({' & '.join(tests)}, {name}, -0.0)")
        for _ in axes:
            name = self._let(f"tl.sum({name}, 1)")
        return name

    def _converted(self, name: str, kind: str, axes: Axes, wanted: Axes) -> str:
        """The same elements, under other axes."""
        if axes == wanted:
            return name
        if slots(axes) == slots(wanted) and math.prod(padded(axes)) == math.prod(padded(wanted)):
            return self._let(f"tl.reshape({name}, {_shape(padded(wanted))})")
        return self._gathered(name, kind, axes, range(math.prod(axes)), wanted)[0]

    def _table(self, numbers: Iterable[int | None], axes: Axes) -> str:
        """A flat block with these numbers in the slots of its elements, and -1 elsewhere."""
        size, at = math.prod(padded(axes)), len(self.indices)
        self.indices += [-1] * size
        for slot, number in zip(slots(axes), numbers, strict=True):
            self.indices[at + slot] = -1 if number is None else number
        self.top.append(f"table{at} = tl.load(indices + {at} + tl.arange(0, {size}))[None, :]")
        self.top.append(f"table{at} = tl.broadcast_to(table{at}, [R, {size}])")
        return f"table{at}"

    def _gathered(
        self, name: str, kind: str, axes: Axes, places: Iterable[int | None], wanted: Axes
    ) -> tuple[str, str]:
        """The general way, which moves elements between threads. It also tells which were found."""
        known, size, shape = slots(axes), math.prod(padded(wanted)), _shape(padded(wanted))
        table = self._table([None if at is None else known[at] for at in places], wanted)
        flat = f"tl.reshape({name}, [R, {math.prod(padded(axes))}])"
        flat += ".to(tl.int32)" * (kind == "bool")
        flat = (
            f"tl.gather({flat}, tl.maximum({table}, 0), 1)"
            if axes
            else f"tl.broadcast_to({flat}, [R, {size}])"
        )
        out = self._let(f"tl.reshape({flat}, {shape})" + " != 0" * (kind == "bool"))
        return out, f"tl.reshape({table} >= 0, {shape})"

    def _fold(self, x: Term, name: str) -> str:
        """A sum goes by pairs. `tl.sum` may take another order in each kernel."""
        how, count, size = x.detail
        outer, inner = self.axes(x.size // size), self.axes(size)
        axes, at = (*outer, count, *inner), len(outer)
        name, sides = self._converted(name, x.kind, self.axes(x.size * count), axes), padded(axes)
        if sides[at] > count:
            nothing = "0" if how == "sum" else 'float("-inf")'
            name = self._let(f"tl.where({self._along(axes, at)} < {count}, {name}, {nothing})")
        if how == "sum" and (bits := sides[at].bit_length() - 1) > 1:
            pairs = _shape([*sides[:at], *[2] * bits, *sides[at + 1 :]])
            name = self._let(f"tl.reshape({name}, {pairs})")
            for axis in range(at + bits, at, -1):
                name = self._let(f"tl.sum({name}, {axis}, keep_dims=True)")
            # Back in the layout of the loads, or Triton would convert those at each edge.
            name = self._let(f"tl.reshape(tl.broadcast_to({name}, {pairs}), {_shape(sides)})")
            name = self._let(f"tl.where({self._along(axes, at)} == 0, {name}, 0)")
        name = self._let(f'fold({name}, {at + 1}, "{how}")')
        return self._converted(name, x.kind, outer + inner, self.axes(x.size))
