"""Fused kernels on a GPU. Their form in torch's operations is the blocks."""

import torch
from torch import Tensor

from ..passes import Pass, Rows
from .compiler import prefers_triton


@prefers_triton("triton_fused")
def run_pass(steps: Pass, edges: Rows, tensors: dict[str, Tensor], real: torch.dtype) -> bool:
    return False
