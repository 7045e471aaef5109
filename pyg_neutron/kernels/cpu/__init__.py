"""CPU kernels, compiled for the host and the exact width at first use.

They emit vector instructions through llvmlite. numba, which is built on it, has no half types, and
its plain loops are no faster than torch's CSR product. Each row is summed by one thread, so the
number of threads changes no bit. Nodes are not renumbered: a row already fills whole cache lines,
so putting busy rows side by side would save none.
"""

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
