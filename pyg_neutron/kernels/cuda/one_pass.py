"""Launches the attention kernels. All tensors are contiguous.

`att` and `weight` are float32 or float64, which sums are kept in. Other inputs may be half types.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..counter import Key
from ..keys import EdgeDropout, KeyGradients, Keys, Neighbours
from ..matrix import Matrix
from . import triton_attention as kernels
from .compiler import cdiv, launch, power_of_two
from .csr import expand
from .segments import Segments, segments_of
from .triton_random import as_bits, dropout_arguments
from .triton_spmm import VECTOR, join_pieces

FEATURE_PROGRAMS = 1024  # Enough to fill a GPU. Each keeps a sum of the size of `weight`.
_NO_DROPOUT = EdgeDropout(0.0, Key(0, 0), 0, 0)
_compiled: set[Any] = set()


class OnePass(NamedTuple):
    """Scores, softmax, dropout and the weighted sum, with nothing kept for an edge.

    Each method works on the rows of its `edges`, which may be a range of all rows. The results
    have just those rows. `stats` has a few numbers for every target and head.
    """

    keys: Keys
    value: Tensor | None  # It may be `keys.source` itself.
    dropout: EdgeDropout | None = None

    @property
    def is_shared(self) -> bool:
        return self.value is self.keys.source

    def new_stats(self) -> Tensor:
        return self.keys.att.new_empty(*self.keys.target.shape[:2], kernels.STATS.value)

    def forward(self, edges: Neighbours, stats: Tensor, out: Tensor) -> None:
        segments = segments_of(edges.matrix)
        heads, width = out.shape[1:]
        scratch = segments.scratch(out, heads, width, dtype=stats.dtype)
        scratch_stats = segments.scratch(out, heads, 2, dtype=stats.dtype)
        results = (None, out, stats, scratch, scratch_stats)
        self._launch(kernels.forward_kernel, edges, segments, *results)
        if segments.num_pieces:
            launch(
                kernels.join_softmax_kernel,
                (segments.cut_row.numel(), heads, cdiv(width, 64)),
                *(segments.cut_row, segments.cut_ptr, scratch, scratch_stats),
                *(edges.matrix.first_row, out, stats, heads, width),
                num_warps=1,
            )

    def by_target(
        self,
        edges: Neighbours,
        stats: Tensor,
        out: Tensor,
        grad_out: Tensor,
        grad_scores: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the targets' keys and of `att`. `grad_out` has all targets.

        With features, it also fills `grad_scores` for `feature_gradients`.
        """
        segments = segments_of(edges.matrix)
        grad_target, scratch = self._results(edges, segments, self.keys.target)
        # A row for each segment, and not each program, so that their order changes no bit.
        grad_att = stats.new_empty(segments.total, *self.keys.att.shape)
        self._launch(
            kernels.backward_kernel,
            edges,
            segments,
            *(None, grad_scores, out, grad_out, stats),
            *(grad_target, scratch, None, None, grad_att, segments.total - segments.num_pieces),
            BY_SOURCE=False,
        )
        join_pieces(segments, scratch, grad_target)
        return grad_target, grad_att.sum(0)

    def by_source(
        self, edges: Neighbours, stats: Tensor, grad_out: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the sources' keys and of the values, once `by_target` has done all rows.

        If those are one tensor, the first has the sum and the second is `None`.
        """
        assert self.value is not None
        segments = segments_of(edges.matrix)
        grad_source, scratch = self._results(edges, segments, self.keys.source)
        grad_value = scratch_value = None
        if not self.is_shared:
            grad_value, scratch_value = self._results(edges, segments, self.value)
        self._launch(
            kernels.backward_kernel,
            edges,
            segments,
            *(edges.position, None, None, grad_out, stats),
            *(grad_source, scratch, grad_value, scratch_value, None, 0),
            BY_SOURCE=True,
        )
        join_pieces(segments, scratch, grad_source)
        if grad_value is not None and scratch_value is not None:
            join_pieces(segments, scratch_value, grad_value)
        return grad_source, grad_value

    def feature_gradients(self, a: Matrix, grad_scores: Tensor) -> tuple[Tensor | None, Tensor]:
        """The gradients of `features`, if they need one, and of `weight` but for a factor `att`."""
        source, target, att, slope, features, weight = self.keys
        assert features is not None and weight is not None
        (count, edge_dim), (heads, depth) = features.shape, att.shape
        padded = max(16, power_of_two(edge_dim))
        channels = max(16, min(2048 // padded, power_of_two(heads * depth)))
        edges = 32 if padded <= 64 else 16
        programs = max(1, min(FEATURE_PROGRAMS, cdiv(count, edges)))
        sums = att.new_empty(programs, edge_dim, heads, depth)
        grad_features = att.new_zeros(features.shape) if features.requires_grad else None
        row, by_feature = expand(a.rowptr, count), _by_feature(weight)
        for first_channel in range(0, heads * depth, channels):
            launch(
                kernels.features_kernel,
                (programs,),
                *(row, a.col, count, source, target, att, as_bits(slope), features, by_feature),
                *(grad_scores, sums, grad_features, first_channel),
                *(heads, depth, edge_dim, edges, channels, padded),
                num_stages=1,
            )
        return grad_features, sums.sum(0).permute(1, 2, 0)

    def _results(
        self, edges: Neighbours, segments: Segments, like: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A gradient for the rows of `edges`, and the buffer for its pieces."""
        shape = like.shape[1:]
        scratch = segments.scratch(like, *shape, dtype=self.keys.att.dtype)
        return like.new_empty(edges.matrix.num_rows, *shape), scratch

    def _launch(
        self, kernel: Any, edges: Neighbours, segments: Segments, *results: Any, **flags: Any
    ) -> None:
        if segments.total == 0:
            return
        source, target, att, slope, features, weight = self.keys
        a, dropout = edges.matrix, self.dropout or _NO_DROPOUT
        heads, depth = att.shape
        gathered = source if self.value is None else self.value
        width = gathered.size(2)
        tile = tile_for(heads, max(depth, width), gathered.itemsize)
        launch(
            kernel,
            (cdiv(segments.total, tile.segments), heads // tile.heads),
            *segments.arguments,
            *(a.col, a.rowptr if edges.adds_loops else None, a.first_row),
            *(source, target, att, as_bits(slope)),
            *(features, None if weight is None else _by_feature(weight), self.value),
            *(dropout.start, dropout.head_step, *dropout_arguments(dropout.key, dropout.p)),
            *results,
            *(heads, depth, width, 0 if features is None else features.size(1)),
            *(self.is_shared, self.dropout is not None),
            *(power_of_two(depth), power_of_two(width)),
            *(tile.segments, tile.heads, tile.unroll if features is None else 1),
            num_warps=tile.warps,
            **flags,
        )


class HeadBlock(NamedTuple):
    segments: int
    heads: int
    unroll: int
    warps: int


def tile_for(heads: int, width: int, itemsize: int) -> HeadBlock:
    """One warp with a vector in each thread and as many heads as fit won a sweep on an H100."""
    padded, warp = power_of_two(width), 32 * VECTOR // itemsize
    rows = min(16, max(1, warp // padded))  # With more, Triton converts layouts in the loop.
    together = min(rows, heads & -heads)
    warps = min(16, max(1, padded // (2 * warp)))
    return HeadBlock(rows // together, together, 4 if padded <= warp else 2, warps)


def _by_feature(weight: Tensor) -> Tensor:
    return weight.permute(2, 0, 1).contiguous()


def one_pass(
    keys: Keys, value: Tensor, dropout: EdgeDropout | None, adds_loops: bool, learns: bool
) -> type[OnePass]:
    """Compiles the kernels for such inputs, on a graph of one node, so none can fail halfway."""
    is_shared = value is keys.source
    kinds = [(x.dtype, x.shape[1:], x.device) for x in (*keys.tensors(), value)]
    features_learn = keys.features is not None and keys.features.requires_grad
    signature = (*kinds, is_shared, dropout is None, adds_loops, learns, features_learn)
    if signature not in _compiled:
        _rehearse(keys, None if is_shared else value, dropout, adds_loops, learns)
        _compiled.add(signature)
    return OnePass


@torch.no_grad()
def _rehearse(
    keys: Keys, value: Tensor | None, dropout: EdgeDropout | None, adds_loops: bool, learns: bool
) -> None:
    def zeros(x: Tensor, count: int = 1) -> Tensor:
        return x.new_zeros(count, *x.shape[1:])

    count = 65  # So that the row is cut.
    col = keys.att.new_zeros(count, dtype=torch.int32)
    matrix = Matrix(torch.arange(2, device=col.device) * count, col)
    features = keys.features
    if features is not None:
        features = zeros(features, count).requires_grad_(features.requires_grad)
    keys = keys._replace(source=zeros(keys.source), target=zeros(keys.target), features=features)
    value = keys.source if value is None else zeros(value)
    run, edges = OnePass(keys, value, dropout), Neighbours(matrix, None, adds_loops)
    stats, out = run.new_stats(), keys.att.new_empty(value.shape)
    run.forward(edges, stats, out)
    if learns:
        grad_scores = None if features is None else out.new_empty(count, len(keys.att))
        run.by_target(edges, stats, out, value, grad_scores)
        indexed = features is not None or dropout is not None
        run.by_source(edges._replace(position=col if indexed else None), stats, value)
        if grad_scores is not None:
            run.feature_gradients(matrix, grad_scores)


def score_edges(a: Matrix, keys: Keys, scores: Tensor) -> None:
    results = (scores, None, None, None, None)
    OnePass(keys, None)._launch(kernels.forward_kernel, Neighbours(a), segments_of(a), *results)


def sum_gates(edges: Neighbours, keys: Keys, grad_scores: Tensor, gated: Tensor) -> None:
    segments = segments_of(edges.matrix)
    scratch = segments.scratch(gated, *gated.shape[1:], dtype=gated.dtype)
    OnePass(keys, None)._launch(
        kernels.backward_kernel,
        edges,
        segments,
        *(edges.position, grad_scores, None, None, None),
        *(gated, scratch, None, None, None, 0),
        BY_SOURCE=edges.position is not None,
    )
    join_pieces(segments, scratch, gated)


def score_gradients(
    a: Matrix, transposed: Callable[[], Neighbours], keys: Keys, grad_scores: Tensor
) -> KeyGradients:
    assert keys.weight is not None
    grad_source, grad_target = torch.empty_like(keys.source), torch.empty_like(keys.target)
    sum_gates(Neighbours(a), keys, grad_scores, grad_target)
    sum_gates(transposed(), keys, grad_scores, grad_source)
    grad_features, gated = OnePass(keys, None).feature_gradients(a, grad_scores)
    # The leaky ReLU of `z` is `z` times its derivative, and `z` is a sum of three terms.
    grad_att = (keys.weight * gated).sum(2)
    for x, grad in ((keys.source, grad_source), (keys.target, grad_target)):
        grad_att += (x * grad).sum(0)
        grad.mul_(keys.att)
    return KeyGradients(
        grad_source, grad_target, grad_att, grad_features, gated * keys.att[..., None]
    )
