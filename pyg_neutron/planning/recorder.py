"""Records a training step on meta tensors, which have shapes but no memory and no values.

Every operation becomes a `Record`, with its work and the bytes that are alive when it ends. The
steps describe one process; `cost.py` divides them among ranks.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from .. import _compat
from ..distributed.placement import Placement
from ..engine import ChunkedPropagator
from ..tensor.rules.call import leaves

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.bmm)
TGroup = range | None  # The T group of a pipeline that has the rows, if any.


class PipelineRanks(NamedTuple):
    """The ranks of a P task in a pipeline, and those of the T tasks beside it."""

    before: range
    workers: range
    after: range
    recomputes: bool


class Sparse(NamedTuple):
    """One pass of a P task. Widths count elements."""

    graph: int  # Which of the data's graphs, or -1 for one that the model has made.
    sources: int
    targets: int
    edges: int
    width: int
    itemsize: int
    settings: ChunkedPropagator
    learns: tuple[bool, ...]  # Which inputs need a gradient.
    hops: int = 1
    is_reversed: bool = False  # Whether messages go against the edges.
    is_sum: bool = False  # Whether it is a sum whose edge weights are constant.
    is_weighted: bool = False
    relations: int = 1
    heads: int = 0  # The number of attention heads, or 0 for any other task.
    keys: tuple[int, ...] = ()  # The widths of the sources' and of the targets' keys.
    is_shared: tuple[bool, bool] = (False, False)  # Whether each key is the previous input.
    has_loops: bool = False
    returns_weights: bool = False
    place: PipelineRanks | None = None
    is_kept: bool = False  # Whether it takes a block of columns at a time.
    is_once: bool = False  # Whether later steps reuse its result.
    nonzero: float = 1.0  # The share of its input's rows that are not zero.
    is_backward: bool = False

    @property
    def row_bytes(self) -> int:
        return self.width * self.itemsize

    @property
    def key_bytes(self) -> int:
        """For a node, those of the keys that are inputs of their own."""
        pairs = zip(self.keys, self.is_shared, strict=False)
        return self.itemsize * sum(width for width, is_shared in pairs if not is_shared)


class Record(NamedTuple):
    """One operation of the step: its work, and the memory that is alive when it ends."""

    rows: dict[TGroup, int]  # Bytes alive in tensors whose rows the ranks divide.
    whole: int  # Bytes alive in other tensors.
    divides: bool  # Otherwise every rank does all of this step.
    stage: TGroup
    by_blocks: bool
    flops: float = 0.0
    moved: float = 0.0  # Bytes read and written.
    made: int = 0  # Bytes of new tensors.
    gathered: int = 0  # Bytes that are made whole on every rank.
    handed: tuple[int, range, range] | None = None  # Bytes that pass from one T group to another.
    sparse: Sparse | None = None


def tensors_in(*values: Any) -> list[Tensor]:
    return [x for x in leaves(values) if isinstance(x, Tensor)]


def _is_sample(inputs: list[Tensor]) -> bool:
    """Whether an input has no rows. The executor uses such tensors only to learn shapes."""
    return any(x.dim() > 0 and len(x) == 0 for x in inputs)


class Recorder(_compat.TorchDispatchMode):
    """Makes a `Record` of each operation, and follows which storages are alive.

    A tensor counts as divided if it comes from divided ones and has a row for each node. Rows that
    pass through a pipeline's stage in chunks take memory only if backward saves them.
    """

    def __init__(self, placement: Placement | None, reuses: bool) -> None:
        super().__init__()
        self.placement, self.reuses = placement, reuses  # A budget keeps no result in memory.
        self.dropped: list[weakref.ref[Tensor]] = []
        self.own_code: set[str] = set()  # The layers that run their own message function.
        self.in_message = False
        self.message_work = Counter[str]()  # That of the message in progress, for all edges.
        self.steps = list[Record]()
        self.counts = set[int]()  # The numbers of rows that divided tensors have had.
        self.rows, self.whole = Counter[TGroup](), 0  # The bytes alive now, as in `Record`.
        self.divided: dict[int, bool] = {}  # By the id of each storage that is alive.
        self.constants: list[Tensor] = []  # The data, and what is kept from step to step.
        self.graphs: dict[int, int] = {}
        self.passing: set[int] = set()  # Storages in a pipeline that backward has not saved.
        self.stage: TGroup = None
        self.by_blocks = False

    @contextmanager
    def setting(self, name: str) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, True)
        yield
        setattr(self, name, before)

    def is_divided(self, *values: Any) -> bool:
        return any(self.divided.get(id(x.untyped_storage())) for x in tensors_in(values))

    def hold(self, x: Tensor, divided: bool, counted: bool = True) -> Tensor:
        storage = x.untyped_storage()
        if id(storage) not in self.divided:
            self.divided[id(storage)] = divided
            self.counts.update(x.shape[:1] if divided else ())
            weakref.finalize(storage, self._forget, id(storage)).atexit = False
            if counted and divided and self.stage:
                self.passing.add(id(storage))
            elif counted:
                self._count(storage, divided)
        return x

    def save(self, x: Tensor) -> Tensor:
        if id(storage := x.untyped_storage()) in self.passing:
            self.passing.remove(id(storage))
            self._count(storage, True)
        return x.detach()

    def _count(self, storage: Any, divided: bool) -> None:
        self._add(divided, self.stage, size := storage.nbytes())
        weakref.finalize(storage, self._add, divided, self.stage, -size).atexit = False

    def _add(self, divided: bool, stage: TGroup, size: int) -> None:
        self.rows[stage] += size * divided
        self.whole += size * (not divided)

    def _forget(self, key: int) -> None:
        del self.divided[key]
        self.passing.discard(key)

    def new(self, shape: Any, dtype: torch.dtype, divided: bool) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device="meta")
        return self.hold(x, divided, counted=not self.by_blocks)

    def note(self, divides: bool, **work: Any) -> None:
        state = (dict(self.rows), self.whole, divides, self.stage, self.by_blocks)
        self.steps.append(Record(*state, **work))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        inputs, outputs = tensors_in(args), tensors_in(out)
        has_work = inputs and outputs and outputs[0].is_meta and not func.is_view
        if not has_work or _is_sample(inputs):
            return out
        flops = 2 * out.numel() * args[-1].size(-2) if func.overloadpacket in PRODUCTS else 0
        moved = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in inputs + outputs)
        if self.in_message:
            is_read = func is aten.index_select.default  # Compiled, it moves little else.
            self.message_work.update(flops=flops, moved=moved, read=out.nbytes if is_read else 0)
            return out
        divides = self.is_divided(inputs)
        made = sum(x.nbytes for x in outputs if id(x.untyped_storage()) not in self.divided)
        for x in outputs:
            rows = divides and x.dim() > 0 and len(x) in self.counts
            self.hold(x, rows, counted=not (rows and self.by_blocks))
        self.note(divides, flops=flops, moved=moved, made=made)
        return out

    def task(
        self, shape: Any, run: Callable[[bool], dict[str, Any]], *inputs: Tensor, then: Any = ...
    ) -> Tensor:
        """An operation of ours, which saves nothing. `run(backward)` gives its work.

        Its result belongs to the stage `then`.
        """
        return _Task.apply(self, shape, run, self.stage if then is ... else then, *inputs)

    def recomputed(self, run: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
        """`run(*inputs)` by blocks of rows, in forward and again in backward."""
        return list(_Recomputed.apply(self, run, *inputs))


class _Task(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, shape: Any, run: Any, then: TGroup, *inputs: Tensor
    ) -> Tensor:
        ctx.recorder, ctx.run, ctx.divides = recorder, run, recorder.is_divided(inputs)
        ctx.inputs = [(x.shape, x.dtype, recorder.is_divided(x)) for x in inputs]
        ctx.stage, recorder.stage = recorder.stage, then
        out = recorder.new(shape, inputs[0].dtype, ctx.divides)
        recorder.note(ctx.divides, **run(False))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.recorder.stage = ctx.stage
        needed = zip(ctx.inputs, ctx.needs_input_grad[4:], strict=True)
        grads = [ctx.recorder.new(*kind) if needs else None for kind, needs in needed]
        ctx.recorder.note(ctx.divides, **ctx.run(True))
        return None, None, None, None, *grads


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, run: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.recorder, ctx.run, ctx.stage = recorder, run, recorder.stage
        ctx.save_for_backward(*map(recorder.save, inputs))
        with recorder.setting("by_blocks"):
            outs = run(*inputs)
        return tuple(recorder.new(x.shape, x.dtype, recorder.is_divided(x)) for x in outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        recorder = ctx.recorder
        pairs = list(zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True))
        recorder.stage = ctx.stage
        found = [
            recorder.new(x.shape, x.dtype, recorder.is_divided(x)) if needs else None
            for x, needs in pairs
        ]
        with torch.enable_grad(), recorder.setting("by_blocks"):
            outs = ctx.run(*(x.detach().requires_grad_(needs) for x, needs in pairs))
            ends = [pair for pair in zip(outs, grads, strict=True) if pair[0].requires_grad]
            torch.autograd.backward([out for out, _ in ends], [grad for _, grad in ends])
        return None, None, *found


class Shortcuts(TorchFunctionMode):
    """Operations that differ on a `NodeTensor`, or whose shape depends on values.

    It also stops any operation on the `original` model's tensors. A copy shares the model's
    functions, and a closure among them may hold the model itself.
    """

    def __init__(self, recorder: Recorder, original: Module) -> None:
        super().__init__()
        self.recorder = recorder
        self.originals = set(map(id, (*original.parameters(), *original.buffers())))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(id(x) in self.originals for x in tensors_in(args, kwargs)):
            raise RuntimeError("a function in the model refers to the model itself")
        if func is F.dropout and kwargs["training"] and kwargs["p"] > 0:  # Ours keeps no mask.
            work = {"moved": 2 * args[0].nbytes}
            out = self.recorder.task(args[0].shape, lambda _: work, args[0])
            self.recorder.dropped.append(weakref.ref(out))
            return out
        if func is Tensor.__getitem__ and any(x.dtype == torch.bool for x in tensors_in(args[1])):
            return args[0].clone()  # A mask keeps everything, at most.
        return func(*args, **kwargs)
