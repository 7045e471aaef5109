"""Seeded random chains of operations, on NodeTensors and on plain tensors."""

import random

import pytest
import torch
import torch.nn.functional as F

from support import DOUBLE, assert_same, divide, effort, partitioned


class Draw:
    """Operands that are the same in both runs of a chain, and whose gradients are compared."""

    def __init__(self, seed, convert):
        self.random, self.convert, self.leaves = random.Random(seed), convert, []
        self.generator = torch.Generator().manual_seed(seed)

    def plain(self, *shape):
        self.leaves.append(torch.randn(shape, generator=self.generator, **DOUBLE).requires_grad_())
        return self.leaves[-1]

    def nodes(self, *shape):
        x = self.plain(*shape)
        if shape:
            self.leaves[-1] = self.convert(x)
        return self.leaves[-1]

    def against(self, x):
        """Something to broadcast against `x`."""
        n, last = x.size(0), x.size(-1)
        shapes = [x.shape, (last,), (n, *[1] * (x.dim() - 1)), (1, *x.shape[1:]), (), (2, *x.shape)]
        shapes += [(n,), (n, 1)]
        return self.random.choice([self.plain, self.nodes])(*self.random.choice(shapes))

    def dim(self, x):
        return self.random.randrange(-x.dim(), x.dim())

    def dims(self, x):
        return self.random.choice([self.dim(x), self.dim(x), (0, -1), None])

    def mask(self, *shape):
        mask = torch.rand(shape, generator=self.generator) < 0.6
        return self.convert(mask) if self.flag() else mask

    def ids(self, n, *shape, low=0):
        return torch.randint(low, max(n, 1), shape, generator=self.generator)

    def span(self, n):
        ends = [self.random.choice([None, self.random.randint(-n - 1, n + 1)]) for _ in range(2)]
        return slice(*ends, self.random.choice([None, 2, 3]))

    def flag(self):
        return self.random.random() < 0.5

    def index(self, x):
        """Any index."""
        pick = [
            lambda n: slice(None),
            lambda n: slice(None),
            self.span,
            lambda n: self.random.randrange(-n, n) if n else None,
            self.mask,
            lambda n: self.ids(n, 3, low=-n),
            lambda n: self.ids(n, 3).tolist(),
            lambda n: self.random.choice([None, ...]),
        ]
        parts = [self.random.choice(pick)(n) for n in x.shape[: self.random.randint(1, x.dim())]]
        return tuple(parts) if len(parts) > 1 or self.flag() else parts[0]


def assigned(x, index, make):
    x = x.clone()
    x[index] = make(x[index])
    return x


def edited(x, view, edit):
    x = x.clone()
    edit(view(x))
    return x


def seen_through(x, view, edit):
    x = x.clone()
    found = view(x)
    edit(x)
    return found * 1


def augmented(x, index):
    x = x.clone()
    x[index] += 1.5
    return x


def pair(result):
    return result[0] + result[1]


