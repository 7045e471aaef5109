import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

import pyg_neutron as pn
from pyg_neutron.distributed import notes

from support import DOUBLE, assert_same, divide, rank, size, traffic, whole


def both(function, *inputs):
    """Checks values and gradients of `function` on NodeTensors against plain tensors."""
    results = []
    for convert in (divide, torch.clone):
        given = [convert(x).requires_grad_(x.is_floating_point()) for x in inputs]
        out = function(*given)
        out.sin().sum().backward()
        results.append((out, [x.grad for x in given]))
    assert_same(*results)


@pytest.mark.ranks(1, 3)
def test_what_it_means_and_what_it_stores():
    plain = torch.randn(7, 2)
    x = divide(plain)
    with traffic() as sent:
        assert (x.shape, x.size(0), len(x), x.numel(), x.dim()) == ((7, 2), 7, 7, 14, 2)
        assert "shape=[7, 2]" in repr(x) == f"{x}"
        y = torch.cat([x.relu() * 2, x[:, :1]], 1).softmax(-1).double().view(7, 1, 3).sum(2)
    assert sent == [] and isinstance(y, pn.NodeTensor)
    assert type(x.local()) is type(x.full()) is torch.Tensor
    assert torch.equal(x.local(), plain.tensor_split(size())[rank()])
    x.full().zero_()
    for same in (x, copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.tensor(x.tolist())):
        assert torch.equal(same, plain)
    assert_same([torch.tensor(x), torch.as_tensor(x, **DOUBLE)], [plain, plain.double()])
    assert_same(list(x), list(plain))
    assert np.array_equal(np.asarray(x), plain.numpy())


@pytest.mark.ranks(1, 2)
def test_writes_that_cannot_reach_the_rows_are_refused():
    x = divide(torch.zeros(4, 1))
    for change in (x.squeeze_, x.t_, lambda: x.resize_(2)):
        with pytest.raises(RuntimeError, match="cannot change the shape"):
            change()
    if size() > 1:
        with pytest.raises(ValueError, match="different values"):
            x[torch.tensor([rank()])] = 1.0
    assert_same(x, torch.zeros(4, 1))


@pytest.mark.ranks(2)
def test_inference_mode():
    with torch.inference_mode():
        x = divide(torch.zeros(4, 2)) + 1
        x[torch.tensor([0, 3])] = 5.0
        x.t()[1].neg_()
        assert x.tolist() == [[5, -5], [1, -1], [1, -1], [5, -5]]


