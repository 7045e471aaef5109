"""The language of the CPU kernels: Python operators that emit LLVM instructions.

A kernel's Python body runs once, at compile time. Python's own `if` and `for` therefore
specialise and unroll, while `Builder.when` and `Builder.loop` branch at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir

I32, I64, F32, F64 = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
STORED = {
    torch.uint8: ir.IntType(8),
    torch.int32: I32,
    torch.int64: I64,
    torch.bfloat16: ir.IntType(16),
    torch.float32: F32,
    torch.float64: F64,
}


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _vector(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(integer: str, real: str = "", swap: bool = False) -> Callable[[Value, Any], Value]:
    def emit(self: Value, other: Any) -> Value:
        a, b = self.pair(other)[:: -1 if swap else 1]
        if self.is_integer:
            return Value(self.k, getattr(self.k.ir, integer)(a, b))
        return Value(self.k, getattr(self.k.ir, real)(a, b, flags=self.k.flags))

    return emit


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def emit(self: Value, other: Any) -> Value:
        compare = self.k.ir.icmp_signed if self.is_integer else self.k.ir.fcmp_ordered
        return Value(self.k, compare(symbol, *self.pair(other)))

    return emit


class Value:
    """A scalar or a SIMD vector. Scalars and Python numbers broadcast; `>>` is unsigned."""

    def __init__(self, k: Builder, value: ir.Value) -> None:
        self.k, self.ir = k, value
        self.element = _element(value.type)
        self.lanes: int = getattr(value.type, "count", 1)
        self.is_integer = isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __invert__(self) -> Value:
        return Value(self.k, self.k.ir.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("A run-time value cannot steer Python's 'if'; use Builder.when")

    def pair(self, other: Any) -> tuple[ir.Value, ir.Value]:
        other = other if isinstance(other, Value) else self.like(other)
        lanes = max(self.lanes, other.lanes)
        return self.spread(lanes).ir, other.spread(lanes).ir

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.element, lanes), ir.Undefined)
        return Value(self.k, self.k.ir.insert_element(empty, self.ir, I32(0))).pick([0] * lanes)

    def pick(self, lanes: Sequence[int | None]) -> Value:
        """The named lanes of a vector. `None` stands for any."""
        if self.lanes == 1:
            return self.spread(len(lanes))
        if len(lanes) == 1:
            return Value(self.k, self.k.ir.extract_element(self.ir, I32(lanes[0])))
        order = [at % self.lanes if lane is None else lane for at, lane in enumerate(lanes)]
        return self if order == list(range(self.lanes)) else self._shuffle(self, order)

    def blend(self, takes: Sequence[bool], other: Value) -> Value:
        """`where`, for a condition that is known at compile time."""
        return self._shuffle(other, [at + self.lanes * (not own) for at, own in enumerate(takes)])

    def _shuffle(self, other: Value, lanes: list[int]) -> Value:
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return Value(self.k, self.k.ir.shuffle_vector(self.ir, other.ir, mask))

    def call(self, name: str, *others: Any) -> Value:
        """One of LLVM's functions of real numbers."""
        given = [self, *(x if isinstance(x, Value) else self.like(x) for x in others)]
        lanes = max(x.lanes for x in given)
        suffix = f"v{lanes}" * (lanes > 1) + self.element.intrinsic_name
        return self.k.call(f"llvm.{name}.{suffix}", [x.spread(lanes) for x in given])

    def call_for_each_lane(self, name: str) -> Value:
        """A function of the C library."""
        out = self
        for at in range(self.lanes):
            lane = self.k.call(name, [self.pick([at])])
            if self.lanes == 1:
                return lane
            out = Value(self.k, self.k.ir.insert_element(out.ir, lane.ir, I32(at)))
        return out

    def like(self, number: Any) -> Value:
        return self.k.constant(number, self.element)

    def sum(self) -> Value:
        """The sum of the lanes, whose number is a power of two."""
        if self.lanes == 1:
            return self
        lanes = list(range(self.lanes))
        return (self.pick(lanes[: self.lanes // 2]) + self.pick(lanes[self.lanes // 2 :])).sum()

    def to(self, element: ir.Type) -> Value:
        if element == self.element:
            return self
        if isinstance(element, ir.IntType):
            wider = self.is_integer and element.width > self.element.width
            name = "fptosi" if not self.is_integer else "sext" if wider else "trunc"
        else:
            name = "sitofp" if self.is_integer else "fpext" if element == F64 else "fptrunc"
        return Value(self.k, getattr(self.k.ir, name)(self.ir, _vector(element, self.lanes)))

    def bits_as(self, element: ir.Type) -> Value:
        return Value(self.k, self.k.ir.bitcast(self.ir, _vector(element, self.lanes)))

    def where(self, condition: Value, other: Any) -> Value:
        options = self.spread(max(self.lanes, condition.lanes)).pair(other)
        return Value(self.k, self.k.ir.select(condition.ir, *options))

    def min(self, other: Any) -> Value:
        return self.where(self < other, other)

    def max(self, other: Any) -> Value:
        return self.where(self > other, other)


class Variable:
    """A value that changes inside loops. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.k = initial.k
        self.slot = self.k.entry.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.k, self.k.ir.load(self.slot))

    @value.setter
    def value(self, value: Value) -> None:
        self.k.ir.store(value.ir, self.slot)


class Array:
    """A tensor's memory. Loads widen integers to 64 bits and bfloat16 to float32."""

    def __init__(self, k: Builder, address: ir.Value, dtype: torch.dtype, stride: Value) -> None:
        self.k, self.address, self.dtype, self.stride = k, address, dtype, stride
        self.stored = STORED[dtype]
        self.element = F32 if dtype == torch.bfloat16 else self.stored

    def at(self, offset: Value | int) -> Array:
        index = offset.ir if isinstance(offset, Value) else I64(offset)
        address = self.k.ir.gep(self.address, [index], source_etype=self.stored)
        return Array(self.k, address, self.dtype, self.stride)

    def row(self, index: Value) -> Array:
        return self.at(index * self.stride)

    def load(self, offset: Value | int = 0, lanes: int = 1) -> Value:
        address, kind = self.at(offset).address, _vector(self.stored, lanes)
        value = Value(self.k, self.k.ir.load(address, typ=kind, align=self.dtype.itemsize))
        if self.dtype == torch.bfloat16:
            return (value.to(I32) << 16).bits_as(F32)
        return value.to(I64) if value.is_integer else value

    def store(self, offset: Value | int, value: Value) -> None:
        assert self.dtype != torch.bfloat16, "results are stored in the type they are summed in"
        self.k.ir.store(value.to(self.stored).ir, self.at(offset).address, self.dtype.itemsize)

    __getitem__, __setitem__ = load, store

    def prefetch(self, count: int, level: int | None = None) -> None:
        """Asks for every cache line under the next `count` elements. No address can fault.

        By default, several lines go to the second level, as the first waits for few at once.
        """
        level = level or 1 + (count * self.dtype.itemsize > 64)
        signature = ir.FunctionType(ir.VoidType(), [POINTER, I32, I32, I32])
        function = self.k.ir.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        offsets = list(range(0, count, 64 // self.dtype.itemsize))
        if count * self.dtype.itemsize % 64:
            offsets.append(count - 1)
        for offset in offsets:
            self.k.ir.call(function, [self.at(offset).address, I32(0), I32(4 - level), I32(1)])


class Builder:
    """The body of one kernel."""

    def __init__(self, function: ir.Function) -> None:
        self.entry = ir.IRBuilder(function.append_basic_block())
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.entry.position_before(self.entry.branch(self.ir.block))
        # This allows fused multiply-adds and nothing else: NaN and inf keep their meaning.
        self.flags = ["contract"]

    def call(self, name: str, arguments: Sequence[Value]) -> Value:
        """A function whose result has the type of its arguments."""
        module, given = self.ir.module, [x.ir for x in arguments]
        signature = ir.FunctionType(given[0].type, [x.type for x in given])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.ir.call(function, given))

    def constant(self, value: Any, element: ir.Type) -> Value:
        """A scalar, or a vector from a list."""
        if isinstance(value, list):
            if len(value) > 1:
                return Value(self, ir.Constant(ir.VectorType(element, len(value)), value))
            value = value[0]
        return Value(self, ir.Constant(element, value))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.ir.if_then(condition.ir):
            yield

    @contextmanager
    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        step: int = 1,
        until: Callable[[], Value] | None = None,
    ) -> Iterator[Value]:
        counter = Variable(start if isinstance(start, Value) else self.constant(start, I64))
        head, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(head)
        self.ir.position_at_end(head)
        index = counter.value
        goes_on = index < stop if until is None else (index < stop) & ~until()
        self.ir.cbranch(goes_on.ir, body, after)
        self.ir.position_at_end(body)
        yield index
        counter.value = index + step
        self.ir.branch(head)
        self.ir.position_at_end(after)
