"""The rule for `torch.sparse.mm` and its kin with a `NodeTensor`, which is a P task."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..tensor import NodeTensor, layout_of
from ..tensor.equality import equal_on_all_ranks
from ..tensor.rules.call import RULES, Call, functions_named
from .propagator import ChunkedPropagator

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def _product(call: Call) -> Any:
    matrix, x = call.get(0, "input sparse mat1"), call.get(1, "other dense mat2")
    if type(matrix) not in (Tensor, torch.nn.Parameter) or matrix.layout not in _LAYOUTS:
        return NotImplemented
    if not isinstance(x, NodeTensor) or (matrix.dim(), matrix.dense_dim(), x.dim()) != (2, 0, 2):
        return NotImplemented
    if (matrix.size(1), matrix.dtype, matrix.device) != (len(x), x.dtype, x.device):
        return NotImplemented  # torch words the error.
    reduce = call.get(2, "reduce", "sum")
    is_known = reduce == "sum" or (reduce == "mean" and matrix.layout == torch.sparse_csr)
    if not is_known or x.dtype not in kernels.FLOATS:
        return NotImplemented
    if not equal_on_all_ranks(call.name, [matrix.detach()], layout_of(x).group):
        return NotImplemented
    return ChunkedPropagator(reuse=False)(x, matrix, reduce=reduce)


RULES.update(
    dict.fromkeys([*functions_named("matmul __matmul__ mm spmm"), torch.sparse.mm], _product)
)
