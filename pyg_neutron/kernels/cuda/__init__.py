"""CUDA kernels. Those written with torch operations also run on CPU, where tests check them."""

from .maximum import maximum, sum_ties
from .random import dropout, has_triton, random_bits
from .sparse import compress, expand, product, readable, sddmm

__all__ = [
    "compress",
    "dropout",
    "expand",
    "has_triton",
    "maximum",
    "product",
    "random_bits",
    "readable",
    "sddmm",
    "sum_ties",
]
