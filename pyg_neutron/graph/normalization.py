"""Turns edges into the operators that layers apply: sum, mean and GCN's normalisation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
import xxhash
from torch import Tensor

from ..kernels.digest import digest
from ..kernels.matrix import sum_dtype
from ..kernels.memory import preparing
from ..storage import blocks_of
from .forms import Edges
from .operator import Operator
from .stamp import stamp
from .topology import Topology

KEPT = 4  # Operators kept for each graph. New weights at every step must not pile up.


def _shared(build: Callable[..., Operator]) -> Callable[..., Operator]:
    """Layers with the same constant weights and options share one operator."""

    @wraps(build)
    def lookup(edges: Edges, *options: Any) -> Operator:
        weight, topology = edges.weight, edges.topology
        if weight is not None and weight.requires_grad:
            return build(edges, *options)
        key = (build, edges.end, edges.form, None if weight is None else stamp(weight), *options)
        kept = topology.operators.pop(key, None)
        if kept is None:
            with preparing():
                if weight is not None:
                    is_whole = topology.given_order() is None  # All ranks must decide alike.
                    ones = edges.form == "torch.sparse" and is_whole and bool((weight == 1).all())
                    edges = edges._replace(weight=None if ones else weight.clone())
                # Holding the weights keeps their address, which is in the key, from being reused.
                # Not holding the topology lets it be freed with the caller's graph.
                loose: Any = None
                held = None if weight is None else weight.detach()
                kept = (held, replace(build(edges, *options), topology=loose))
        topology.operators[key] = kept
        if len(topology.operators) > KEPT:
            del topology.operators[next(iter(topology.operators))]
        return replace(kept[1], topology=topology)

    return lookup


def _weights(edges: Edges, dtype: torch.dtype) -> tuple[Tensor | None, torch.dtype]:
    """The weights in a type to sum in, and the type that PyG would hold them in."""
    if edges.weight is None:
        return None, dtype
    dtype = edges.weight.dtype if edges.weight.is_floating_point() else dtype
    return edges.weight.to(sum_dtype(dtype)), dtype


def _sum_operator(edges: Edges, dtype: torch.dtype) -> Operator:
    """Sums over each node's neighbours. `dtype` is that of the features."""
    values, dtype = _weights(edges, dtype)
    return Operator(edges.topology, edges.end, None if values is None else dtype, values)


@_shared
def mean_operator(edges: Edges, dtype: torch.dtype) -> Operator:
    """Divides the sum by the number of edges, as PyG does, not by their weights."""
    count = edges.topology.degree(edges.end).clamp(min=1)
    return _sum_operator(edges, dtype).scaled(1 / count.double())


sum_operator = _shared(_sum_operator)


@_shared
def gcn_operator(edges: Edges, dtype: torch.dtype, improved: bool, add_loops: bool) -> Operator:
    """PyG's `gcn_norm`. Existing self-loops fare as they do there:

    | Form | With `add_loops` |
    |---|---|
    | `edge_index` | one loop remains, with an existing one's weight; unweighted, it has 1 |
    | `torch.sparse` | the new loop's weight is added to them |
    | `SparseTensor` | they are replaced |
    """
    topology, end = edges.topology, edges.end
    weight, dtype = _weights(edges, dtype)
    fill = 2.0 if improved and (weight is not None or edges.form != "edge_index") else 1.0
    replaces = add_loops and edges.form != "torch.sparse"
    loop = torch.full(
        (topology.size[end],),
        fill if add_loops else 0.0,
        dtype=sum_dtype(dtype),
        device=topology.device,
    )
    outside = _outside_degree(edges, loop)

    if weight is None:
        if replaces:  # The existing loops stay in the CSR, and the diagonal makes up for them.
            loop = loop - torch.bincount(topology.loops()[1], minlength=len(loop))
        scale = _inverse_root(topology.degree(end) + loop + outside, topology)
        scales = (scale, topology.to_sources(scale))
        return Operator(topology, end, dtype, None, *scales, loop if add_loops else None)
    if topology.budget and not weight.requires_grad:
        return _scaled_by_nodes(edges, weight, dtype, loop if add_loops else None, outside)

    if replaces:
        positions, nodes = topology.loops()
        if edges.form == "edge_index":
            loop = loop.index_put((nodes,), weight.index_select(0, positions))
        weight = weight.index_fill(0, positions, 0.0)
    ends = topology.derive("ends", topology.ends) if weight.requires_grad else topology.ends()
    degree = torch.zeros_like(loop).index_add(0, ends[end], weight) + loop + outside
    scale = _inverse_root(degree, topology)
    first = topology.to_sources(scale).index_select(0, ends[0])
    values = first * weight * scale.index_select(0, ends[1])
    return Operator(
        topology, end, dtype, values, diagonal=scale * loop * scale if add_loops else None
    )


def _scaled_by_nodes(
    edges: Edges, weight: Tensor, dtype: torch.dtype, loop: Tensor | None, outside: Tensor | int
) -> Operator:
    """GCN's normalisation as scales of rows and columns, for edge weights that stay in a file.

    As without weights, existing self-loops stay, and the diagonal makes up for them.
    """
    topology, end, count = edges.topology, edges.end, edges.topology.size[0]
    if loop is not None:
        positions, nodes = topology.loops()
        existing = weight.index_select(0, positions)
        loop = loop.index_put((nodes,), existing).index_add(0, nodes, -existing)
    plain = Operator(topology, end, dtype, weight, diagonal=loop)
    ones, degree = (torch.ones(count, 1, dtype=weight.dtype, device=weight.device) for _ in "ab")
    plain.product(weight.dtype, None, 0, (0, count), False)(ones, degree, False)
    scale = _inverse_root(degree[:, 0] + outside, topology)
    return plain.changed(row_scale=scale, col_scale=scale)


def _outside_degree(edges: Edges, like: Tensor) -> Tensor | int:
    """What the edges that a receptive field leaves out add to the degrees."""
    outside, weight = edges.topology.outside, edges.weight
    if outside is None or weight is None:
        return 0 if outside is None else outside.edges.to(like)
    # A T rank has no edges.
    other = len(weight) > 0 and weights_digest(weight) != outside.of_weights
    if outside.weight is None or weight.requires_grad or other:
        raise ValueError(
            "On a receptive field, GCN's normalisation takes only the field's own constant "
            "'edge_weight': other weights would change degrees that depend on edges outside it"
        )
    return outside.weight.to(like)


def weights_digest(weight: Tensor) -> str:
    """A fingerprint that is the same in a file, on any device, and in float32 or float64."""
    parts = (digest(block.flatten().float().cpu()) for _, block in blocks_of(weight, 1 << 16))
    return xxhash.xxh3_64_hexdigest("".join(parts).encode())


def _inverse_root(degree: Tensor, topology: Topology) -> Tensor:
    with topology.checking():
        if bool((degree < 0).any()):
            at = int((degree < 0).nonzero()[0])
            node, value = int(topology.target_ids()[at]), float(degree.detach()[at])
            raise ValueError(
                f"Negative edge weights give node {node} the degree {value:g}, whose square root "
                "GCN's normalisation needs. Use weights that are not negative, or 'normalize=False'"
            )
    isolated = degree == 0
    return degree.masked_fill(isolated, 1.0).pow(-0.5).masked_fill(isolated, 0.0)
