import pytest
import torch
import torch.nn.functional as F

from pyg_neutron import kernels
from pyg_neutron.kernels import dense, digest, memory
from pyg_neutron.kernels.counter import Key, draw_key
from pyg_neutron.kernels.cpu import jit, matmul

from support import DOUBLE, assert_same, cuda_code, needs_cuda


@pytest.mark.parametrize("start", [0, 5, 2**32 - 40, 2**40 + 3])
@pytest.mark.parametrize("dtype", kernels.FLOATS)
def test_dropout_depends_on_key_and_position_alone(dtype, start):
    x, key = torch.randn(101).to(dtype), draw_key()
    out = kernels.dropout(x, 0.3, key, start)
    assert_same(kernels.dropout(x[37:], 0.3, key, start + 37), out[37:], tol=0)
    bits = kernels.random_bits(x, key, start)
    with cuda_code():
        assert_same(kernels.dropout(x, 0.3, key, start), out, tol=0)
        assert torch.equal(kernels.random_bits(x, key, start), bits)


@needs_cuda
def test_dropout_is_the_same_on_a_gpu():
    x, key = torch.randn(10_001), draw_key()
    assert_same(kernels.dropout(x.cuda(), 0.3, key, 7).cpu(), kernels.dropout(x, 0.3, key, 7), 0)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_masks_are_independent(p):
    ones = torch.ones(1000, 1024, **DOUBLE)
    a, b, c = (kernels.dropout(ones, p, key, 0) for key in (Key(0, 0), Key(1, 0), Key(0, 1)))
    assert a.unique().tolist() == [0, 1 / (1 - p)]
    sigma = (p / (1 - p)) ** 0.5
    assert abs(a.mean() - 1) < 4 * sigma / 1000
    for dim in (0, 1):
        assert 0.9 < a.mean(dim).std() / (sigma / a.size(dim) ** 0.5) < 1.1
    for other in (b, c, a.roll(1, 0), a.roll(1, 1), a.roll(8, 1)):
        assert abs(((a - 1) * (other - 1)).mean()) / sigma**2 < 4 / 1000


@pytest.mark.parametrize("bias", [False, True])
def test_linear_on_huge_pages(monkeypatch, bias):
    monkeypatch.setattr(memory, "is_large", lambda nbytes, device: 0 < nbytes < 1000)
    shapes = [(6, 4), (3, 4), (3,)][: 2 + bias]
    inputs = [torch.randn(shape, **DOUBLE, requires_grad=True) for shape in shapes]
    assert "Linear" in dense.linear(*inputs).grad_fn.name()
    assert_same(dense.linear(*inputs), F.linear(*inputs))
    assert torch.autograd.gradcheck(dense.linear, inputs)
    assert torch.autograd.gradgradcheck(dense.linear, inputs)


def test_relu_on_huge_pages(monkeypatch):
    monkeypatch.setattr(memory, "is_large", lambda nbytes, device: 0 < nbytes < 1000)
    x = torch.tensor([[-1.0, 0.0, 2.0], [torch.nan, torch.inf, -torch.inf]], requires_grad=True)
    ours, theirs = dense.relu(x), x.relu()
    assert "_Relu" in ours.grad_fn.name()
    assert_same(ours, theirs, tol=0)
    assert_same(*(torch.autograd.grad(out.sum(), x) for out in (ours, theirs)), tol=0)
    assert torch.autograd.gradgradcheck(dense.relu, torch.randn(4, 3, **DOUBLE).requires_grad_())


@pytest.mark.parametrize("shape", [(32, 32, 32), (1001, 47, 64), (97, 101, 41)])
def test_the_linear_map_for_zen(monkeypatch, shape):
    monkeypatch.setattr(matmul, "is_zen", lambda: True)
    monkeypatch.setattr(memory, "is_large", lambda nbytes, device: 0 < nbytes < 10**6)
    monkeypatch.setattr(jit, "MIN_TASK", 1000)
    count, depth, width = shape
    x, seed = torch.randn(count, depth + 3)[:, 1:-2], torch.randn(width, count).t()
    inputs = [a.requires_grad_() for a in (x, torch.randn(width, depth), torch.randn(width))]
    assert matmul.is_faster(*inputs[:2])
    out, expected = dense.linear(*inputs), F.linear(*(a.double() for a in inputs))
    assert_same(out, expected.float(), tol=1e-4)
    assert_same(*(torch.autograd.grad(y, inputs, seed.to(y)) for y in (out, expected)), tol=1e-4)


@pytest.mark.parametrize("width", [1, 21, 65])
def test_copy_rows(monkeypatch, width):
    monkeypatch.setattr(kernels, "MANY_ROWS", 1)
    x, scale, out = torch.randn(50, width + 2)[:, 1:-1], torch.randn(50), torch.zeros(50, width + 4)
    kernels.copy_rows(x, out[:, 2:-2], scale)
    assert_same(out, F.pad(x * scale[:, None], (2, 2)), tol=0)


def test_digests_notice_values_order_and_shape():
    x = torch.randn(6, 4)
    others = [x.flip(0), x.view(4, 6), x.double(), x.index_fill(0, torch.tensor(5), 0), -x]
    assert len({digest.digest(y) for y in [x, x.t().contiguous().t(), *others]}) == 6
    folds = {
        int(digest.fold(y.flatten().view(torch.int32), 4096)) for y in (x, x.clone(), x.flip(0), -x)
    }
    assert len(folds) == 3
