"""`Term`: the intermediate form of a compiled message, which both back ends emit.

A term is a flat row of numbers for each edge, target or source, or one row for the whole graph.
Equal terms are one object, so nothing is computed twice. Each operation rounds on its own, as
torch's do. So a term has the same bits in every kernel, which finding a maximum again relies on.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal
from weakref import WeakValueDictionary

# What a tensor has a row for. A `whole` one, such as a weight, is the same for all.
Space = Literal["sources", "targets", "edges", "whole"]
Kind = Literal["bool", "int", "real"]
_KINDS: list[Kind] = ["bool", "int", "real"]
_KIND_OF: dict[type, Kind] = {bool: "bool", int: "int", float: "real"}

# Each back end has these operations on single elements, `where`, and add, sub, mul and neg. All
# others are made of them.
FUNCTIONS = ("div", "abs", "floor", "sqrt", "exp", "expm1", "log", "sin", "cos", "erf")
COMPARISONS = ("lt", "le", "eq")
LOGIC = ("and", "or", "not")


class Uncovered(Exception):
    """The compiler has no form for this. The text names it, for `report`."""


def _operator(op: str, swap: bool = False) -> Callable[..., Term]:
    return lambda *operands: apply(op, *(operands[::-1] if swap else operands))


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """An operation on flat rows of numbers.

    Operands of an elementwise operation may have the size 1, and are then broadcast. The others
    are:

    | `op` | Operands | `detail` |
    | --- | --- | --- |
    | number | | Its value |
    | load | Perhaps an id, which picks a row of a table | The tensor's name, and the first column |
    | lift | A term on targets, which edges read | |
    | pick | Any, side by side | The place among them of each element |
    | fold | One, seen as `[outer, count, inner]` | "sum" or "max", `count` and `inner` |
    | reduce | One, on the edges of each row | "sum" or "max". It is 0 without edges |
    | dropout | An id, and a key's two words | The rate, the first column, and a row's length |
    """

    op: str
    size: int
    kind: Kind
    space: Space
    operands: tuple[Term, ...]
    detail: Any

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __and__, __or__, __invert__ = _operator("and"), _operator("or"), _operator("not")
    __neg__, __abs__, equals = _operator("neg"), _operator("abs"), _operator("eq")

    def __bool__(self) -> bool:
        raise TypeError("A term has no value until its kernel runs")

    def to(self, kind: Kind) -> Term:
        if kind == self.kind:
            return self
        if kind == "bool":
            return ~self.equals(0)
        if self.op == "number":
            return number(float(self.detail) if kind == "real" else int(self.detail))
        if self.kind == "bool":
            return where(self, number(1).to(kind), 0)
        if kind == "int":
            raise Uncovered("a conversion to integers")
        return _elementwise("real", "real", [self])


_known: WeakValueDictionary[Hashable, Term] = WeakValueDictionary()


def term(
    op: str,
    size: int,
    kind: Kind,
    operands: Sequence[Term] = (),
    detail: Hashable = None,
    space: Space | None = None,
) -> Term:
    """Unless its `space` is given, it has a row for whatever its operands depend on."""
    if space is None:
        spaces = {x.space for x in operands} - {"whole"}
        space = "edges" if len(spaces) > 1 else next(iter(spaces), "whole")
    fields = (op, size, kind, space, tuple(operands))
    key = (*fields, repr(detail) if op == "number" else detail)  # -0.0 equals 0.0.
    return _known.setdefault(key, Term(*fields, detail))


def number(value: Any) -> Term:
    return value if isinstance(value, Term) else term("number", 1, _KIND_OF[type(value)], (), value)


def load(name: str, size: int, kind: Kind, space: Space) -> Term:
    if kind == "bool":
        return load(name, size, "int", space).to("bool")
    return term("load", size, kind, (), (name, 0), space)


def promoted(values: Iterable[Any], least: Kind) -> list[Term]:
    found = [number(x) for x in values]
    kind = max([least, *(x.kind for x in found)], key=_KINDS.index)
    return [x.to(kind) for x in found]


def apply(op: str, *values: Any) -> Term:
    if op in LOGIC:
        return _elementwise(op, "bool", [number(x).to("bool") for x in values])
    operands = promoted(values, "real" if op in FUNCTIONS else "int")
    if op in ("mul", "div") and operands[1].op == "number" and operands[1].detail == 1:
        return operands[0]
    return _elementwise(op, "bool" if op in COMPARISONS else operands[0].kind, operands)


def where(condition: Term, chosen: Any, other: Any) -> Term:
    options = promoted([chosen, other], "bool")
    return _elementwise("where", options[0].kind, [condition, *options])


def _elementwise(op: str, kind: Kind, operands: Sequence[Term]) -> Term:
    size = max(x.size for x in operands)
    operands = [x.operands[0] if is_repeated(x) else x for x in operands]
    return spread(term(op, max(x.size for x in operands), kind, operands), size)


def is_repeated(x: Term) -> bool:
    """Whether it is one number, many times."""
    return x.op == "pick" and len(x.operands) == 1 and x.operands[0].size == 1


def spread(x: Term, size: int) -> Term:
    return x if x.size == size else pick([x], [0] * size)


def elements_of(operands: Sequence[Term]) -> list[tuple[Term, int]]:
    return [(x, at) for x in operands for at in range(x.size)]


def pick(operands: Sequence[Term], places: Iterable[int]) -> Term:
    """Any rearrangement: a broadcast, a slice, a transpose or a concatenation."""
    elements: list[tuple[Term, int]] = []
    for x in promoted(operands, "bool"):
        inner = elements_of(x.operands if x.op == "pick" else [x])
        elements += [inner[at] for at in x.detail] if x.op == "pick" else inner
    chosen = [elements[at] for at in places]
    used = list(dict.fromkeys(x for x, _ in chosen))
    starts = dict(zip(used, accumulate((x.size for x in used), initial=0), strict=False))
    detail, first = tuple(starts[x] + at for x, at in chosen), used[0]
    if len(used) == 1 and detail == tuple(range(detail[0], detail[0] + len(detail))):
        if len(detail) == first.size:
            return first
        if first.op == "load":
            columns = (first.detail[0], first.detail[1] + detail[0])
            return term("load", len(detail), first.kind, first.operands, columns, first.space)
    return term("pick", len(detail), first.kind, used, detail)


def fold(how: str, x: Term, count: int, inner: int) -> Term:
    (x,) = promoted([x], "int" if how == "sum" else "real")
    return x if count == 1 else term("fold", x.size // count, x.kind, [x], (how, count, inner))


def reduce(how: str, x: Term, end: Space) -> Term:
    return term("reduce", x.size, "real", [x.to("real")], how, end)


def lift(x: Term) -> Term:
    return term("lift", x.size, x.kind, [x])


def larger(a: Any, b: Any) -> Term:
    """The elementwise maximum, which is NaN if either is."""
    a, b = promoted([a, b], "int")
    return where((a > b) | ~a.equals(a), a, b)


def in_order(results: Iterable[Any], is_leaf: Callable[[Any], bool] = lambda x: False) -> list[Any]:
    """These and all that they depend on, each after its `operands`."""
    found: dict[Any, None] = {}
    pending = [(result, False) for result in results][::-1]
    while pending:
        x, is_ready = pending.pop()
        if is_ready or is_leaf(x):
            found[x] = None
        elif x not in found:
            pending += [(x, True), *((operand, False) for operand in x.operands[::-1])]
    return list(found)
