from contextlib import nullcontext

import pytest
import torch

from pyg_neutron import kernels
from pyg_neutron.kernels.cpu import jit
from pyg_neutron.kernels.matrix import Matrix, sum_dtype

from support import assert_same, cuda_code, needs_cuda


@pytest.fixture(
    params=[
        "cpu",
        "cpu packed",
        "cpu packed, as on the other make",
        "cuda code",
        "cuda code in chunks",
        pytest.param("cuda", marks=needs_cuda),
    ]
)
def device(request, monkeypatch):
    if "packed" in request.param:
        monkeypatch.setattr(kernels.cpu.sparse, "PACK_BYTES", 1)
        monkeypatch.setattr(kernels.cpu.sparse, "PACK_DEGREE", 0)
    if "other make" in request.param:
        monkeypatch.setattr(kernels.cpu.sparse, "is_zen", lambda: not jit.is_zen())
    if "chunks" in request.param:
        monkeypatch.setattr(kernels.cuda.cusparse, "MAX_ENTRIES", 7)
    with cuda_code() if "code" in request.param else nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


def entries(device, rows=19, count=150):
    row, col = torch.randint(rows - 2, (2, count), device=device)
    rowptr, col, order = kernels.compress(row, col, rows, order=True)
    return rowptr, row[order], col


@pytest.mark.parametrize("width", [0, 1, 3, 8, 13, 47, 64, 259])
@pytest.mark.parametrize("dtype", kernels.FLOATS)
def test_spmm_and_sddmm_match_dense_products(device, dtype, width):
    wide, (rowptr, row, col) = sum_dtype(dtype), entries(device)
    tol = 1e-12 if dtype == torch.float64 else 1e-4
    values, left, right, diagonal = (
        torch.randn(n, device=device, dtype=wide) for n in (150, 19, 19, 19)
    )
    dense = values.new_zeros(19, 19).index_put_((row, col), values, accumulate=True)
    dense = left[:, None] * (dense + diagonal.diag()) * right
    x, y = torch.randn(2, 19, width + 2, device=device).to(dtype)[:, :, 1:-1]
    a = Matrix(rowptr, col, values, left, right, diagonal)

    out = torch.full(x.shape, torch.nan, device=device, dtype=wide)
    kernels.product(a)(kernels.readable(x), out, False)
    assert_same(out, dense @ x.to(wide), tol)
    kernels.product(a.rows(4, 11))(kernels.readable(x), out[4:11], True)
    assert_same(out[4:11], 2 * (dense @ x.to(wide))[4:11], tol)
    assert_same(kernels.sddmm(a, x, y), (x.to(wide)[row] * y.to(wide)[col]).sum(1), tol)


def test_more_entries_than_cells(device):
    zeros = torch.zeros(9, dtype=torch.int64, device=device)
    a = Matrix(*kernels.compress(zeros, zeros, 1)[:2])
    x, out = torch.ones(2, 1, 3, device=device)
    kernels.product(a)(x, out, False)
    assert out.tolist() == [[9, 9, 9]]
    assert kernels.sddmm(a, x, x).tolist() == [3] * 9


def test_compress_is_a_stable_sort(device):
    row, col = torch.randint(10, (2, 200), device=device)
    shift = 10 * (torch.arange(10, device=device) % 2)
    rowptr, found, order = kernels.compress(row, col, 20, shift, order=True)
    keys, expected = (row + shift[col]).sort(stable=True)
    assert order.tolist() == expected.tolist()
    assert found.tolist() == col[expected].tolist()
    assert kernels.expand(rowptr, 200).tolist() == keys.tolist()


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_change_no_bit(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr("pyg_neutron.kernels.cpu.threads._openmp", lambda: None)
    rowptr, _, col = entries("cpu", rows=500, count=9000)
    x, threads, results = torch.randn(500, 21), torch.get_num_threads(), []
    monkeypatch.setattr(jit, "MIN_TASK", 100)
    for count in (1, 3):
        torch.set_num_threads(count)
        kernels.product(Matrix(rowptr, col))(x, out := torch.empty_like(x), False)
        results.append((out, kernels.sddmm(Matrix(rowptr, col), x, x)))
        assert torch.get_num_threads() == count
    torch.set_num_threads(threads)
    assert_same(*results, tol=0)
