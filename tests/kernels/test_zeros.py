from unittest import mock

import pytest
import torch

import pyg_neutron as pn
from pyg_neutron import kernels
from pyg_neutron.kernels.cpu import jit, zeros
from pyg_neutron.kernels.matrix import Matrix, sum_dtype

from support import DOUBLE, assert_same, divide, random_data


def eagerly():
    return mock.patch.multiple(zeros, LEAST_ENTRIES=1, LEAST_SHARE=0.01)


def multiplied(product, x):
    product(x, out := torch.empty(x.shape, dtype=sum_dtype(x.dtype)), False)
    return out


@pytest.mark.parametrize("width", [1, 13, 101])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_skipping_rows_changes_no_bit(monkeypatch, dtype, width):
    monkeypatch.setattr(jit, "MIN_TASK", 50)
    rowptr, col, _ = kernels.compress(*torch.randint(2, 40, (2, 900)), 40)
    values, left, right, diagonal = (torch.randn(n) for n in (900, 40, 40, 40))
    values[5], right[7] = torch.inf, torch.nan
    a = Matrix(rowptr, col, values, left, right, diagonal)
    with eagerly(), mock.patch.object(zeros, "_drop", wraps=zeros._drop) as drop:
        product, full = kernels.product(a), kernels.product(a._replace(low_memory=True))
        for step in range(4):
            if step % 2 == 0:
                mask = torch.rand(40, 1) < 0.3
                mask[[7, 8, 9, int(col[5])]] = False
            x = (torch.randn(40, width) * mask).to(dtype)
            x[8, -1], x[9, width // 2] = 1e-30, torch.nan
            assert_same(multiplied(product, x), multiplied(full, x), tol=0)
            assert drop.call_count == 1 + step // 2
        x = torch.randn(40, width).to(dtype)
        assert_same(multiplied(product, x), multiplied(full, x), tol=0)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("num_chunks", [1, 2])
def test_a_gradient_follows_the_mask(num_chunks):
    data = random_data(60, 3000)
    ones = torch.ones(3000, **DOUBLE)
    dense = ones.new_zeros(60, 60).index_put_(tuple(data.edge_index), ones, accumulate=True)
    x, mask = divide(data.x).requires_grad_(), torch.rand(60) < 0.2
    with eagerly(), mock.patch.object(zeros, "_drop", wraps=zeros._drop) as drop:
        for step in range(4):
            mask[step * 19] ^= step != 1
            out = pn.ChunkedPropagator(num_chunks)(x, data.edge_index)
            expected = dense @ (2 * dense.t() @ data.x * mask[:, None])
            assert_same(torch.autograd.grad(out[mask].square().sum(), x)[0], expected)
    assert drop.called
