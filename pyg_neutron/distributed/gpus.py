"""Which GPU is a rank's, and whether NCCL can join those of the ranks."""

from __future__ import annotations

import os
import socket
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _compat
from . import failures
from .waiting import LONG, Gathering

_ADVICE = (
    "Start one rank for each GPU (torchrun's --nproc-per-node, srun's --ntasks-per-node), let "
    "CUDA_VISIBLE_DEVICES show it, and call torch.cuda.set_device before anything moves to 'cuda'"
)


def current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def gpu_in_use() -> int | None:
    """The GPU that the user has made the current one or has put tensors on, if CUDA has started."""
    if not torch.cuda.is_initialized():
        return None
    filled = [at for at in range(torch.cuda.device_count()) if torch.cuda.memory_allocated(at)]
    return torch.cuda.current_device() or max(filled, default=0)


def take_gpu(hosts: Sequence[str], in_use: Sequence[int | None], rank: int) -> bool:
    """Makes this rank's GPU the current one, and returns whether it has one that works.

    GPU 0 is where `"cuda"` leads by default. So it counts as the user's choice only where another
    rank of the host uses another GPU.
    """
    if (count := torch.cuda.device_count()) == 0:
        return False
    neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    index = in_use[rank]
    if index is None or not any(in_use[other] for other in neighbours):
        index = int(os.environ.get("LOCAL_RANK", neighbours.index(rank))) % count
    try:
        torch.cuda.set_device(index)
    except RuntimeError:  # torch also counts GPUs whose driver is too old for it.
        return False
    return True


def name_of(device: torch.device) -> str:
    """A name that two ranks share if NCCL takes their GPUs for one, whatever their indices."""
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    return f"GPU {torch.cuda.get_device_properties(device.index).uuid} of {host}"


def obstacle(names: Sequence[str | None]) -> str | None:
    """Why NCCL cannot join ranks whose GPUs have these names, or `None` if it can."""
    for rank, name in enumerate(names):
        if name is None:
            return f"rank {rank} has no GPU that works. Check its driver and CUDA_VISIBLE_DEVICES"
        if (first := names.index(name)) < rank:
            return f"ranks {first} and {rank} share {name}. {_ADVICE}"
    return None


class Gpus:
    """The GPUs of one group. Under NCCL, all ranks call `choose` and `check` together."""

    def __init__(self, handle: dist.ProcessGroup | None) -> None:
        self.handle = handle
        self.ranks = () if handle is None else tuple(dist.get_process_group_ranks(handle))
        self.uses_nccl = len(self.ranks) > 1 and "nccl" in dist.get_backend_config(handle)
        self.why_gloo: str | None = None  # What kept us from starting this group with NCCL.
        self._is_chosen = False
        self._checked: torch.device | None = None
        if self.uses_nccl:
            failures.watch().uses_nccl = True

    def choose(self) -> None:
        """Gives each rank its GPU, which the user need not have made the current one."""
        if self._is_chosen or not self.uses_nccl:
            return
        assert self.handle is not None
        bound = self.handle.bound_device_id
        own = socket.gethostname(), gpu_in_use() if bound is None else bound.index
        hosts, in_use = zip(*self._gather("in use", own), strict=True)
        take_gpu(hosts, in_use, self.handle.rank())
        self._is_chosen = True

    def check(self, device: torch.device) -> None:
        """Refuses a GPU on which NCCL would hang, or fail without saying what to change."""
        if self.why_gloo is not None:
            warnings.warn(
                f"The GPUs exchange through gloo, which is slower than NCCL: {self.why_gloo}",
                stacklevel=2,
            )
            self.why_gloo = None
        if not self.uses_nccl or device == self._checked:
            return
        if self._checked is not None:
            raise ValueError(
                f"Rank {dist.get_rank()} has exchanged through {self._checked}, and NCCL cannot "
                f"follow it to {device}. Call torch.cuda.set_device({device.index}) first of all"
            )
        if reason := obstacle(self._gather("names", name_of(device))):
            raise ValueError(f"NCCL needs a GPU for each rank, but {reason}")
        self._checked = device

    def before_exchange(self, device: torch.device) -> None:
        if device.type != "cpu":
            self.check(device)
            if self.uses_nccl:
                failures.watch().exchanges[self.ranks] += 1

    def _gather(self, subject: str, value: Any) -> list[Any]:
        assert self.handle is not None
        watch, seconds = failures.watch(), (_compat.timeout_of(self.handle) or LONG).total_seconds()
        name, rank = f"gpus/{self.handle.group_name}/{subject}", self.handle.rank()
        gathering = Gathering(watch.store, name, value, rank, len(self.ranks), seconds)
        watch.wait(gathering, 0)
        return gathering.values()
