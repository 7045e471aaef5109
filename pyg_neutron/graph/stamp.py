"""Tells cheaply whether a tensor has changed since something was derived from it."""

from collections.abc import Hashable

from torch import Tensor

from ..kernels import readings
from ..kernels.digest import digest
from ..storage import Streamed

# Hashing this many elements takes under a millisecond.
HASHED = 1 << 20
SAMPLED = 1 << 12


def stamp(x: Tensor) -> Hashable:
    """Equal for two calls if `x` is the same memory with the same values.

    torch counts every edit except those through `.data` or NumPy. For these, a small tensor is
    hashed whole and a large one is sampled. Inference tensors have no counter and are hashed.
    """
    if isinstance(x, Streamed):
        return x.source if x.source.resident is None else stamp(x.source.resident)
    place = (x.data_ptr(), x.device, x.dtype, x.shape, x.stride())
    if x.is_inference():
        return place, digest(x)
    return place, x._version, readings.once(x, "stamp", lambda: _sampled(x), in_layers=True)


def _sampled(x: Tensor) -> str:
    return digest(x if x.numel() <= HASHED else x[..., :: x.numel() // SAMPLED])
