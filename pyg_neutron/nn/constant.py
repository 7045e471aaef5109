"""The first layer: it propagates its input, which needs no gradient, and only when that changes.

The order of the two tasks follows from the call alone, and a kept result is the one that would be
computed again. So no bit depends on what ran before.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.agreement import Agreement
from ..graph import Operator, Topology
from ..kernels import copy_rows, memory
from ..kernels.digest import digest
from ..tensor import NodeTensor, rows_of

SMALL = 4 << 20  # Bytes of input below which there is nothing to gain.
# The other order propagates the output's width twice, forward and backward. So this one loses at
# most a quarter where the input changes at every step, and nothing where that is known.
WIDER = 2.5
COLUMNS = 32  # For each rank at a time, which bounds the buffers of the exchange.


class _Kept(NamedTuple):
    sources: list[weakref.ref[Any]]  # The input and the operator. The result dies with either.
    state: Any
    result: list[Tensor]


# Each layer's last input. It is not in the module, so it is neither copied nor saved.
_kept = WeakIdKeyDictionary()


def is_constant(layer: Any, x: Tensor, topology: Topology) -> bool:
    """Whether `layer` is training on an `x` whose propagation it may keep."""
    if not (layer.propagator.reuse and torch.is_grad_enabled()) or x.requires_grad:
        return False
    return (
        x.numel() * x.itemsize >= SMALL
        and x.layout == torch.strided
        and topology.budget is None
        and (x._rows.budget is None if isinstance(x, NodeTensor) else memory.is_plain(x))
    )


def goes_first(layer: Any, x: Tensor, topology: Topology, lin: Any) -> bool:
    """Whether `layer` propagates `x` before its map `lin`, even if `x` is the wider side."""
    return (
        is_constant(layer, x, topology)
        and lin.weight.requires_grad
        and x.size(1) <= (2 if getattr(x, "_dropped", False) else WIDER) * lin.weight.size(0)
    )


def propagated(
    layer: Any, x: Tensor, operator: Operator, run: Callable[[Tensor], Tensor], settings: Any
) -> Tensor:
    """`run(x)`, which applies a constant `operator` with these `settings`. Do not write to it."""
    (rows, local), sources = rows_of(x), (x, operator.identity)
    last = _kept.pop(layer, None)
    # An input that is new at every step is not worth a fingerprint.
    lasts = last is None or all(ref() is a for ref, a in zip(last.sources, sources, strict=True))
    # All values are hashed, because torch does not count edits through `.data` or NumPy.
    history = x._history if isinstance(x, NodeTensor) else None
    state = (digest(local), history, rows, layer.propagator, settings) if lasts else None
    result = list(last.result) if lasts and last is not None and last.state == state else []
    if last is not None:
        last.result.clear()
    with Agreement(rows.group, type(layer).__name__) as agreement:
        agreement.require(x._facts("'x'") if isinstance(x, NodeTensor) else {})
        agreement.compare(bool(result))
    if not (result and agreement.alike):
        result.clear()
        result.append(run(x) if rows.group.size == 1 else _in_blocks(run, x, rows.group.size))
    out, kept = result[0], result if lasts else []
    _kept[layer] = _Kept([weakref.ref(a, lambda _: kept.clear()) for a in sources], state, kept)
    return out


def _in_blocks(run: Callable[[Tensor], Tensor], x: Tensor, ranks: int) -> Tensor:
    out, width = None, x.size(1)
    for start in range(0, width, COLUMNS * ranks):
        columns = slice(start, start + COLUMNS * ranks)
        rows, block = rows_of(run(x[:, columns]))
        out = memory.empty((len(block), width), block) if out is None else out
        copy_rows(block, out[:, columns])
    assert out is not None and isinstance(x, NodeTensor)
    return NodeTensor(out, rows, x._history)