OPERATIONS = {
    "add": lambda x, d: x + d.against(x),
    "rsub": lambda x, d: d.against(x) - x,
    "mul": lambda x, d: torch.mul(input=d.against(x), other=x),
    "scalars": lambda x, d: 2 / (1.5 + x**2) - x,
    "unary": lambda x, d: d.random.choice([F.elu, torch.tanh, F.gelu, F.softplus])(x),
    "where": lambda x, d: torch.where(x > 0, d.against(x), x),
    "maximum": lambda x, d: torch.max(x, d.against(x)),
    "addcmul": lambda x, d: torch.addcmul(d.against(x), x, d.against(x), value=0.5),
    "masked_fill": lambda x, d: x.masked_fill(d.mask(x.size(-1)), 2.0),
    "add_": lambda x, d: x.clone().add_(d.against(x)),
    "plain add_": lambda x, d: d.plain(*x.shape).clone().mul_(x),
    "relu_": lambda x, d: F.leaky_relu(x * 1, inplace=True),
    "copy_": lambda x, d: x.clone().copy_(d.against(x)) + x,
    "out": lambda x, d: x + torch.exp(x.detach().tanh(), out=torch.zeros_like(x)),
    "sum": lambda x, d: x.sum(d.dims(x), keepdim=d.flag()),
    "center": lambda x, d: x - x.mean(d.dims(x), keepdim=d.flag()),
    "amax": lambda x, d: (x - x.detach() + x.detach().round()).amax(d.dims(x) or (), d.flag()),
    "max": lambda x, d: pair(x.max(d.dim(x), d.flag())),
    "min": lambda x, d: x * x.min(),
    "argmax": lambda x, d: x * x.round().argmax(d.dim(x), True),
    "var": lambda x, d: x.var(d.dims(x), correction=0, keepdim=d.flag()),
    "std": lambda x, d: (x + d.plain(*x.shape)).std(d.dim(x), False, d.flag()),
    "norm": lambda x, d: x.norm(d.random.choice([1, 2, 3]), d.dims(x), d.flag()),
    "linalg": lambda x, d: torch.linalg.norm(x, d.random.choice([None, 1]), d.dims(x)),
    "any": lambda x, d: x * (x > 1).any(d.dim(x), True) + (x > -1).all() + (x > 0).sum(),
    "logsumexp": lambda x, d: x.logsumexp(d.dim(x)),
    "softmax": lambda x, d: F.softmax(x, dim=d.dim(x)),
    "cumsum": lambda x, d: torch.cumsum(x, d.dim(x)),
    "sort": lambda x, d: pair(x.sort(dim=d.dim(x), stable=True)),
    "normalize": lambda x, d: F.normalize(x + d.plain(*x.shape), dim=d.dim(x)),
    "roll": lambda x, d: x.roll(1, d.dim(x)).flip(d.dim(x)),
    "cat": lambda x, d: torch.cat([d.plain(*x.shape), x, d.nodes(*x.shape)], d.dim(x)),
    "stack": lambda x, d: torch.stack([x, x.sin()], d.random.randint(-x.dim() - 1, x.dim())),
    "chunk": lambda x, d: x.chunk(2, d.dim(x))[-1],
    "unbind": lambda x, d: x.unbind(d.dim(x))[0],
    "view": lambda x, d: x.reshape(
        d.random.choice([(-1,), (len(x), -1), (-1, 2), (1, -1), (-1, 1)])
    ),
    "view_as": lambda x, d: x.flatten().view_as(x) + d.plain(x.numel()).reshape_as(x),
    "flatten": lambda x, d: x.flatten(d.dim(x)),
    "squeeze": lambda x, d: x.squeeze() if d.flag() else x.squeeze(d.dim(x)),
    "unsqueeze": lambda x, d: x.unsqueeze(d.dim(x)),
    "transpose": lambda x, d: x.transpose(d.dim(x), d.dim(x)),
    "permute": lambda x, d: x.permute(d.random.sample(range(x.dim()), x.dim())),
    "expand": lambda x, d: x[..., None].expand(*x.shape, 2),
    "repeat": lambda x, d: x.repeat([d.random.randint(1, 2) for _ in x.shape]),
    "linear": lambda x, d: F.linear(x, d.plain(3, x.size(-1)), d.plain(3)),
    "node weights": lambda x, d: F.linear(x, d.nodes(3, x.size(-1))),
    "matmul": lambda x, d: x @ d.random.choice([d.plain, d.nodes])(x.size(-1), 2),
    "rmatmul": lambda x, d: d.plain(2, len(x)) @ x,
    "square": lambda x, d: x @ x,
    "gram": lambda x, d: x.mT @ x,
    "einsum": lambda x, d: torch.einsum("...i,...i->...", x, x),
    "layer_norm": lambda x, d: F.layer_norm(x, x.shape[-1:], d.plain(x.size(-1)), eps=0.1),
    "batch_norm": lambda x, d: F.batch_norm(x, None, None, d.plain(x.size(1)), None, True, eps=0.1),
    "pad": lambda x, d: F.pad(x, (1, 2)),
    "loss": lambda x, d: F.smooth_l1_loss(
        x, d.plain(*x.shape), reduction=d.random.choice(["none", "sum"])
    ),
    "gather": lambda x, d: x.gather(dim := d.dim(x), d.ids(x.size(dim), *x.shape)),
    "index_select": lambda x, d: x.index_select(dim := d.dim(x), d.ids(x.size(dim), 4)),
    "pool": lambda x, d: d.plain(2, *x.shape[1:]).index_add(0, d.ids(2, len(x)), x),
    "getitem": lambda x, d: x[d.index(x)],
    "getitem again": lambda x, d: x[d.index(x)],
    "rows": lambda x, d: x[d.mask(len(x))],
    "elements": lambda x, d: x[d.mask(*x.shape)],
    "other rows": lambda x, d: x[1:] - x[:-1],
    "set number": lambda x, d: assigned(x, d.index(x), lambda old: 3.0),
    "set rows": lambda x, d: assigned(x, d.mask(len(x)), lambda old: old.sin()),
    "set masked": lambda x, d: assigned(x, d.mask(len(x)), d.against),
    "set slice": lambda x, d: assigned(x, d.span(len(x)), d.against),
    "augmented": lambda x, d: augmented(x, d.index(x)),
    "index_add_": lambda x, d: x.clone().index_add_(0, d.ids(len(x), 2), d.plain(2, *x.shape[1:])),
    "edit a part": lambda x, d: edited(x, lambda y: y[d.index(y)], lambda v: v.mul_(2)),
    "edit a transpose": lambda x, d: edited(x, lambda y: y.transpose(0, -1)[0], torch.tanh_),
    "edit a copy": lambda x, d: edited(x, lambda y: y[..., ::2].contiguous(), torch.tanh_),
    "edit under a view": lambda x, d: seen_through(x, lambda y: y[d.index(y)], lambda y: y.mul_(3)),
}


