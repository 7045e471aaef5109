"""Traces expressions and their backward, on one edge and its two ends.

The expressions treat each row alone, so one row shows all that they do. torch's tracer sees their
own operations and autograd's. Each step between an edge and its ends is the operation `mark`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ...kernels import terms
from ...kernels.dense import LinearMap
from ...kernels.passes import PARTIAL, Write
from ...kernels.terms import Kind, Term, Uncovered
from ..expressions import Expression, Space
from .lowering import decompositions, kind_of, lowered

LARGEST_TABLE = PARTIAL // 4  # Elements.

_library = torch.library.Library("pyg_neutron", "FRAGMENT")
_library.define("mark(Tensor like, Tensor[] operands, int builder) -> Tensor")
_library.impl("mark", lambda like, *_: like.clone(), "CompositeExplicitAutograd")
_mark = torch.ops.pyg_neutron.mark.default


class Traced(NamedTuple):
    """What the kernels write. They name tensors by role and number: `input_0` or `grad_out_0`."""

    results: list[Write]  # The outputs, and any count of `bad_ids`.
    gradients: list[tuple[int, Write]]  # An input, and a part of its gradient.


def traced(order: Sequence[Expression], outputs: Sequence[Expression], device: Any) -> Traced:
    tracer = _Tracer(order, device)
    graph = make_fx(lambda: tracer.joint(outputs), decompositions())().graph
    found = iter(lowered(graph, _mark, tracer.builders))
    writes = [(x.input, x.as_write(found)) for x in tracer.results]
    return Traced([x for at, x in writes if at < 0], [(at, x) for at, x in writes if at >= 0])


class _Result(NamedTuple):
    """A `Write` whose terms are not known until the trace is lowered."""

    name: str
    space: Space
    sums: bool = False
    input: int = -1  # Whose gradient it is, if anyone's.
    table_rows: int = 0

    def as_write(self, found: Iterator[Term]) -> Write:
        write = Write(self.name, next(found).to("real"), self.space, self.sums)
        if self.table_rows:
            return write._replace(ids=next(found), table_rows=self.table_rows)
        return write


class _Value(NamedTuple):
    """It stands for `tensor / divisor`. The divisor is on the targets, and has the same shape."""

    tensor: Any
    divisor: Tensor | None = None


class _Tracer:
    def __init__(self, order: Sequence[Expression], device: torch.device) -> None:
        self.order, self.device = order, device
        self.inputs = [x for x in order if x.run is None]
        self.builders: list[Callable[..., Term] | str] = []
        self.values: dict[Expression, _Value] = {}
        self.loaded: dict[tuple[Expression, Space], Tensor] = {}
        # What each gradient is taken for, where it goes, and any ids of a table's rows.
        self.leaves: list[tuple[Tensor, _Result, tuple[Tensor, ...]]] = []
        self.results: list[_Result] = []
        self.written: list[Tensor] = []

    def joint(self, outputs: Sequence[Expression]) -> list[Tensor]:
        nothing = self._sample((), torch.float32)
        for x in self.order:
            if x.run is not None:
                self._marked(nothing, f"'{x.name}'")
                self.values[x] = self._evaluate(x)
        outs = [self._settled(x, x.space) for x in outputs]
        outs = [out.movedim(x.axis, 0) for x, out in zip(outputs, outs, strict=True)]
        ends = []
        for at, (x, out) in enumerate(zip(outputs, outs, strict=True)):
            if kind_of(x.dtype) != "real":
                raise Uncovered(f"a result of type {x.dtype}")
            self._write(_Result(f"out_{at}", x.space), out)
            if out.requires_grad:
                ends.append((out, self._load(f"grad_out_{at}", x.space, out.shape, x.dtype)))
        if ends:
            self._marked(nothing, "the backward of one of its operations")
            starts, seeds = zip(*ends, strict=True)
            leaves = [leaf for leaf, *_ in self.leaves]
            grads = torch.autograd.grad(starts, leaves, seeds, allow_unused=True)
            for grad, (_, result, ids) in zip(grads, self.leaves, strict=True):
                if grad is not None:
                    self._write(result, grad, *ids)
        return self.written

    def _write(self, result: _Result, *tensors: Tensor) -> None:
        self.results.append(result)
        self.written += tensors

    def _marked(self, like: Tensor, build: Callable[..., Term] | str, *operands: Tensor) -> Tensor:
        self.builders.append(build)
        return _mark(like.detach(), [x.detach() for x in operands], len(self.builders) - 1)

    def _sample(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        make = torch.ones if dtype.is_floating_point else torch.zeros
        return make(shape, dtype=dtype, device=self.device)

    def _load(self, name: str, space: Space, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        like = self._sample(shape, dtype)
        return self._marked(like, partial(terms.load, name, like.numel(), kind_of(dtype), space))

    def _learned(self, leaf: Tensor, x: Expression, result: _Result, *ids: Tensor) -> Tensor:
        if x.requires_grad:
            result = result._replace(name=f"grad_{len(self.leaves)}", input=self.inputs.index(x))
            self.leaves.append((leaf.requires_grad_(), result, ids))
        return leaf

    def _input(self, x: Expression, space: Space) -> Tensor:
        """For an operation in `space`. A weight's gradient is a sum over the rows of that."""
        if (x, space) not in self.loaded:
            assert x.reads is not None
            is_whole = x.reads == "whole"
            shape = x.row_shape if is_whole else (1, *x.row_shape)
            leaf = self._load(f"input_{self.inputs.index(x)}", x.reads, shape, x.dtype)
            leaf = self._learned(leaf, x, _Result("", space if is_whole else x.reads, is_whole))
            self.loaded[x, space] = leaf.movedim(0, x.axis) if x.axis else leaf
        return self.loaded[x, space]

    def _value(self, x: Expression, space: Space) -> _Value:
        return self.values[x] if x.run else _Value(self._input(x, space))

    def _settled(self, x: Expression, space: Space) -> Any:
        """The value of `x`, with any division that `_with_divisor` has put off."""
        tensor, divisor = self._value(x, space)
        return tensor if divisor is None else tensor / self._lift(divisor)

    # Between an edge and its target.

    def _lift(self, x: Tensor) -> Tensor:
        return LinearMap.apply(x, lambda x: self._marked(x, terms.lift, x), self._sum)

    def _reduce(self, how: str, x: Tensor) -> Tensor:
        return self._marked(x, lambda term: terms.reduce(how, term, "targets"), x)

    def _sum(self, x: Tensor) -> Tensor:
        return LinearMap.apply(x, partial(self._reduce, "sum"), self._lift)

    def _max(self, x: Tensor) -> Tensor:
        given, out = x.detach(), self._reduce("max", x)

        def adjoint(grad: Tensor) -> Tensor:
            """Ties share it. In torch, the zero that a result starts from counts as one."""
            ties = (given == self._lift(out)).to(grad.dtype)
            return ties * self._lift(grad / (self._sum(ties) + (out == 0)))

        return LinearMap.apply(x, lambda _: out.clone(), adjoint)

    def _evaluate(self, x: Expression) -> _Value:
        assert x.run is not None
        if (deferred := self._with_divisor(x)) is not None:
            return deferred
        if x.kind == "lookup":
            return _Value(self._lookup(x))
        space: Space = x.operands[0].space if x.takes_block else x.space
        operands = [self._settled(y, space) for y in x.operands]
        if not x.takes_block:
            return _Value(x.run(1, *operands))
        if x.kind == "reduction" or (x.kind != "lift" and kind_of(x.dtype) != "real"):
            raise Uncovered(f"the aggregation '{x.name}' of {x.dtype}")
        steps: dict[str, Any] = {"lift": self._lift, "sum": self._sum, "max": self._max}
        steps["min"] = lambda y: 0 - self._max(-y)
        steps["dropout"] = partial(self._dropout, x)
        return _Value(steps[x.kind](*operands))

    def _with_divisor(self, x: Expression) -> _Value | None:
        """A softmax divides after the sum of its messages. That saves a loop in each direction."""
        if _is_softmax(x):
            powers, total = x.operands[0], x.operands[1].operands[0]
            return _Value(self._settled(powers, "edges"), self._settled(total, "targets"))
        given = [self.values.get(y, _Value(None)) for y in x.operands]
        places = [at for at, value in enumerate(given) if value.divisor is not None]
        if len(places) != 1 or x.run is None:
            return None
        tensor, divisor = given[places[0]]
        assert divisor is not None
        if x.kind == "sum":
            return _Value(self._sum(tensor) / divisor)
        if x.kind == "reshape":
            return _Value(x.run(1, tensor), x.run(1, divisor))
        if x.kind == "dropout":
            return _Value(self._dropout(x, tensor), divisor)
        if x.kind != "mul" or not (len(given) == 2 or x.detail is not None):
            return None
        factors = [
            tensor if at in places else self._settled(y, "edges") for at, y in enumerate(x.operands)
        ]
        out = x.run(1, *factors)
        return _Value(out, divisor.expand_as(out).to(out.dtype))

    def _dropout(self, x: Expression, given: Tensor) -> Tensor:
        at, rate = self.order.index(x), x.detail[0]
        key = terms.load(f"key_{at}", 2, "int", "whole")
        row = terms.load(f"ids_of_{x.space}", 1, "int", x.space)
        operands = [row, terms.pick([key], [0]), terms.pick([key], [1])]
        factors = terms.term("dropout", x.row_size, "real", operands, (rate, 0, x.row_size))
        return given * self._marked(given, lambda: factors)

    def _lookup(self, x: Expression) -> Tensor:
        """A bad id reads the first row, and is counted."""
        table, index = sorted(x.operands, key=lambda y: y.space != "whole")
        if table.run is not None or table.row_size > LARGEST_TABLE:
            raise Uncovered(f"a lookup in a table of {table.row_size:,} numbers")
        ids, count = self._settled(index, x.space), table.shape[0]
        ids = torch.where(ids < 0, ids + count, ids) if x.detail else ids
        is_bad = (ids < 0) | (ids >= count)
        self._write(_Result(f"bad_ids_{len(self.results)}", x.space, sums=True), is_bad)
        ids, source = ids.masked_fill(is_bad, 0), (f"input_{self.inputs.index(table)}", 0)

        def build(row: Term) -> Term:
            kind: Kind = "real" if x.dtype.is_floating_point else "int"
            return terms.term("load", x.row_size, kind, [row], source)

        rows = self._marked(self._sample(x.shape_for(1), x.dtype), build, ids)
        return self._learned(rows, table, _Result("", x.space, sums=True, table_rows=count), ids)


def _is_softmax(x: Expression) -> bool:
    """Whether it is `w / (sum(w) + eps)` with `w = exp(s - max(...))`, as PyG writes it."""
    if x.kind != "div" or len(x.operands) != 2 or x.operands[1].kind != "lift":
        return False
    powers, total = x.operands[0], x.operands[1].operands[0]
    if powers.name != "exp" or total.kind != "add" or not (total.detail or 0) > 0:
        return False
    (shifted,), (inner,) = powers.operands, total.operands
    peak = shifted.operands[-1] if shifted.kind == "sub" else shifted
    is_shifted = peak.kind == "lift" and peak.operands[0].kind == "max"
    return is_shifted and inner.kind == "sum" and inner.operands == (powers,)
