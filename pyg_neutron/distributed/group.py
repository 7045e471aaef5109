"""The process group. Every collective of `torch.distributed` is called from this file."""

from __future__ import annotations

import atexit
import ctypes
import os
import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import failures, notes
from .gpus import Gpus, current_gpu
from .joining import place_in_job, start_group
from .ledger import NUMBERS, Ledger

# What a rank sends in place of data. It is NaN in every floating-point type, and no arithmetic
# gives these bits.
BLANK = bytes.fromhex("a5ffc37f99fff77f")


class Group:
    """A process group, or a process on its own, whose collectives hand back their input."""

    def __init__(self, handle: dist.ProcessGroup | None) -> None:
        self.handle = handle
        self.rank = 0 if handle is None else dist.get_rank(handle)
        self.size = 1 if handle is None else dist.get_world_size(handle)
        self.ledger = Ledger(weakref.proxy(self))
        self._takes_cpu = handle is None or "cpu" in dist.get_backend_config(handle)
        self.gpus = Gpus(handle)
        self.spans_hosts = False
        if self.size > 1:
            failures.watch()
            world = dist.get_world_size()
            self.spans_hosts = int(os.environ.get("LOCAL_WORLD_SIZE", world)) < world

    @staticmethod
    def join(handle: dist.ProcessGroup | None = None) -> Group:
        """The given group or else the default one, which is started here under a launcher."""
        if handle is None and dist.is_available():
            if not dist.is_initialized() and place_in_job() is not None:
                start()
            handle = dist.group.WORLD if dist.is_initialized() else None
        if handle is not None and dist.get_rank(handle) < 0:
            raise ValueError(f"Rank {dist.get_rank()} is not a member of the given process group")
        return _group(handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _default, ()

    @property
    def message_device(self) -> torch.device:
        """Where small messages travel. On the CPU, reading one never waits for a GPU."""
        self.gpus.choose()
        if self._takes_cpu:
            return torch.device("cpu")
        self.gpus.check(device := current_gpu())
        return device

    def _all_to_all(
        self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int]
    ) -> dist.Work:
        receive, send = ([n * x.itemsize for n in counts] for counts in (receive, send))
        self.gpus.before_exchange(x.device)
        return dist.all_to_all_single(
            _bytes(out), _bytes(x), receive, send, group=self.handle, async_op=True
        )

    def trade(self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int]) -> Trade:
        """Starts an all-to-all of contiguous tensors. `send` and `receive` count elements."""
        blank = partial(Group._blank_trade, weakref.proxy(self), x.dtype, x.device, receive, send)
        self.ledger.before_collective(blank)
        notes.traffic.sent += (sum(send) - send[self.rank]) * x.itemsize
        return Trade(self._trade(out, x, receive, send), self.ledger, out, receive)

    def _trade(
        self, out: Tensor, x: Tensor, receive: Sequence[int], send: Sequence[int]
    ) -> _Watched | _Transfers:
        if not (x.is_cpu and self.spans_hosts):
            return _Watched(self._all_to_all(out, x, receive, send), x, out.nbytes)
        outs, xs = (a.detach().view(-1).split(list(n)) for a, n in ((out, receive), (x, send)))
        return _Transfers(self, outs, xs)

    def _blank_trade(
        self, dtype: torch.dtype, device: torch.device, receive: Sequence[int], send: Sequence[int]
    ) -> None:
        out = torch.empty(sum(receive), dtype=dtype, device=device)
        x = torch.cat([_blank(count, dtype, device) for count in send])
        self._trade(out, x, receive, send).wait()

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums a contiguous tensor in place."""
        if self.size == 1 or x.numel() == 0:
            return x
        if self.rides_on_handshake(x):
            bits = x.view(-1).to(torch.float64 if x.is_floating_point() else torch.int64)
            found = torch.tensor(self.share(*bits.view(torch.int64).tolist()), device="cpu")
            return x.copy_(found.view(bits.dtype).sum(0).view(x.shape))
        wire, ranks = self._wire(x), weakref.proxy(self)
        like = (wire.numel(), wire.dtype, wire.device)
        with self.ledger.exchange("a sum", *like[:2]):
            self.ledger.before_collective(lambda: ranks._all_reduce(_blank(*like)))
            self._all_reduce(wire)
        notes.traffic.sent += 2 * x.nbytes * (self.size - 1) // self.size
        return x if wire is x else x.copy_(wire)

    def _all_reduce(self, x: Tensor) -> None:
        self.gpus.before_exchange(x.device)
        _Watched(dist.all_reduce(x, group=self.handle, async_op=True), x).wait()

    @staticmethod
    def rides_on_handshake(x: Tensor) -> bool:
        """Whether `all_reduce` needs no message beside a handshake, as for a loss on a CPU."""
        return x.is_cpu and 0 < x.numel() <= NUMBERS and not x.is_complex()

    def broadcast(self, x: Tensor, src: int) -> Tensor:
        """Overwrites `x` with that of rank `src` of this group."""
        if self.size > 1 and x.numel() > 0:
            wire, ranks = self._wire(x).contiguous(), weakref.proxy(self)
            like = (wire.numel(), wire.dtype, wire.device)
            self.ledger.before_collective(lambda: ranks._broadcast(_blank(*like), src))
            self._broadcast(wire, src)
            notes.traffic.sent += x.nbytes * (self.size - 1) * (src == self.rank)
            if wire is not x:
                x.copy_(wire)
        return x

    def _broadcast(self, x: Tensor, src: int) -> None:
        self.gpus.before_exchange(x.device)
        work = dist.broadcast(_bytes(x), group=self.handle, group_src=src, async_op=True)
        _Watched(work, x).wait()

    def transpose(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Sends `rows[r]` to rank `r`, and returns what each rank sent here."""
        if self.size == 1:
            return [list(rows[0])]
        if len(rows[0]) <= NUMBERS:
            return self.ledger.handshake(rows)
        self.ledger.before_collective()
        return self.swap_numbers(rows)

    def swap_numbers(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """`transpose` without a handshake. The ledger sends its handshakes through this."""
        x = torch.tensor(rows, dtype=torch.int64, device=self.message_device)
        out, counts = torch.empty_like(x), [x.size(1)] * self.size
        _Watched(self._all_to_all(out, x, counts, counts), x).wait()
        return out.tolist()

    def share(self, *numbers: int) -> list[list[int]]:
        """All-gathers some integers, and returns a list of them for each rank."""
        return self.transpose([numbers] * self.size)

    def share_object(self, value: Any) -> list[Any]:
        """All-gathers a Python object, through pickle."""
        if self.size == 1:
            return [value]
        self.ledger.before_collective()
        return self.swap_objects(value)

    def swap_objects(self, value: Any) -> list[Any]:
        """`share_object` without a handshake, with which the ledger explains a mismatch."""
        values = [value] * self.size
        self.gpus.before_exchange(self.message_device)
        dist.all_gather_object(values, value, group=self.handle)
        return values

    def _wire(self, x: Tensor) -> Tensor:
        return x.to(self.message_device) if x.is_cpu else x


class Trade:
    """An exchange in flight. Its `wait` tells the ledger if a rank that has failed sent a blank."""

    def __init__(
        self, work: _Watched | _Transfers, ledger: Ledger, out: Tensor, receive: Sequence[int]
    ) -> None:
        self.work, self.ledger, self.out, self.receive = work, ledger, out, receive

    def is_completed(self) -> bool:
        """Always false for `_Transfers`, because gloo cannot poll a single send or receive."""
        return isinstance(self.work, _Watched) and self.work.work.is_completed()

    def wait(self) -> None:
        self.work.wait()
        if not self.ledger.is_exchanging:
            return
        if not self.out.is_cpu:
            self.ledger.is_blind = True
            return
        address = self.out.data_ptr()
        for count in self.receive:
            size = count * self.out.itemsize
            if size >= len(BLANK) and ctypes.string_at(address, len(BLANK)) == BLANK:
                self.ledger.got_blank = True
            address += size


class _Watched:
    """A collective whose `wait` notices a rank that will not come, and says why."""

    def __init__(self, work: dist.Work, x: Tensor, arriving: int = 0) -> None:
        self.work, self.on_cpu, self.nbytes = work, x.is_cpu, x.nbytes + arriving

    def wait(self) -> None:
        try:
            failures.watch().wait(self.work, self.nbytes) if self.on_cpu else self.work.wait()
        except RuntimeError as error:
            raise failures.explained(error) from None


class _Transfers:
    """An all-to-all that uses both directions of a link at once.

    gloo sends only once the peer has said that it is ready to receive. Its own all-to-all says so
    after it has begun to send, behind its data, so the two directions take turns.
    """

    TAG = 0x706E  # Apart from the user's own messages.

    def __init__(self, group: Group, outs: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        others = [(group.rank + step) % group.size for step in range(1, group.size)]
        options: Any = {"group": group.handle, "tag": self.TAG}
        self.works: list[Any] = [
            *(dist.irecv(_bytes(outs[r]), group_src=r, **options) for r in others if len(outs[r])),
            *(dist.isend(_bytes(xs[r]), group_dst=r, **options) for r in others if len(xs[r])),
        ]
        outs[group.rank].copy_(xs[group.rank])

    def wait(self) -> None:
        while self.works:  # A second wait would be for a second message.
            self.works.pop().wait()


def _blank(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = count * dtype.itemsize
    mark = torch.tensor(list(BLANK), dtype=torch.uint8, device=device)
    return mark.repeat(size // len(BLANK) + 1)[:size].view(dtype)


def _bytes(x: Tensor) -> Tensor:
    """Backends differ in the types they take, but all take bytes."""
    assert x.is_contiguous()
    return x.detach().as_strided((x.numel(),), (1,)).view(torch.uint8)


ALONE = Group(None)  # The group of plain tensors, which never communicate.


@cache
def _group(handle: dist.ProcessGroup | None) -> Group:
    return Group(handle)


def _default() -> Group:
    """The group of an unpickled object. Loading a file never starts one."""
    return _group(dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)


def rank_device(device: torch.device, group: Group) -> torch.device:
    """Where a tensor on `device` belongs.

    One on GPU 0 may have gone to `"cuda"` before the ranks joined, so it moves to the rank's GPU.
    Any other GPU is the user's choice, and becomes the rank's.
    """
    if device.type != "cuda" or group.size == 1:
        return device
    group.gpus.choose()
    if device.index:
        torch.cuda.set_device(device.index)
    return current_gpu()


def start(store: dist.Store | None = None) -> None:
    """Starts the default group from the environment. The ranks meet in `store`, if it is given."""
    why_gloo = start_group(store)
    group = Group.join()
    group.gpus.why_gloo = why_gloo
    atexit.register(_stop_at_exit)
    group.share(0)  # No rank may leave while another is still connecting to it.


def flush() -> None:
    """Waits for the work that is queued on this rank's GPU."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def stop() -> None:
    """Ends the default group. Under NCCL that is a collective, which a failed rank stays out of."""
    if dist.is_initialized():
        if not failures.has_failed():
            flush()
        if not (failures.has_failed() and "nccl" in dist.get_backend_config()):
            dist.destroy_process_group()
    _group.cache_clear()


def _stop_at_exit() -> None:
    failures.announce_exit()
    stop()