def run(seed, names, convert):
    """Skips a step that torch refuses, which it must do for both kinds of tensor."""
    draw = Draw(seed, convert)
    x = start = draw.nodes(*draw.random.choice([(5, 5), (7, 4), (3, 3), (6, 2, 3), (1, 4), (6,)]))
    steps = []
    for name in names:
        try:
            x = OPERATIONS[name](x if x.dim() and 0 < x.numel() < 500 else start, draw)
            steps.append((name, x.detach().clone()))
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            steps.append((name, error))
    loss = (x * draw.plain(*x.shape)).sum()
    return steps, torch.autograd.grad(loss, draw.leaves, allow_unused=True)


@pytest.mark.ranks(1, 2, 3, 4)
def test_random_chains(ranks):
    check_chains(range(1000 * ranks, 1000 * ranks + effort(400)), divide)


@pytest.mark.ranks(2, 3)
def test_random_chains_on_partitioned_rows(ranks):
    check_chains(range(7000 * ranks, 7000 * ranks + effort(400)), partitioned)


def check_chains(seeds, convert):
    ran = set()
    for seed in seeds:
        names = random.Random(-seed).choices(list(OPERATIONS), k=4)
        (expected, grads), (actual, ours) = (run(seed, names, f) for f in (lambda x: x, convert))
        for (name, wanted), (_, found) in zip(expected, actual, strict=True):
            what = f"seed {seed}, {name} in {names}"
            failed = isinstance(wanted, Exception)
            assert failed == isinstance(found, Exception), f"{what}: {wanted!r} but {found!r}"
            if not failed:
                assert_same(found, wanted, 1e-9, what)
                ran.add(name)
        assert_same(ours, grads, 1e-9, f"seed {seed}, gradients of {names}")
    assert len(ran) > 0.9 * len(OPERATIONS)
