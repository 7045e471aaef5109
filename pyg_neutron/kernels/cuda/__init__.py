"""CUDA kernels.

Each has a Triton form, in a module named `triton_*`, and a slower form in torch's operations. The
latter runs where Triton is missing or cannot compile the kernel. Both forms also take CPU tensors,
Triton's through its interpreter, so that tests can check them without a GPU.

All run on the current stream. They read half types as they are, and sum them in float32.
"""

from .compiler import has_triton, uses_triton
from .csr import compress, expand
from .cusparse import aligned
from .fused import run_pass
from .locality import row_groups
from .maximum import maximum, sum_ties
from .random import dropout, random_bits
from .sparse import product, readable, sddmm

__all__ = [
    "aligned",
    "compress",
    "dropout",
    "expand",
    "has_triton",
    "maximum",
    "product",
    "random_bits",
    "readable",
    "row_groups",
    "run_pass",
    "sddmm",
    "sum_ties",
    "uses_triton",
]