@pytest.mark.ranks(2)
def test_a_large_gather_warns_once():
    notes._warned.clear()
    x = divide(torch.zeros(300_000, 4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for y in (x, x, x[:10]):
            assert type(y.cumsum(0)) is torch.Tensor
        x.full()
    assert ["'cumsum'" in str(warning.message) for warning in caught] == [True]


@pytest.mark.ranks(3)
def test_cheap_forms_move_few_bytes():
    x, y = divide(torch.randn(3000, 16)).requires_grad_(), divide(torch.randint(16, (3000,)))
    batch = torch.arange(3000) // 1000
    for operation in [
        lambda: F.cross_entropy(x[batch > 0], y[batch > 0]),
        lambda: x[y > 3].mean(0) + x.std(0) + x.max(0).values + x.amin(0) + x.norm(),
        lambda: torch.nn.BatchNorm1d(16)(x),
        lambda: x[torch.tensor([5, 2999, 5])],
        lambda: x.new_zeros(3, 16).scatter_add_(0, batch[:, None].expand_as(x), x),
    ]:
        with traffic() as sent:
            operation().sum().backward()
        assert sum(sent) < x.local().nbytes / 10


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("nodes", [2, 11])
def test_losses(nodes):
    x, y = torch.randn(nodes, 4, **DOUBLE), torch.arange(nodes) % 4
    soft, weight = torch.rand(nodes, 4, **DOUBLE), torch.rand(4, **DOUBLE)
    for reduction in ("mean", "sum", "none"):
        for loss, target, options in [
            (F.cross_entropy, y, {"weight": weight, "ignore_index": 1, "label_smoothing": 0.1}),
            (F.cross_entropy, soft, {"weight": weight}),
            (F.nll_loss, y, {}),
            (F.mse_loss, soft, {}),
            (F.mse_loss, soft, {"weight": soft}),
            (F.l1_loss, soft, {}),
            (F.huber_loss, soft, {"delta": 0.3}),
            (
                F.binary_cross_entropy_with_logits,
                soft,
                {"pos_weight": weight, "weight": soft[:, :1]},
            ),
            (F.kl_div, soft, {"reduction": "batchmean"}),
        ]:

            def function(x, target=target, loss=loss, options={"reduction": reduction, **options}):  # noqa: B006
                return loss(x, target, **options)

            both(function, x)
            both(function, x, target)


@pytest.mark.ranks(2)
def test_half_precision_sums_do_not_overflow():
    x = divide(torch.full((100_000, 2), 3.0, dtype=torch.float16))
    assert x.mean(0).tolist() == [3, 3]
    assert F.mse_loss(x, x * 0).item() == 9


@pytest.mark.ranks(3)
def test_bad_indices_and_labels_fail_on_every_rank():
    x = divide(torch.zeros(6, 2))
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        x[torch.tensor([6 if rank() == 1 else 0])]
    with pytest.raises(IndexError, match="shape of the mask"):
        x[torch.ones(6 + rank(), dtype=torch.bool)]
    with pytest.raises(IndexError, match="Target 9"):
        F.cross_entropy(x, torch.tensor([0, 0, 0, 0, 0, 9]))


@pytest.mark.ranks(2, 3)
def test_each_rank_may_have_a_loss_of_its_own():
    plain, factors = torch.randn(9, 3, **DOUBLE), torch.randn(size(), 9, 3, **DOUBLE)
    for loss in [
        lambda x, r: x[r :: size()].sin().sum(),
        lambda x, r: x[r].sum() * (r + 1),
        lambda x, r: x[factors[r, :, 0] > 0].square().sum(),
        lambda x, r: x[torch.arange(3 * r)].sin().sum(),
        lambda x, r: (x * factors[r]).sum(),
        lambda x, r: (x * x[factors[r, :, 0].argsort()]).sum(),
        lambda x, r: (x.mean(0) * factors[r, 0]).sum(),
        lambda x, r: (
            (x.local() if isinstance(x, pn.NodeTensor) else x.tensor_split(size())[r]).exp().sum()
        ),
    ]:
        x, reference = divide(plain).requires_grad_(), plain.clone().requires_grad_()
        weights = [torch.ones(3, **DOUBLE, requires_grad=True) for _ in range(2)]
        (ours := loss(x * weights[0], rank())).backward()
        losses = torch.stack([loss(reference * weights[1], r) for r in range(size())])
        losses.mean().backward()
        assert_same(
            (ours, x.grad, weights[0].grad), (losses[rank()], reference.grad, weights[1].grad)
        )


@pytest.mark.ranks(2)
def test_numbers_that_depend_on_the_rank_are_refused():
    x = divide(torch.randn(6, 2))
    edited, column = x.clone(), (base := x.clone())[:, 0]
    edited.data.add_(rank())
    base.add_(rank())
    for divergent in (x * (rank() + 1), x[:, rank()], x.unbind(1)[rank()], edited, column):
        with pytest.raises(ValueError, match="Python numbers"):
            divergent.sum()
    with pytest.raises(ValueError, match="differ in the operation"):
        x.sum() if rank() else x.mean()
    with pytest.raises(ValueError, match="differ in the arguments"):
        x.sum() if rank() else x.sum(0)
    with pytest.raises(ValueError, match="differ in the options"):
        F.cross_entropy(x, torch.ones(6, dtype=torch.long), ignore_index=rank())
    data = pn.FeatureSlicedData.from_data(Data(x=torch.ones(6, 2), y=torch.zeros(6, 2)))
    with pytest.raises(ValueError, match="the target comes from"):
        F.mse_loss(x, data.x if rank() else data.y)
    losses = [x.requires_grad_().sin().sum(), x.cos().sum()]
    with pytest.raises(ValueError, match="which result of forward they differentiate"):
        losses[rank()].backward()


@pytest.mark.ranks(1, 3)
def test_writes_that_torch_does_not_count():
    plain = torch.randn(7, 3)

    def scaled_step(x):
        optimizer, scaler = (
            torch.optim.SGD([x := torch.nn.Parameter(x)], 0.1),
            torch.amp.GradScaler("cpu"),
        )
        scaler.scale(x.square().sum()).backward()
        scaler.step(optimizer)

    def under_a_view(x):
        row = x[0]
        x.data.mul_(2)
        x[6] = row

    def in_inference_mode(x):
        with torch.inference_mode():
            row = (y := x * 1)[0]
            y.sub_(row.clone())
            x[6] = row

    for edit in [
        lambda x: torch.nn.Parameter(x)[6].data.fill_(0),
        lambda x: x.t().data.__setitem__(0, 7.0),
        lambda x: x.apply_(abs),
        lambda x: F.batch_norm(plain.t(), x[:, 0], x[:, 1], training=True),
        lambda x: x.set_(x * 2),
        scaled_step,
        under_a_view,
        in_inference_mode,
    ]:
        edit(x := divide(plain))
        edit(expected := plain.clone())
        assert not torch.equal(expected, plain)
        assert_same(x, expected, 1e-6)


@pytest.mark.ranks(2)
def test_unusual_arguments():
    x = torch.randn(7, 3, **DOUBLE)
    both(lambda x: torch.diff(x, append=x * 2) + torch.var_mean(x, True)[0], x)
    both(lambda x: x.sum(np.int64(0)) * x.sum(torch.tensor(1)).view(-1)[:3], x)
    integers = torch.ones(7, 3, dtype=torch.long)
    try:
        F.mse_loss(integers, x.clone().requires_grad_()).backward()
    except RuntimeError:  # torch 2.8 has no gradient for these types.
        assert_same(F.mse_loss(integers, divide(x)), F.mse_loss(integers, x))
    else:
        both(lambda x: F.mse_loss(integers, x), x)
    assert torch.zeros_like(divide(x), layout=torch.sparse_coo).shape == (7, 3)


@pytest.mark.ranks(2)
def test_what_cannot_be_followed_is_refused():
    x = divide(torch.ones(4, 2))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda w: (x @ w).sum(), (torch.ones(2),), (torch.ones(2),))


class Center(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        out = (x - x.mean(0)).tanh() * weight
        ctx.save_for_backward(out, weight)
        return out

    @staticmethod
    def backward(ctx, grad):
        out, weight = ctx.saved_tensors
        inner = grad * weight * (1 - (out / weight) ** 2)
        return inner - inner.mean(0), (grad * out / weight).sum(0)


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum(0)

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad / grad.norm()


def hooked(x):
    x = x.tanh()
    x.register_hook(lambda grad: grad - grad.mean(0))
    return Total.apply(x) * x


def with_module_hook(x):
    module = torch.nn.Tanh()
    module.register_full_backward_hook(lambda _, grads, __: (grads[0] / grads[0].abs().max(),))
    return module(x)


@pytest.mark.ranks(1, 3)
def test_custom_functions_and_hooks_see_whole_tensors():
    x, weight = torch.randn(7, 3, **DOUBLE), torch.rand(3, **DOUBLE) + 1
    both(lambda x, row: Center.apply(x, row.sum(0)), x, x.abs())
    for function in [
        lambda x: Center.apply(Center.apply(x * 2, weight), weight) * x,
        lambda x: Total.apply(h := x * x) * Total.apply(h) * h,
        lambda x: Reverse.apply(x.exp()) * x,
        lambda x: Total.apply((x * 2).relu_()),
        lambda x: (h := torch.zeros_like(x), h[:, :2].add_(x[:, 1:]), Total.apply(h))[-1],
        lambda x: checkpoint(lambda h: (h - h.mean(0)).sin(), x * 2, use_reentrant=True) * x,
        lambda x: torch.jit.trace(lambda h: h - h.mean(0), torch.ones(2, 3))(x * x),
        hooked,
        with_module_hook,
    ]:
        both(function, x)


@pytest.mark.ranks(2)
def test_a_custom_function_on_an_outdated_view_is_refused():
    h = divide(torch.randn(4, 3)).requires_grad_() * 1
    view = h[:, :2]
    h.mul_(2)
    with pytest.raises(RuntimeError, match="another view"):
        Total.apply(view).sum().backward()


@pytest.mark.ranks(1, 3)
def test_autograd_s_other_doors():
    plain, seed = torch.randn(2, 7, 3, **DOUBLE)
    results = []
    for convert in (divide, torch.clone):
        x = convert(plain)
        x.requires_grad = True
        h = x * x.sum(0)
        h.retain_grad()
        (h * h).backward(seed, retain_graph=True)
        torch.autograd.backward([h.sin()], [convert(seed)], retain_graph=True)
        kept = h.grad.clone()
        (grad,) = torch.autograd.grad(h, x, torch.ones_like(h), create_graph=True)
        grad.norm().backward()
        with torch.no_grad():
            x -= 0.1 * x.grad
        results.append((kept, grad, x.grad.clone(), x.data))
        x.grad = None
        assert x.is_leaf and x.grad is None and h.grad_fn is not None
    assert_same(*results)


@pytest.mark.ranks(2, 3)
def test_random_values_ignore_the_number_of_ranks():
    alone = [torch.distributed.new_group([r]) for r in range(size())][rank()]
    data = Data(x=torch.ones(4001, 5, **DOUBLE))
    results = []
    for group in (None, alone):
        torch.manual_seed(1)
        x = pn.FeatureSlicedData.from_data(data, group=group).x
        drawn = [
            F.dropout(x, 0.25),
            torch.nn.Dropout(0.25, inplace=True)(x.clone()),
            torch.randn_like(x),
            torch.rand_like(x),
            x.clone().normal_(1, 2),
            x.clone().uniform_(-1, 1),
            torch.bernoulli(x * 0.3),
            F.alpha_dropout(x * 0, 0.5, True),
        ]
        results.append([*map(whole, drawn), torch.rand(1)])
    assert_same(*results, tol=0)
    moments = [(1, 0.577), (1, 0.577), (0, 1), (0.5, 0.289), (1, 2), (0, 0.577), (0.3, 0.458)]
    for values, (mean, std) in zip(results[0], moments, strict=False):
        assert abs(values.mean() - mean) < 0.03 * std and abs(values.std() / std - 1) < 0.03


@pytest.mark.ranks(2)
def test_dropout_saves_no_mask():
    x, saved = divide(torch.ones(50, 4)).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = F.dropout(x, 0.5)
    out.sum().backward()
    assert saved == []
    assert_same(x.grad, out.full())
    assert F.dropout(x, 0.5, training=False) is x and not F.dropout(x, 1.0).any()
    with pytest.raises(ValueError, match=r"1\.5"):
        F.dropout(x, 1.5)
