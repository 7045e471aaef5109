"""Scratch arrays in the host's memory, where a GPU spills before it spills to files."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .budget import parse_bytes

VARIABLE = "PYG_NEUTRON_HOST_BUDGET"
_arrays: weakref.WeakSet[HostArray] = weakref.WeakSet()


def _pinned_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (math.prod(shape) * dtype.itemsize - 1).bit_length()


def has_room(count: int, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """For so many more arrays. By default, the ranks of a host share half of its memory."""
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    share = half // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    allowed = parse_bytes(os.environ.get(VARIABLE, share))
    return sum(x.nbytes for x in _arrays) + count * _pinned_bytes(shape, dtype) <= allowed


class HostArray:
    """It is pinned, so a GPU copies from it while it computes."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.rows = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
        self.nbytes = _pinned_bytes(shape, dtype)
        _arrays.add(self)

    def read(self, start: int, stop: int) -> Tensor:
        """A view."""
        return self.rows[start:stop]

    def write(self, start: int, block: Tensor) -> None:
        self.rows[start : start + len(block)].copy_(block)
