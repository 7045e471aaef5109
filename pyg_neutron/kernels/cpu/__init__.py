"""CPU kernels, compiled for the host at first use."""

from .jit import readable
from .random import dropout, random_bits
from .sparse import compress, expand, product, sddmm

__all__ = ["compress", "dropout", "expand", "product", "random_bits", "readable", "sddmm"]
