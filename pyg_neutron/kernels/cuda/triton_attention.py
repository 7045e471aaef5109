"""The Triton kernels of GAT and GATv2, over segments.

A program takes `R` segments and `B` of the `H` heads, and has a *lane* for each such pair. A head
has `DEPTH` channels in its keys and `WIDTH` in its values, and `D` and `W` are the powers of two at
or above those. Forward runs an online softmax, and keeps the log-sum-exp of each target and head.
Backward computes each weight again from that, in a pass by target and in a pass by source.

The log-sum-exp is kept in two parts, the peak score and the inverse of the sum below it. Their sum
would lose the second part beside a masked score such as -1e9.

Inputs have a row for every node, and the segments' rows begin at `first_row`. Results have rows for
the segments alone. An argument that is `None` leaves its part out of the compiled kernel:

- `rowptr` adds a self-loop at the end of each row;
- `position` maps an entry to its edge, where `features`, `scores` and dropout are indexed;
- `value` is absent where only scores, or their gradients, are asked for.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .triton_random import dropout_factor, number

# The places in `stats` for a target and head. `MEAN` is `(out * grad_out).sum(-1)`.
PEAK, SHARE, MEAN, STATS = map(tl.constexpr, (0, 1, 2, 4))
_NUMBERS = ["count", "first_row", "slope", "first_edge", "head_step", "inner", "outer"]
_NUMBERS += ["threshold", "scale", "whole_rows"]


@triton.jit
def _lanes(start, length, row, slot, count, rowptr, R: tl.constexpr, B: tl.constexpr):
    """For each lane: its head, and its segment's first entry, stored entries, all entries, row."""
    lane = tl.arange(0, R * B)
    s = tl.program_id(0) * R + lane // B
    live = s < count
    first = tl.load(start + s, live, 0)
    stored = tl.load(length + s, live, 0)
    i = tl.load(row + s, live, 0).to(tl.int64)
    n = stored
    if rowptr is not None:
        n += (live & (first + stored == tl.load(rowptr + i + 1))).to(tl.int32)
    piece = tl.load(slot + s, live, -1).to(tl.int64)
    return live, tl.program_id(1) * B + lane % B, first, stored, n, i, piece


# A block has a row of channels for each lane. With one channel it has no such axis, because Triton
# would move the lanes between threads at each edge.


@triton.jit
def _load(x, index, ok, SIZE: tl.constexpr, PADDED: tl.constexpr, real: tl.constexpr):
    """The rows `index` of a matrix with `SIZE` columns."""
    if SIZE == 1:
        block = tl.load(x + index, ok, 0.0)
    else:
        d = tl.arange(0, PADDED)[None, :]
        block = tl.load(x + index[:, None] * SIZE + d, ok[:, None] & (d < SIZE), 0.0)
    return block.to(real)


@triton.jit
def _store(x, index, block, ok, SIZE: tl.constexpr, PADDED: tl.constexpr):
    if SIZE == 1:
        tl.store(x + index, block, ok)
    else:
        d = tl.arange(0, PADDED)[None, :]
        tl.store(x + index[:, None] * SIZE + d, block, ok[:, None] & (d < SIZE))


@triton.jit
def _zeros(LANES: tl.constexpr, PADDED: tl.constexpr, real: tl.constexpr):
    return tl.zeros([LANES], real) if PADDED == 1 else tl.zeros([LANES, PADDED], real)


@triton.jit
def _lowest(SHAPE: tl.constexpr, real: tl.constexpr):
    """Below every score, and finite, so that `exp(lowest - lowest)` is 1."""
    return tl.full(SHAPE, -1.7976931348623157e308 if real == tl.float64 else -3.4028234e38, real)


@triton.jit
def _sum_channels(block, SIZE: tl.constexpr):
    return block if SIZE == 1 else tl.sum(block, 1)


@triton.jit
def _times(block, factor, SIZE: tl.constexpr):
    """With one factor for each lane."""
    return block * (factor if SIZE == 1 else factor[:, None])


