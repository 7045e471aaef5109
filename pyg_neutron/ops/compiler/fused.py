"""`Fused`: a compiled message. Forward is a pass by target, and backward one by each end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ... import kernels
from ...kernels import memory, terms
from ...kernels.passes import Pass, Rows, Write
from ...kernels.terms import Term, Uncovered
from ..blocks import EdgesByTarget
from ..expressions import Expression, in_order, rebuilt
from .rounding import refuse_rounding
from .slicing import Columns, Dependent, sliced
from .tracing import Traced, traced

LONGEST = 200_000  # Numbers that a pass computes for one edge. Beyond it, compiling takes too long.
VARIANTS = 8  # A message whose Python numbers keep changing is compiled so many times.

_compiled: dict[Hashable, Fused | str] = {}
_variants: Counter[Hashable] = Counter()


def compiled(outputs: Sequence[Expression], device: torch.device, owner: int) -> Fused | str:
    """The compiled form of the outputs, or else a text that says why they have none.

    Kernels are cached by their expressions. The layer's own code has just run, so those hold every
    number and branch that it read. `owner` tells layers apart, since each may compile `VARIANTS`
    sets of numbers.
    """
    order = in_order(outputs)
    places = {x: at for at, x in enumerate(order)}
    steps = tuple(
        (x.kind, x.name, x.space, x.reads, x.axis, x.row_shape, x.dtype, x.requires_grad)
        for x in order
    )
    wiring = tuple(tuple(places[y] for y in x.operands) for x in order)
    form = (steps, wiring, tuple(places[x] for x in outputs), device)
    key = (form, tuple(x.key for x in order))
    if key not in _compiled:
        if unknown := [x.name for x in order if x.key is None]:
            return f"'{unknown[0]}' is not compiled"
        if _variants[form, owner] == VARIANTS:
            return "its Python numbers keep changing. Pass them as tensors"
        _variants[form, owner] += 1
        # The tracer leaves cycles, which must not hold the inputs until they are collected.
        bare = rebuilt(outputs, known={x: replace(x, tensor=None) for x in order if x.run is None})
        # A new thread has none of the caller's modes: no_grad, autocast, checkpoints and so on.
        with ThreadPoolExecutor(1) as thread:
            _compiled[key] = thread.submit(_compile, bare, device).result()
    found = _compiled[key]
    keys = {f"key_{at}": x.detail[1] for at, x in enumerate(order) if x.kind == "dropout"}
    return replace(found, keys=keys) if keys and isinstance(found, Fused) else found


def _compile(outputs: Sequence[Expression], device: torch.device) -> Fused | str:
    order = in_order(outputs)
    real = torch.float64 if any(x.dtype == torch.float64 for x in order) else torch.float32
    try:
        refuse_rounding(order, real)
        return Fused(Kernels(traced(order, outputs, device), real), {})
    except Uncovered as error:
        return f"{error} is not compiled"
    except (RuntimeError, NotImplementedError, AssertionError, TypeError, ValueError) as error:
        return f"torch cannot trace it ({error!r:.80})"


class Kernels:
    """The passes of a trace, or of one block of its columns."""

    def __init__(self, whole: Traced, real: torch.dtype, columns: Columns | None = None) -> None:
        self.whole, self.real = whole, real
        self.forward, self.backward, self.saved = _in_passes(
            whole if columns is None else sliced(whole, columns)
        )
        self.block = cache(self._block)

    def _block(self, columns: Columns) -> Kernels | None:
        try:
            return Kernels(self.whole, self.real, columns)
        except (Dependent, Uncovered, RecursionError):
            return None


def _in_passes(found: Traced) -> tuple[list[Pass], list[Pass], list[str]]:
    """The passes of forward and of backward, and the names of what forward saves for backward."""
    by_source = [
        x._replace(term=terms.reduce("sum", x.term, "sources"))
        for _, x in found.gradients
        if x.space == "sources"
    ]
    by_target = [x for _, x in found.gradients if x.space != "sources"]

    # Backward loads the reductions of forward, and computes all else again.
    reductions = [x for x in Pass("targets", found.results, {}).terms if x.op == "reduce"]
    stored = {x: f"saved_{at}" for at, x in enumerate(reductions)}

    # What the pass by source reads of a target, the pass by target leaves for it.
    reached = in_order([x.term for x in by_source], lambda x: x.op == "lift")
    lifted = [x.operands[0] for x in reached if x.op == "lift" and x.space == "targets"]
    parts = in_order(lifted, lambda x: x.kind == "real")  # Masks and ids are made again from these.
    parts = [x for x in parts if x.kind == "real" and x.space == "targets" and x.op != "load"]
    passed = {x: f"passed_{at}" for at, x in enumerate(parts) if x not in stored}
    backward = [
        Pass("targets", [*by_target, *_writes_of(passed)], stored),
        Pass("sources", by_source, stored | passed),
    ]

    read = {name for steps in backward for name in steps.reads}
    saved = {x: name for x, name in stored.items() if name in read}
    forward = Pass("targets", [*found.results, *_writes_of(saved)], {})
    if max(sum(x.size for x in steps.terms) for steps in (forward, *backward)) > LONGEST:
        raise Uncovered("so long a computation for each edge")
    return [forward] * bool(forward.writes), [x for x in backward if x.writes], [*saved.values()]


def _writes_of(names: dict[Term, str]) -> list[Write]:
    return [Write(name, x, "targets") for x, name in names.items()]


@dataclass(frozen=True)
class Fused:
    """A compiled message. It takes the expressions' inputs in order, with their rows first."""

    code: Kernels
    keys: dict[str, tuple[int, int]]  # Those of this call's dropout.

    def sliced(self, columns: Columns) -> Fused | None:
        """For flat tensors with these columns, or `None` if they depend on others."""
        block = self.code.block(columns)
        return None if block is None else Fused(block, self.keys)

    def forward(
        self, graph: EdgesByTarget, inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]] | None:
        """The flat outputs and what backward needs, or `None` if the device has no compiler."""
        tensors = self._named(graph, inputs)
        if not self._run(self.code.forward, graph, tensors):
            return None
        if any(x.item() for name, x in tensors.items() if name.startswith("bad_ids")):
            raise IndexError("An id is beyond its table")
        nothing = graph.rowptr.new_empty(len(graph.rowptr) - 1, 0)  # A block may lack an output.
        names = [x.name for x in self.code.whole.results if x.name.startswith("out")]
        outs = [tensors.get(name, nothing) for name in names]
        return outs, [tensors[name] for name in self.code.saved]

    def backward(
        self,
        graph: EdgesByTarget,
        inputs: Sequence[Tensor],
        saved: Sequence[Tensor],
        grads: Sequence[Tensor | None],
    ) -> dict[int, Tensor] | None:
        """The unrounded gradient of each input that has one, or `None` if blocks must find them."""
        tensors = self._named(graph, inputs) | dict(zip(self.code.saved, saved, strict=True))
        tensors |= {f"grad_out_{at}": x for at, x in enumerate(grads) if x is not None}
        needed = {
            name for steps in self.code.backward for name in steps.reads if "grad_out" in name
        }
        is_plain = all(x is None or memory.is_plain(x) for x in grads)
        if not is_plain or not needed <= tensors.keys():  # The loss may ignore an output.
            return None
        counts = (len(inputs[at]) for at, x in self.code.whole.gradients if x.space == "sources")
        if not self._run(self.code.backward, graph, tensors, next(counts, 0)):
            return None
        found: dict[int, Tensor] = {}
        for at, write in self.code.whole.gradients:
            x = inputs[at]
            part = tensors[write.name].view(x.shape) if self.code.backward else torch.zeros_like(x)
            found[at] = found[at] + part if at in found else part
        return found

    def _named(self, graph: EdgesByTarget, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        found = {f"input_{at}": x for at, x in enumerate(inputs)}
        for name, key in self.keys.items():
            found[name] = torch.tensor(key, device="cpu").to(graph.rowptr.device, non_blocking=True)
        if self.keys:
            found["ids_of_targets"], found["ids_of_edges"] = graph.target_ids, graph.ids_of_rows()
        return found

    def _run(
        self, passes: list[Pass], graph: EdgesByTarget, tensors: dict[str, Tensor], sources: int = 0
    ) -> bool:
        for steps in passes:
            edges = Rows(graph.rowptr, graph.sources, graph.rows)
            if steps.end == "sources":
                edges = graph.by_source(sources, steps.takes_positions)
            if not kernels.run_pass(steps, edges, tensors, self.code.real):
                return False
        return True
