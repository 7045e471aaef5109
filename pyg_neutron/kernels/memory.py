"""Allocates large CPU buffers on huge pages, and gives them back to the system when freed."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def is_large(nbytes: int, device: torch.device) -> bool:
    return nbytes >= 2 * HUGE_PAGE and device.type == "cpu" and sys.platform == "linux"


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, but several times cheaper to fill for the first time.

    Most Linux systems give huge pages only to memory that asks for them. glibc holds on to
    freed blocks under 32 MiB, which doubled the memory of ranks whose tensors are that small.
    So the buffer gets a mapping of its own, and the heap's free pages are returned first.
    """
    dtype = dtype or like.dtype
    nbytes = math.prod(shape) * dtype.itemsize
    if not is_large(nbytes, like.device):
        return torch.empty(shape, dtype=dtype, device=like.device)
    if _trim is not None:
        _trim(0)
    pages = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # A kernel without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    skip = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    storage = torch.frombuffer(
        pages, dtype=torch.uint8, offset=skip, count=nbytes
    ).untyped_storage()
    return torch.empty(0, dtype=dtype, device=like.device).set_(storage, 0, shape)
