"""Compiles a kernel for its argument types, and runs it over ranges of rows on threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from torch import Tensor

from .language import F64, I64, POINTER, Array, Builder, Value, Variable
from .objects import object_code
from .threads import Team, add_entry

# Waking a thread costs about as much as this many elements of work.
MIN_TASK = 1 << 19
_compiling = threading.Lock()


@cache
def _features() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every platform.
        return llvm.FeatureMap()


@cache
def is_zen() -> bool:
    """AMD's processors, whose caches and whose speed under MKL differ from Intel's."""
    return str(llvm.get_host_cpu_name()).startswith("znver")


@cache
def vector_bytes() -> int:
    return 64 if _features().get("avx512f") else 32 if _features().get("avx") else 16


def _machine_code(module: ir.Module) -> Any:
    features, source = _features().flatten(), str(module)
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)

    def build() -> bytes:  # A change to these steps needs a new `objects.VERSION`.
        parsed = llvm.parse_assembly(source)
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        parsed.verify()
        # The kernels are vectorised and unrolled as written, so level 1 is all they need.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(parsed, passes)
        return machine.emit_object(parsed)

    code = object_code(f"{llvm.llvm_version_info} {triple} {cpu} {features} {source}", build)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def num_tasks(work: int) -> int:
    """How many ranges to cut `work` elements into. Spare ones even out slow threads."""
    threads = torch.get_num_threads()
    return 1 if threads == 1 else max(1, min(8 * threads, work // MIN_TASK))


def even_bounds(count: int, work: int) -> list[int]:
    tasks = num_tasks(work)
    return [count * task // tasks for task in range(tasks + 1)]


class Kernel:
    """Decorates `body(k, start, stop, *arguments, **constants)`.

    Call the result as `kernel(bounds, *arguments, **constants)`: the body runs once for each
    pair of neighbouring bounds. Tensors arrive as `Array`, numbers as `Value`, and `None` as it
    is. Each new combination of argument types and constants is compiled once, and kept on disk.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        self.compiled: dict[Any, Team] = {}

    def __call__(self, bounds: Sequence[int], *arguments: Any, **constants: Any) -> None:
        kinds, values = [], []
        for argument in arguments:
            kinds.append(argument.dtype if isinstance(argument, Tensor) else type(argument))
            if isinstance(argument, Tensor):
                assert argument.is_cpu and has_dense_rows(argument)
                values += [argument.data_ptr(), argument.stride(0)]
            elif argument is not None:
                values.append(argument)
        key = (tuple(kinds), tuple(constants.items()))
        if key not in self.compiled:
            with _compiling:
                if key not in self.compiled:
                    self.compiled[key] = self._compile(kinds, constants)
        self.compiled[key].run(values, bounds)

    def _compile(self, kinds: list[Any], constants: dict[str, Any]) -> Team:
        kinds = [int, int, *kinds]
        scalars = {int: [I64], float: [F64], type(None): []}
        types = [t for kind in kinds for t in scalars.get(kind, [POINTER, I64])]
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), "kernel")
        k, slots = Builder(function), iter(function.args)

        def argument(kind: Any) -> Array | Value | None:
            if isinstance(kind, torch.dtype):
                return Array(k, next(slots), kind, Value(k, next(slots)))
            return Value(k, next(slots)) if scalars[kind] else None

        self.body(k, *map(argument, kinds), **constants)
        k.ir.ret_void()
        add_entry(function)
        return Team(_machine_code(module), types[2:])


def has_dense_rows(x: Tensor) -> bool:
    """Kernels take any distance between the rows of a matrix, but none within a row."""
    return x.is_contiguous() or x.size(-1) == 1 or x.stride(-1) == 1


def readable(x: Tensor) -> Tensor:
    """`x` in a form that kernels load. Not every CPU converts float16, so torch does."""
    x = x.float() if x.dtype == torch.float16 else x
    return x if has_dense_rows(x) else x.contiguous()


class Vectors:
    """Covers `width` elements with whole vectors. The last may overlap the one before it."""

    def __init__(self, k: Builder, width: int, element: ir.Type) -> None:
        self.k, self.width, self.element = k, width, element
        native = vector_bytes() // (8 if element == F64 else 4)
        self.lanes = min(native, 1 << width.bit_length() - 1)
        self.offsets = [min(at, width - self.lanes) for at in range(0, width, self.lanes)]

    def fill(self, value: float) -> list[Value]:
        return [self.k.constant([value] * self.lanes, self.element) for _ in self.offsets]

    def variables(self, value: float) -> list[Variable]:
        return [Variable(vector) for vector in self.fill(value)]

    def load(self, row: Array) -> list[Value]:
        return [row.load(offset, self.lanes) for offset in self.offsets]

    def store(self, row: Array, vectors: Sequence[Value]) -> None:
        for offset, vector in zip(self.offsets, vectors, strict=True):
            row.store(offset, vector)

    def dot(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        """Counts the overlap once."""
        *whole, total = (a * b for a, b in zip(left, right, strict=True))
        if overlap := -self.width % self.lanes:
            total = total.where(self.k.constant(list(range(self.lanes)), I64) >= overlap, 0.0)
        for vector in whole:
            total = total + vector
        return total.sum()
