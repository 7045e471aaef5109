"""Differentiable collectives, each beside its adjoint.

Gradients are those of the mean of the ranks' losses. A *divided* tensor (rows, columns or
partial sums) holds its part of that gradient. A *whole* tensor, of which each rank has a copy,
holds a gradient whose mean over the ranks is the true one. So backward averages where forward
went from divided to whole, and sums where it went from whole to divided.

Below, `n` is this rank's number of rows, and `N` that of all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from ..kernels import memory
from ..kernels.dense import Map, linear_map
from ..kernels.matrix import sum_dtype
from ..kernels.spans import span
from ..storage.selection import rows_at
from .backward import same_backward
from .group import Group
from .layout import Layout


def exchange(x: Tensor, group: Group, run: Map, adjoint: Map, sums: bool = False) -> Tensor:
    """`run(x)`, with `adjoint` as its backward, for an adjoint that communicates.

    The ranks first check that they are in the same backward. `sums` says that the adjoint is an
    all-reduce: a small one travels inside a handshake, and so makes that check itself.
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        with span("exchange"):
            return run(x)
    check = same_backward(group, shakes_hands=sums and group.rides_on_handshake(x))

    def checked(grad: Tensor) -> Tensor:
        check()
        return adjoint(grad)

    with span("exchange"):
        return linear_map(x, run, checked)


def _summed(x: Tensor, group: Group) -> Tensor:
    dtype = sum_dtype(x.dtype) if x.is_floating_point() else x.dtype
    return group.all_reduce(x.to(dtype, copy=True, memory_format=torch.contiguous_format))


