"""Fused kernels on a GPU. Without Triton, `run_pass` declines, and the message runs by blocks."""

import torch
from torch import Tensor

from ..passes import Pass, Rows
from .compiler import prefers_triton


@prefers_triton("triton_fused")
def run_pass(steps: Pass, edges: Rows, tensors: dict[str, Tensor], real: torch.dtype) -> bool:
    return False
