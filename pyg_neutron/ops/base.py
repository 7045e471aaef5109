"""`EdgeOp`, and the `Tile` that it reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import _compat
from ..graph import Split
from ..kernels import memory
from ..kernels.dense import refuse_second_derivative

Piece = Sequence[slice]  # Ranges of a result's rows that leave together, one after another.


class Tile:
    """The rows and columns of an input that this rank works on.

    Here they are all present. The engine has a subclass whose rows arrive in the parts of `split`.
    """

    split: Split | None = None
    is_scaled = False  # Whether the senders have applied the op's `source_scale`.

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def is_ready(self, part: int) -> bool:
        return True

    def wait(self, part: int | None = None) -> Tensor:
        """The tensor, once the parts up to this one have arrived, or by default all."""
        return self.tensor

    def wait_for(self, piece: int) -> Tensor:
        """The tensor, once it has all rows that a piece of the result depends on."""
        return self.wait()

    def arrivals(self) -> Iterator[slice]:
        """Each range of rows, once it has arrived."""
        yield slice(0, len(self.tensor))

    def to(self, dtype: torch.dtype) -> Tile:
        return self if self.tensor.dtype == dtype else Tile(self.wait().to(dtype))


class EdgeOp:
    """A reduction over the edges into each target, for one call of a layer.

    Its inputs have a row for each source, except that the last has one for each target if it
    `takes_targets`. Both passes hand out their results piece by piece, so that each piece can
    travel while the next is computed. They empty the list of their tiles, to free those early.
    """

    name = "This layer"
    num_sources: int
    num_targets: int
    takes_targets = False
    weights: Sequence[Tensor] = ()
    learns = True  # Whether backward will run.
    keeps_result = False  # Whether backward reads the result, which must then not be written to.

    saved: Sequence[Tensor | None] = ()  # What forward leaves for backward.
    grad_weights: Sequence[Tensor | None] = ()  # Complete once backward is exhausted.
    grad_target: Tensor | None = None  # Complete once backward has handed out a piece.

    def forward(
        self, tiles: list[Tile], pieces: Sequence[Piece], dtype: torch.dtype
    ) -> Iterator[Tensor]:
        """Yields each piece of the result. The caller converts it to `dtype` if need be."""
        raise NotImplementedError

    def backward(self, tiles: list[Tile], pieces: Sequence[Piece]) -> Iterator[list[Tensor]]:
        """From the result's gradient, yields each piece of the gradients on the sources."""
        raise NotImplementedError


def all_rows(count: int) -> list[Piece]:
    """The pieces of a result that is not cut."""
    return [[slice(0, count)]]


def new_piece(piece: Piece, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return memory.empty((sum(rows.stop - rows.start for rows in piece), *shape), like, dtype)


def places(piece: Piece, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each range of a piece, with its rows of the piece's tensor `x`."""
    blocks = [x] if len(piece) == 1 else x.split([rows.stop - rows.start for rows in piece])
    return zip(piece, blocks, strict=False)


def take(x: Tensor, piece: Piece) -> Tensor:
    """The rows of a piece, from a tensor that has all rows."""
    if len(piece) == 1:
        return x if piece[0] == slice(0, len(x)) else x[piece[0]]
    return torch.cat([x[:0], *(x[rows] for rows in piece)])


def on_tile(op: EdgeOp, inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Runs an op on tensors that are all here. It is differentiable once."""
    tensors = (*inputs, *op.weights)
    op.learns = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return _OnTile.apply(op, dtype, *tensors)


class _OnTile(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: EdgeOp, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        tiles = [Tile(x) for x in tensors[: len(tensors) - len(op.weights)]]
        (out,) = op.forward(tiles, all_rows(op.num_targets), dtype)
        ctx.op = op
        ctx.save_for_backward(*op.saved)
        op.saved = op.weights = ()
        return out.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        op = ctx.op
        refuse_second_derivative(op.name)
        op.saved = ctx.saved_tensors
        (grads,) = op.backward([Tile(grad)], all_rows(op.num_sources))
        grads = [*grads, *[op.grad_target] * op.takes_targets, *op.grad_weights]
        op.saved, op.grad_weights, op.grad_target = (), (), None
        return None, None, *grads


class Differentiated(EdgeOp):
    """Any differentiable `function(*inputs, *weights)` of whole tiles, as an op.

    It begins when all rows have arrived, and its result leaves when it has ended.
    """

    def __init__(
        self, function: Callable[..., Tensor], weights: Sequence[Tensor], takes_targets: bool
    ) -> None:
        self.function, self.weights, self.takes_targets = function, weights, takes_targets

    def forward(
        self, tiles: list[Tile], pieces: Sequence[Piece], dtype: torch.dtype
    ) -> Iterator[Tensor]:
        inputs = [tile.wait() for tile in tiles]
        tiles.clear()
        leaves = [x.detach().requires_grad_(self.learns) for x in inputs]
        leaves += [x.detach().requires_grad_(self.learns and x.requires_grad) for x in self.weights]
        with torch.set_grad_enabled(self.learns):
            out = self.function(*leaves)
            if self.learns:
                self.leaves, self.end = leaves, get_gradient_edge(out.view_as(out))
        del inputs, leaves
        for piece in pieces:
            yield take(out.detach(), piece)

    def backward(self, tiles: list[Tile], pieces: Sequence[Piece]) -> Iterator[list[Tensor]]:
        learned = [x for x in self.leaves if x.requires_grad]
        seed = tiles.pop().wait()
        found = iter(torch.autograd.grad([self.end], learned, [seed], _compat.retains_graph()))
        count = len(self.leaves) - len(self.weights)
        grads = [next(found) for _ in range(count)]
        self.grad_weights = [next(found) if x.requires_grad else None for x in self.leaves[count:]]
        self.grad_target = grads.pop() if self.takes_targets else None
        del seed, found
        for piece in pieces:
            yield [take(grad, piece) for grad in grads]


def repeat(hop: Callable[[int, Tensor], Tensor], x: Tensor, hops: int, teleport: float) -> Tensor:
    """`z = (1 - teleport) * hop(k, z) + teleport * x` for each `k`, from `z = x`."""
    z = x
    for k in range(hops):
        z = hop(k, z)
        z = z.lerp(x.to(z.dtype), teleport) if teleport else z
    return z