@triton.jit
def _with_features(
    z, features, weight, edge, ok, h,
    H: tl.constexpr, DEPTH: tl.constexpr, D: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Adds `features[edge] @ weight`, where `weight` is `[K, H, DEPTH]`."""
    for k in tl.range(K, loop_unroll_factor=8):
        feature = tl.load(features + edge * K + k, ok, 0.0).to(z.dtype)
        z += _times(_load(weight, k * H + h, h < H, DEPTH, D, z.dtype), feature, DEPTH)
    return z


@triton.jit(do_not_specialize=_NUMBERS)
def forward_kernel(
    start, length, row, slot, count, col, rowptr, first_row,
    source, target, att, slope: tl.int64, features, weight, value,
    first_edge: tl.int64, head_step: tl.int64, inner, outer, threshold, scale: tl.int64,
    scores, out, stats, scratch, scratch_stats,
    H: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr,
    SHARED: tl.constexpr, DROPS: tl.constexpr,
    D: tl.constexpr, W: tl.constexpr, R: tl.constexpr, B: tl.constexpr, U: tl.constexpr,
):  # fmt: skip
    """Writes `out` and the log-sum-exp in `stats`, or without a value the `scores`.

    With `SHARED`, the values are the sources' keys.
    """
    real: tl.constexpr = att.dtype.element_ty
    live, h, first, stored, n, i, piece = _lanes(start, length, row, slot, count, rowptr, R, B)
    node = first_row + i
    own = _load(target, node * H + h, live, DEPTH, D, real)
    a = _load(att, h, live, DEPTH, D, real)
    leak = number(slope, real)
    boost = number(scale, real)

    peak = _lowest([R * B], real)
    norm = tl.zeros([R * B], real)
    total = _zeros(R * B, W, real)
    for k in range(0, tl.max(n), U):
        for u in tl.static_range(U):
            ok = k + u < n
            edge = first + k + u
            j = tl.load(col + edge, k + u < stored, node.to(tl.int32)).to(tl.int64)
            other = _load(source, j * H + h, ok, DEPTH, D, real)
            z = own + other
            if features is not None:
                z = _with_features(z, features, weight, edge, ok, h, H, DEPTH, D, K)
            score = _sum_channels(tl.where(z > 0, z, z * leak) * a, DEPTH)
            if value is None:
                tl.store(scores + edge * H + h, score, ok)
            else:
                message = other if SHARED else _load(value, j * H + h, ok, WIDTH, W, real)
                score = tl.where(ok, score, float("-inf"))
                higher = tl.maximum(peak, score)
                fade = tl.exp(peak - higher)
                alpha = tl.exp(score - higher)
                peak = higher
                norm = norm * fade + alpha
                if DROPS:
                    place = first_edge + h * head_step + edge
                    alpha *= dropout_factor(place, inner, outer, threshold, boost)
                total = _times(total, fade, WIDTH) + _times(message, alpha, WIDTH)

    if value is not None:
        whole, cut = live & (piece < 0), piece >= 0
        share = 1 / tl.where(whole & (n > 0), norm, 1.0)  # A piece leaves this to the join.
        total = _times(total, share, WIDTH)
        _store(out, i * H + h, total, whole, WIDTH, W)
        tl.store(stats + (node * H + h) * STATS + PEAK, peak, whole)
        tl.store(stats + (node * H + h) * STATS + SHARE, share, whole)
        _store(scratch, piece * H + h, total, cut, WIDTH, W)
        tl.store(scratch_stats + (piece * H + h) * 2, peak, cut)
        tl.store(scratch_stats + (piece * H + h) * 2 + 1, norm, cut)


@triton.jit(do_not_specialize=["first_row"])
def join_softmax_kernel(
    cut_row, cut_ptr, scratch, scratch_stats, first_row, out, stats,
    H: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Joins the pieces of one cut row, for one head and 64 channels."""
    real: tl.constexpr = scratch.dtype.element_ty
    cut, h = tl.program_id(0), tl.program_id(1)
    d = tl.program_id(2) * 64 + tl.arange(0, 64)
    last = tl.load(cut_ptr + cut + 1)
    peak = _lowest([], real)
    norm = tl.zeros([], real)
    total = tl.zeros([64], real)
    for at in range(tl.load(cut_ptr + cut), last, 8):
        piece = (at + tl.arange(0, 8)).to(tl.int64)
        peaks = tl.load(scratch_stats + (piece * H + h) * 2, piece < last, float("-inf"))
        norms = tl.load(scratch_stats + (piece * H + h) * 2 + 1, piece < last, 0.0)
        mask = (piece < last)[:, None] & (d < WIDTH)[None, :]
        part = tl.load(scratch + (piece[:, None] * H + h) * WIDTH + d[None, :], mask, 0.0)
        higher = tl.maximum(peak, tl.max(peaks))
        fade = tl.exp(peak - higher)
        fades = tl.exp(peaks - higher)
        peak = higher
        norm = norm * fade + tl.sum(fades * norms)
        total = total * fade + tl.sum(fades[:, None] * part, 0)
    i = tl.load(cut_row + cut).to(tl.int64)
    tl.store(out + (i * H + h) * WIDTH + d, total / norm, d < WIDTH)
    own = stats + ((first_row + i) * H + h) * STATS
    tl.store(own + PEAK, peak, tl.program_id(2) == 0)
    tl.store(own + SHARE, 1 / norm, tl.program_id(2) == 0)


@triton.jit(do_not_specialize=_NUMBERS)
def backward_kernel(
    start, length, row, slot, count, col, rowptr, first_row,
    source, target, att, slope: tl.int64, features, weight, value,
    first_edge: tl.int64, head_step: tl.int64, inner, outer, threshold, scale: tl.int64,
    position, grad_scores, out, grad_out, stats,
    grad_key, scratch_key, grad_value, scratch_value, grad_att, whole_rows,
    H: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr,
    SHARED: tl.constexpr, DROPS: tl.constexpr,
    D: tl.constexpr, W: tl.constexpr, R: tl.constexpr, B: tl.constexpr, U: tl.constexpr,
    BY_SOURCE: tl.constexpr,
):  # fmt: skip
    """One pass of backward. With `BY_SOURCE`, the CSR is the transposed one.

    The pass by target comes first. It leaves `MEAN` in `stats`, each segment's share of the
    gradient of `att` in `grad_att`, and with features the `grad_scores`.
    With `SHARED`, `grad_key` by source includes the gradient of the values.

    Without a value, `grad_scores` is the input, and `grad_key` lacks the factor `att`.
    """
    real: tl.constexpr = att.dtype.element_ty
    live, h, first, stored, n, i, piece = _lanes(start, length, row, slot, count, rowptr, R, B)
    node = first_row + i
    own = _load(source if BY_SOURCE else target, node * H + h, live, DEPTH, D, real)
    a = _load(att, h, live, DEPTH, D, real)
    leak = number(slope, real)
    boost = number(scale, real)
    if value is not None:
        if BY_SOURCE:
            message = own if SHARED else _load(value, node * H + h, live, WIDTH, W, real)
        else:
            g = _load(grad_out, node * H + h, live, WIDTH, W, real)
            mean = _sum_channels(g * _load(out, i * H + h, live, WIDTH, W, real), WIDTH)
            peak = tl.load(stats + (node * H + h) * STATS + PEAK, live, 0.0)
            share = tl.load(stats + (node * H + h) * STATS + SHARE, live, 0.0)
            tl.store(stats + (node * H + h) * STATS + MEAN, mean, live)

    gated = _zeros(R * B, D, real)
    for_att = _zeros(R * B, D, real)
    for_value = _zeros(R * B, W, real)
    for k in range(0, tl.max(n), U):
        for u in tl.static_range(U):
            ok = k + u < n
            edge = first + k + u
            j = tl.load(col + edge, k + u < stored, node.to(tl.int32)).to(tl.int64)
            if position is not None:
                edge = tl.load(position + edge, ok, 0).to(tl.int64)
            other = _load(target if BY_SOURCE else source, j * H + h, ok, DEPTH, D, real)
            z = own + other
            if features is not None:
                z = _with_features(z, features, weight, edge, ok, h, H, DEPTH, D, K)
            gate = tl.where(z > 0, 1.0, leak)
            if value is None:
                grad_score = tl.load(grad_scores + edge * H + h, ok, 0.0)
            else:
                if BY_SOURCE:
                    g = _load(grad_out, j * H + h, ok, WIDTH, W, real)
                    peak = tl.load(stats + (j * H + h) * STATS + PEAK, ok, 0.0)
                    share = tl.load(stats + (j * H + h) * STATS + SHARE, ok, 0.0)
                    mean = tl.load(stats + (j * H + h) * STATS + MEAN, ok, 0.0)
                else:
                    message = other if SHARED else _load(value, j * H + h, ok, WIDTH, W, real)
                active = z * gate
                score = _sum_channels(active * a, DEPTH)
                # Rounding could lift a huge score above the peak.
                alpha = tl.where(ok, tl.exp(tl.minimum(score - peak, 0.0)) * share, 0.0)
                kept = alpha
                if DROPS:
                    place = first_edge + h * head_step + edge
                    kept *= dropout_factor(place, inner, outer, threshold, boost)
                grad_score = kept * _sum_channels(g * message, WIDTH) - alpha * mean
                if BY_SOURCE:
                    for_value += _times(g, kept, WIDTH)
                else:
                    for_att += _times(active, grad_score, DEPTH)
                    if features is not None:
                        tl.store(grad_scores + edge * H + h, grad_score, ok)
            gated += _times(gate, grad_score, DEPTH)

    whole = live & (piece < 0)
    if value is not None:
        gated *= a
        if not BY_SOURCE:
            _store(grad_att, (whole_rows + piece) * H + h, for_att, live, DEPTH, D)
        elif SHARED:
            gated += for_value
        else:
            _store(grad_value, i * H + h, for_value, whole, WIDTH, W)
            _store(scratch_value, piece * H + h, for_value, piece >= 0, WIDTH, W)
    _store(grad_key, i * H + h, gated, whole, DEPTH, D)
    _store(scratch_key, piece * H + h, gated, piece >= 0, DEPTH, D)


@triton.jit(do_not_specialize=["count", "slope", "first_channel"])
def features_kernel(
    row, col, count, source, target, att, slope: tl.int64, features, weight, grad_scores,
    gated_weight, grad_features, first_channel,
    H: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr,
    EDGES: tl.constexpr, C: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """The gradients through `features @ weight`, for `C` channels of all heads' in a row.

    The programs take blocks of edges in turn, and each writes its own sum for `gated_weight`.
    """
    real: tl.constexpr = att.dtype.element_ty
    c = (first_channel // C * C + tl.arange(0, C))[None, :]
    k = tl.arange(0, PADDED)
    is_channel = c < H * DEPTH
    in_weight = k[:, None] * (H * DEPTH) + c
    w = tl.load(weight + in_weight, (k < K)[:, None] & is_channel, 0.0)
    a = tl.load(att + c, is_channel, 0.0)
    leak = number(slope, real)
    total = tl.zeros([PADDED, C], real)
    for block in range(tl.program_id(0), tl.cdiv(count, EDGES).to(tl.int32), tl.num_programs(0)):
        edge = (tl.arange(0, EDGES).to(tl.int64) + tl.cast(block, tl.int64) * EDGES)[:, None]
        ok = edge < count
        i = tl.load(row + edge, ok, 0).to(tl.int64)
        j = tl.load(col + edge, ok, 0).to(tl.int64)
        is_feature = ok & (k < K)[None, :]
        given = tl.load(features + edge * K + k[None, :], is_feature, 0.0).to(real)
        z = tl.load(source + j * (H * DEPTH) + c, ok & is_channel, 0.0).to(real)
        z += tl.load(target + i * (H * DEPTH) + c, ok & is_channel, 0.0).to(real)
        z += tl.dot(given, w, input_precision="ieee", out_dtype=real)
        gated = tl.load(grad_scores + edge * H + c // DEPTH, ok & is_channel, 0.0)
        gated *= tl.where(z > 0, 1.0, leak)
        total += tl.dot(tl.trans(given), gated, input_precision="ieee", out_dtype=real)
        if grad_features is not None:
            place = grad_features + edge * K + k[None, :]
            part = tl.dot(gated * a, tl.trans(w), input_precision="ieee", out_dtype=real)
            tl.store(place, tl.load(place, is_feature, 0.0) + part, is_feature)
    own = gated_weight + tl.program_id(0).to(tl.int64) * (K * H * DEPTH)
    tl.store(own + in_weight, total, (k < K)[:, None] & is_channel)
