"""Tensors' memory: who shares it, and huge pages for large CPU buffers."""

import ctypes
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import _compat

HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


@contextmanager
def naming_the_budget() -> Iterator[None]:
    """Says what to do about a GPU that is too small for a graph."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if "memory_budget" in str(error):
            raise
        raise torch.OutOfMemoryError(
            "The GPU ran out of memory while a graph was prepared. Pass a memory_budget to "
            "FeatureSlicedData.from_data or load (for the commands, --memory-budget), and the "
            f"graph is sorted on the host and streamed. torch reports: {error}"
        ) from error


@contextmanager
def preparing() -> Iterator[None]:
    """The context for deriving something from a graph that is then cached.

    It leaves inference mode, since training may later use what an evaluation has cached.
    """
    with naming_the_budget(), torch.inference_mode(False):
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class of its own for that only on a GPU."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(
        error
    )


def are_aliases(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have one storage, even an empty one."""
    with _compat.DisableTorchFunctionSubclass():
        return _compat.is_alias_of(a, b)


def is_plain(x: Tensor) -> bool:
    """Whether `x` is ordinary memory: no subclass, and none of `vmap`'s or autograd's stand-ins."""
    return (
        type(x) in (Tensor, torch.nn.Parameter)
        and x.layout == torch.strided
        and _compat.has_storage(x)
        and not (x.is_neg() or _compat.is_zero_tensor(x))
    )


def is_large(nbytes: int, device: torch.device) -> bool:
    return nbytes >= 2 * HUGE_PAGE and device.type == "cpu"


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, but several times cheaper to fill for the first time.

    Most Linux systems give huge pages only to memory that asks for them. Asking is a hint, and
    the result is an ordinary tensor either way.
    """
    dtype = dtype or like.dtype
    nbytes, device = math.prod(shape) * dtype.itemsize, like.device
    if _libc is None or not is_large(nbytes, device):
        return torch.empty(shape, dtype=dtype, device=device)
    # glibc keeps freed blocks under 32 MiB. That doubled the memory of ranks with such tensors.
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
    out = torch.empty(shape, dtype=dtype, device=device)
    skip = -out.data_ptr() % HUGE_PAGE
    start, length = out.data_ptr() + skip, (nbytes - skip) // HUGE_PAGE * HUGE_PAGE
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return out