def sum_ranks(x: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' partial sums, on every rank: an all-reduce."""
    if group.size == 1:
        return x

    def run(x: Tensor) -> Tensor:
        return _summed(x, group).to(x.dtype)

    return exchange(x, group, run, lambda grad: _mean_ranks(grad, group), sums=True)


def _mean_ranks(x: Tensor, group: Group) -> Tensor:
    def run(x: Tensor) -> Tensor:
        return _summed(x, group).div_(group.size).to(x.dtype)

    return exchange(x, group, run, lambda grad: sum_ranks(grad, group), sums=True)


def replicate(x: Tensor, group: Group) -> Tensor:
    """Lets a whole tensor enter work on divided ones. Only its backward communicates."""
    if group.size == 1 or not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return exchange(x, group, Tensor.detach, lambda grad: sum_ranks(grad, group), sums=True)


def together(run: Map, tensors: Sequence[Tensor]) -> list[Tensor]:
    """An elementwise collective on each tensor, as one call if their types allow."""
    if len(tensors) < 2 or len({(x.dtype, x.device, x.layout) for x in tensors}) > 1:
        return [run(x) for x in tensors]
    parts = run(torch.cat([x.reshape(-1) for x in tensors])).split([x.numel() for x in tensors])
    return [part.view(x.shape) for x, part in zip(tensors, parts, strict=True)]


def release(x: Tensor, group: Group) -> Tensor:
    """Hands a divided tensor to code in which each rank computes a loss of its own."""
    if group.size == 1 or not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return linear_map(x, lambda x: x.view_as(x), lambda grad: _claim(grad, group))


def _claim(x: Tensor, group: Group) -> Tensor:
    """The adjoint of `release`. It divides by the number of ranks, whose losses are averaged."""
    return linear_map(x, lambda x: x / group.size, lambda grad: release(grad, group))


def _kind_of_rows(x: Tensor) -> tuple[object, ...]:
    return tuple(x.shape[1:]), x.dtype, x.device.type


def _gathered(x: Tensor, rows: Layout) -> Tensor:
    out = memory.empty((rows.total, *x.shape[1:]), x)
    out[rows.own] = x
    with rows.group.ledger.exchange("a gather", rows.counts, *_kind_of_rows(x)):
        for rank in range(rows.group.size):
            rows.group.broadcast(out[rows.of(rank)], rank)
    slots = slots_of_ids(rows, x.device)
    return out if slots is None else out.index_select(0, slots)


def _copies(x: Tensor, rows: Layout) -> Tensor:
    """From each rank's whole `[N, ...]`, the rows that this rank owns, as `[ranks, n, ...]`."""
    size = rows.group.size
    x = x if rows.positions is None else x.index_select(0, ids_of_slots(rows, x.device))
    copies = _send_rows(x, rows.group, [rows.count] * size, rows.counts, ("copies", rows.counts))
    return copies.view(size, rows.count, *x.shape[1:])


def gather(x: Tensor, rows: Layout) -> Tensor:
    """All-gathers this rank's `[n, ...]` into the whole `[N, ...]`."""
    if rows.group.size == 1:
        return x
    return exchange(
        x, rows.group, lambda x: _gathered(x, rows), lambda grad: scatter_mean(grad, rows)
    )


def scatter_mean(x: Tensor, rows: Layout) -> Tensor:
    """The whole `[N, ...]` to this rank's rows of its mean over the ranks."""
    if rows.group.size == 1:
        return x
    return exchange(
        x, rows.group, lambda x: _copies(x, rows).mean(0), lambda grad: gather(grad, rows)
    )


def _among(rows: Layout, ranks: range) -> tuple[list[int], Sequence[int]]:
    """How many rows go to and come from each rank, if each of `ranks` is to get all rows."""
    size, takes = rows.group.size, rows.group.rank in ranks
    return [rows.count * (r in ranks) for r in range(size)], rows.counts if takes else [0] * size


def share(x: Tensor, rows: Layout, ranks: range | None = None) -> Tensor:
    """`[n, ...]` to `[N, ...]`, for work that stays divided: `replicate` after `gather`.

    Given `ranks`, the others get no rows.
    """
    if ranks is not None and len(ranks) < rows.group.size:
        leaving, arriving = _among(rows, ranks)
        sizes = ("to some", rows.counts, ranks)
        return send_rows(torch.cat([x] * len(ranks)), rows.group, arriving, leaving, sizes)
    return exchange(
        x, rows.group, lambda x: _gathered(x, rows), lambda grad: scatter_sum(grad, rows)
    )


def scatter_sum(x: Tensor, rows: Layout, ranks: range | None = None) -> Tensor:
    """Partial sums `[N, ...]`, from all ranks or from `ranks`, to this rank's rows of their sum."""
    if ranks is not None and len(ranks) < rows.group.size:
        copies = send_rows(x, rows.group, *_among(rows, ranks), ("from some", rows.counts, ranks))
        return copies.view(len(ranks), rows.count, *x.shape[1:]).sum(0)
    return exchange(
        x, rows.group, lambda x: _copies(x, rows).sum(0), lambda grad: share(grad, rows)
    )


def shard(x: Tensor, rows: Layout) -> Tensor:
    """A whole `[N, ...]` that is equal on all ranks to `[n, ...]`. Only backward communicates."""
    if rows.group.size == 1:
        return x
    own = rows.index(x.device)
    return exchange(x, rows.group, lambda x: x[own].detach(), lambda grad: gather(grad, rows))


def _send_rows(
    x: Tensor, group: Group, receive: Sequence[int], send: Sequence[int], sizes: object
) -> Tensor:
    out, width = memory.empty((sum(receive), *x.shape[1:]), x), math.prod(x.shape[1:])
    counts = ([n * width for n in receive], [n * width for n in send])
    with nullcontext() if sizes is None else group.ledger.exchange(sizes, *_kind_of_rows(x)):
        group.trade(out, x.contiguous(), *counts).wait()
    return out


def send_rows(
    x: Tensor, group: Group, receive: Sequence[int], send: Sequence[int], sizes: object = None
) -> Tensor:
    """Sends the next `send[r]` rows to rank `r`, and concatenates the rows that arrive.

    `sizes` is a value that is equal on all ranks and decides all their counts, if there is one. The
    ledger can then foretell this exchange, and skip its handshake.
    """
    return exchange(
        x,
        group,
        lambda x: _send_rows(x, group, receive, send, sizes),
        lambda grad: send_rows(grad, group, send, receive, sizes and ("back", sizes)),
    )


def move_rows(x: Tensor, old: Layout, new: Layout) -> Tensor:
    """This rank's rows in the layout `new`, given its rows `x` in the layout `old`."""
    if old.positions is not None or new.positions is not None:
        return fetch_rows(x, old, new.own_ids(x.device))

    def overlaps(own: slice, layout: Layout) -> list[int]:
        ranges = pairwise(layout.bounds)
        return [max(0, min(own.stop, stop) - max(own.start, start)) for start, stop in ranges]

    sizes = ("a move", old.counts, new.counts)
    return send_rows(x, old.group, overlaps(new.own, old), overlaps(old.own, new), sizes)


def ids_of_slots(rows: Layout, device: torch.device) -> Tensor:
    """For each slot, its row in the whole tensor. With `positions`, this is a collective."""
    if rows.positions is None:
        return torch.arange(rows.total, device=device)
    return _gathered(rows.index(device), replace(rows, positions=None))  # type: ignore[arg-type]


def slots_of_ids(rows: Layout, device: torch.device) -> Tensor | None:
    """The inverse of `ids_of_slots`, or `None` if slots are positions."""
    if rows.positions is None:
        return None
    slots = torch.arange(rows.total, device=device)
    return torch.empty_like(slots).index_copy_(0, ids_of_slots(rows, device), slots)


def fetch_slots(x: Tensor, rows: Layout, wanted: Tensor) -> Tensor:
    """The rows in these ascending slots, from whichever ranks hold them."""
    receive = torch.searchsorted(wanted, wanted.new_tensor(rows.bounds)).diff().tolist()
    send = [count for (count,) in rows.group.transpose([[count] for count in receive])]
    asked = send_rows(wanted, rows.group, send, receive) - rows.own.start
    return send_rows(rows_at(x, asked), rows.group, receive, send)


def fetch_rows(x: Tensor, rows: Layout, positions: Tensor) -> Tensor:
    """`whole[positions]`, where `x` is this rank's rows of `whole`. Each rank names its own."""
    slots = slots_of_ids(rows, x.device)
    wanted, order = (positions.long() if slots is None else slots[positions]).sort()
    return fetch_slots(x, rows, wanted).index_select(0, order.argsort())
