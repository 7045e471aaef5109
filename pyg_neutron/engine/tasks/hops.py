"""The two ways in which a rank runs attention's hops in a chain, range by range of nodes.

Forward is `start`, then `forward` for each range. Backward is `start_backward`, `by_target` for
each range, `earlier_hops`, and `by_source` for each range. It replaces attributes and changes none
in place, so a shallow copy can run it while the original stays for another time.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING

from torch import Tensor

from ... import kernels
from ...graph.attention import AttentionGraph
from ...kernels import memory
from ...kernels.keys import EdgeDropout, Keys
from ..attend import dropped

if TYPE_CHECKING:
    from ...kernels.cuda.one_pass import OnePass

Branch = Callable[[Tensor, slice], None]  # Takes the teleport's share out of rows of a gradient.


def _like(x: Tensor, count: int | None = None) -> Tensor:
    return memory.empty((len(x) if count is None else count, *x.shape[1:]), x)


class InOnePass:
    """One hop on a GPU, which keeps nothing for an edge."""

    is_local = True  # A range of targets needs only its own neighbours.

    def __init__(self, graph: AttentionGraph, run: OnePass, keeps: bool) -> None:
        assert run.value is not None
        self.graph, self.run, self.indexed = graph, run, run.dropout is not None
        self.stats = run.new_stats()
        self.out = _like(run.value, graph.num_targets if keeps else 0)

    def start(self) -> None:
        pass

    def for_backward(self) -> InOnePass:
        return self

    def forward(self, rows: slice, out: Tensor) -> None:
        edges = self.graph.neighbours(False, self.indexed).rows(rows.start, rows.stop)
        self.run.forward(edges, self.stats, out)
        if len(self.out):
            self.out[rows] = out

    def start_backward(self, grad: Tensor, grad_att: Tensor) -> None:
        self.grad, self.grad_att = grad, grad_att
        self.grad_target = _like(self.run.keys.target)

    def by_target(self, rows: slice) -> None:
        edges = self.graph.neighbours(False, self.indexed).rows(rows.start, rows.stop)
        grad_target, grad_att = self.run.by_target(edges, self.stats, self.out[rows], self.grad)
        self.grad_target[rows] = grad_target
        self.grad_att += grad_att

    def earlier_hops(self, branch: Branch) -> None:
        del self.out

    def by_source(self, rows: slice, value: Tensor, source: Tensor, target: Tensor) -> None:
        """Adds the gradients of these rows to the three tensors."""
        edges = self.graph.neighbours(True, self.indexed).rows(rows.start, rows.stop)
        grad_source, grad_value = self.run.by_source(edges, self.stats, self.grad)
        source += grad_source
        target += self.grad_target[rows]
        if grad_value is not None:
            value += grad_value


class WithWeights:
    """Any number of hops, with a weight kept for each edge and head."""

    def __init__(
        self,
        graph: AttentionGraph,
        keys: Keys,
        value: Tensor,
        dropout: EdgeDropout | None,
        hops: int,
        teleport: float,
        keeps: bool,
    ) -> None:
        self.graph, self.keys, self.dropout = graph, keys, dropout
        self.hops, self.teleport, self.keeps = hops, teleport, keeps
        self.is_local = hops == 1 and dropout is None  # Then one kernel does all phases of a range.
        self.kernel = kernels.attention(value)
        self.alpha = memory.empty((graph.num_edges, value.size(1)), value)
        self.inputs = [value]  # Of each hop.

    def _dropped(self, weights: Tensor) -> Tensor:
        return weights if self.dropout is None else dropped(weights, self.dropout)

    def start(self) -> None:
        """All but the last hop."""
        if self.is_local:
            return
        a, run, value = self.graph.matrix, self.kernel.attention_forward, self.inputs[0]
        run(a, self.alpha, self.keys, True, None, None)
        self.weights = self._dropped(self.alpha)
        for _ in range(self.hops - 1):
            run(a, self.weights, None, False, self.inputs[-1], z := _like(value))
            self.inputs.append(z.lerp_(value, self.teleport) if self.teleport else z)
            self.inputs = self.inputs if self.keeps else self.inputs[-1:]

    def for_backward(self) -> WithWeights:
        """Without the dropped weights, which are computed again."""
        kept = copy(self)
        kept.weights = self.alpha
        return kept

    def forward(self, rows: slice, out: Tensor) -> None:
        a, run = self.graph.matrix.rows(rows.start, rows.stop), self.kernel.attention_forward
        if self.is_local:
            run(a, self.alpha, self.keys, True, self.inputs[-1], out)
        else:
            run(a, self.weights, None, False, self.inputs[-1], out)

    def start_backward(self, grad: Tensor, grad_att: Tensor) -> None:
        self.grad, self.grad_att = grad, grad_att
        self.grad_edges, self.gated_target = _like(self.alpha), _like(self.keys.target)

    def by_target(self, rows: slice) -> None:
        a, run = self.graph.matrix.rows(rows.start, rows.stop), self.kernel.attention_by_target
        if self.is_local:
            gated = self.gated_target[rows]
            run(a, self.alpha, self.grad_edges, self.keys, gated, self.inputs[-1], self.grad)
        else:
            run(a, None, self.grad_edges, None, None, self.inputs[-1], self.grad)

    def earlier_hops(self, branch: Branch) -> None:
        graph, kernel = self.graph, self.kernel
        self.weights, self.inputs = self._dropped(self.alpha), self.inputs[:-1]
        while self.inputs:
            later, self.grad, more = self.grad, _like(self.grad), _like(self.alpha)
            kernel.attention_by_source(
                graph.transposed, self.weights, more, None, None, later, self.grad
            )
            branch(self.grad, slice(None))
            kernel.attention_by_target(
                graph.matrix, None, more, None, None, self.inputs.pop(), self.grad
            )
            self.grad_edges += more
            del later, more
        if not self.is_local:
            self.grad_edges = self._dropped(self.grad_edges)
            kernel.attention_by_target(
                graph.matrix, self.alpha, self.grad_edges, self.keys, self.gated_target, None, None
            )

    def by_source(self, rows: slice, value: Tensor, source: Tensor, target: Tensor) -> None:
        """Adds the gradients of these rows to the three tensors."""
        keys, count = self.keys, rows.stop - rows.start
        grad_value, gated_source = _like(self.grad, count), _like(keys.source, count)
        self.kernel.attention_by_source(
            self.graph.transposed.rows(rows.start, rows.stop),
            *(self.weights, self.grad_edges, keys, gated_source, self.grad, grad_value),
        )
        value += grad_value
        # As in `fused`, the kernels leave out the factor `att`, whose own gradient follows.
        for total, x, gated in (
            (source, keys.source[rows], gated_source),
            (target, keys.target[rows], self.gated_target[rows]),
        ):
            total.addcmul_(gated, keys.att)
            self.grad_att += gated.mul_(x).sum(0)
