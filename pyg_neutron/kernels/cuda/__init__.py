"""CUDA kernels. Those written with torch operations also run on CPU, where tests check them."""

from .random import dropout, random_bits
from .sparse import compress, expand, product, readable, sddmm

__all__ = ["compress", "dropout", "expand", "product", "random_bits", "readable", "sddmm"]
