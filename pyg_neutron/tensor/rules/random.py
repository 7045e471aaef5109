"""Rules for random operations. Values come from one key and their position in the whole tensor."""

from __future__ import annotations

import math
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from ... import kernels
from ...distributed.group import Group
from ...distributed.layout import Layout
from ...kernels import scattered
from ...kernels.counter import Key, draw_key
from ...kernels.dense import linear_map
from ...storage.streamed import streams
from ..node_tensor import NodeTensor
from .call import Call, rule

_compared: weakref.WeakSet[Group] = weakref.WeakSet()


def start_of(rows: Layout, x: Tensor, row: int) -> int | Tensor:
    """Where `x`, the rows from slot `row` on, lies in the whole tensor.

    That is its first position or, if its rows are no range there, the ids of its rows.
    """
    if isinstance(own := rows.index(x.device), Tensor):
        return own[row - rows.own.start :][: len(x)]
    if rows.ids is not None:
        return rows.ids[row : row + len(x)].to(x.device)
    return row * math.prod(x.shape[1:])


def _compare_generators(group: Group) -> None:
    """Before a group's first random operation. It draws nothing from the user's generator."""
    if group.size == 1 or group in _compared:
        return
    _compared.add(group)
    source = torch.default_generator.clone_state()
    found = group.share(int(torch.randint(1 << 62, (), generator=source, device="cpu")))
    if any(other != found[0] for other in found):
        warnings.warn(
            "The ranks' random generators differ, so results will depend on the number of ranks. "
            "Call torch.manual_seed with the same seed on every rank",
            stacklevel=2,
        )


def key_for(group: Group) -> Key:
    """The key of a random operation that all ranks of the group run."""
    _compare_generators(group)
    return draw_key()


def shared_key(group: Group) -> Key:
    """Rank 0's key, for values that several ranks must draw alike even if their seeds differ."""
    return Key(*group.share(*key_for(group))[0])


def dropout_from(x: Tensor, p: float, key: Key, start: int | Tensor) -> Tensor:
    """Differentiable dropout that saves only its key: it is its own adjoint."""
    run: Any = scattered.dropout if isinstance(start, Tensor) else kernels.dropout
    return linear_map(x, lambda x: run(x, p, key, start), lambda g: dropout_from(g, p, key, start))


def _is_on_edges(x: Any) -> bool:
    """Tensors on edges are plain unless the edges are divided, so torch draws for them."""
    return isinstance(x, NodeTensor) and bool(x._rows.ends)


def _drawn_by_torch(call: Call) -> Tensor:
    """This rank's rows of what the call gives for a whole tensor of ones. No row travels."""
    x = call.input
    _compare_generators(x._rows.group)
    ones = torch.ones(x.shape, dtype=x.dtype, device=x.device)
    drawn = call.mapped(lambda _: ones).run()
    return NodeTensor(drawn[x._rows.index(drawn.device)].clone(), x._rows)


@rule("dropout")
def _dropout(call: Call) -> Any:
    x, p = call.input, float(call.get(1, "p"))
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not call.get(2, "training train"):
        return x
    if x._stored.dtype not in kernels.FLOATS:
        return NotImplemented
    if _is_on_edges(x):
        return x.mul_(_drawn_by_torch(call)) if call.in_place else x * _drawn_by_torch(call)
    own, rows, key = x._local, x._rows, key_for(x._rows.group)

    def drop(block: Tensor, row: int) -> Tensor:
        return dropout_from(block, p, key, start_of(rows, block, rows.own.start + row))

    own = own.mapped(drop) if streams(own) and not own.requires_grad else drop(own, 0)
    out = NodeTensor(own, rows, call.history())
    out._dropped = True
    return x.copy_(out) if call.in_place else out


def _unit(x: NodeTensor, dtype: torch.dtype, normal: bool) -> Tensor:
    """Uniform values in [0, 1) that `dtype` holds exactly, or standard normal ones."""
    start = start_of(x._rows, x._local, x._rows.own.start)
    draw: Any = scattered.random_bits if isinstance(start, Tensor) else kernels.random_bits
    bits = draw(x._local, key_for(x._rows.group), start)
    if normal:
        return torch.special.ndtri(bits.double().add_(2**31 + 0.5).div_(2**32))
    digits = min(31, 1 - round(math.log2(torch.finfo(dtype).eps)))
    return (bits & (2**digits - 1)).to(dtype).div_(2**digits)


@rule("rand_like randn_like")
def _random_like(call: Call) -> Any:
    x, options = call.input, call.kwargs
    dtype = options.get("dtype") or x.dtype
    if dtype not in kernels.FLOATS or options.get("generator") is not None or _is_on_edges(x):
        return NotImplemented
    values = _unit(x, dtype, normal=call.name == "randn_like").to(options.get("device"), dtype)
    return NodeTensor(values.requires_grad_(options.get("requires_grad", False)), x._rows)


@rule("uniform_ normal_")
def _fill(call: Call) -> Any:
    x, normal = call.input, call.name == "normal_"
    if x.dtype not in kernels.FLOATS or call.kwargs.get("generator") is not None or _is_on_edges(x):
        return NotImplemented
    first, second = call.get(1, "mean from a", 0.0), call.get(2, "std to b", 1.0)
    if second < (0 if normal else first):
        return NotImplemented  # torch words the error.
    values = _unit(x, x.dtype, normal).mul_(second if normal else second - first).add_(first)
    return x.copy_(NodeTensor(values, x._rows))


@rule("bernoulli")
def _bernoulli(call: Call) -> Any:
    x = call.input
    p = call.get(1, "p", 0.5 if call.in_place else x)
    if not isinstance(x, NodeTensor) or call.kwargs.get("generator") is not None or _is_on_edges(x):
        return NotImplemented
    if not bool(torch.as_tensor((p >= 0) & (p <= 1)).all()):
        raise ValueError("bernoulli needs probabilities between 0 and 1")
    drawn = NodeTensor(_unit(x, torch.float64, normal=False), x._rows) < p
    return x.copy_(drawn) if call.in_place else drawn.to(x.dtype)
