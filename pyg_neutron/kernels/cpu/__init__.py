"""CPU kernels, compiled for the host at first use."""

from .fused import run_pass
from .jit import readable
from .maximum import maximum, sum_ties
from .random import dropout, random_bits
from .sparse import compress, copy_rows, expand, product, sddmm

__all__ = [
    "compress",
    "copy_rows",
    "dropout",
    "expand",
    "maximum",
    "product",
    "random_bits",
    "readable",
    "run_pass",
    "sddmm",
    "sum_ties",
]
