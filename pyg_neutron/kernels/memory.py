"""Allocates large CPU buffers on huge pages."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def is_large(nbytes: int, device: torch.device) -> bool:
    return nbytes >= 2 * HUGE_PAGE and device.type == "cpu" and sys.platform == "linux"


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, with far fewer page faults on first touch and TLB misses after it.

    Most Linux systems give huge pages only to memory that asks for them. Asking is a hint:
    where it is refused, this is an ordinary tensor.
    """
    out = like.new_empty(shape, dtype=dtype)
    if is_large(out.nbytes, out.device):
        skip = -out.data_ptr() % HUGE_PAGE
        length = (out.nbytes - skip) // HUGE_PAGE * HUGE_PAGE
        _madvise(out.data_ptr() + skip, length, mmap.MADV_HUGEPAGE)
    return out
