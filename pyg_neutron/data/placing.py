"""Lays data out for a `Placement`: rows on the first T ranks, and edges on the P ranks."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from ..distributed import Group, collectives
from ..distributed.agreement import Agreement
from ..distributed.placement import Placement
from ..engine.placed import PlacedGraph
from ..graph import Graph
from ..graph.forms import is_matrix
from ..tensor import NodeTensor, facts_of, history_of, layout_of, local_of
from .attributes import attributes, name_of, sizes_of
from .budgeting import budget_of, with_budget
from .sliced import FeatureSlicedData, FeatureSlicedHeteroData


def place(data: Any, placement: Placement | None, *, group: ProcessGroup | None = None) -> Any:
    """A `FeatureSlicedData` for `placement`, or with `None` for the `tensor` strategy.

    `data` is left as it is. Only `tensor` streams, so a placement drops its memory budget. Every
    rank must call this.
    """
    given = data
    if not isinstance(data, FeatureSlicedData | FeatureSlicedHeteroData):
        data = FeatureSlicedData.from_data(data, group=group)
    if placement is not None and budget_of(data) is not None:
        given = data = with_budget(data, None)
    divided = {at: x for at, x in attributes(data).items() if isinstance(x, NodeTensor)}
    ranks = next((layout_of(x).group for x in divided.values()), None) or Group.join(group)
    originals = attributes(given)
    with Agreement(ranks, "place") as agreement:
        agreement.require({"the placement": placement})
        if placement is not None:
            placement.check_size(ranks.size)
        for at, x in divided.items():
            agreement.require(facts_of(x, name_of(at)))
            moves = (placement or layout_of(x).placement) and isinstance(originals[at], NodeTensor)
            if moves and x.requires_grad:
                raise ValueError(
                    f"{name_of(at)} needs a gradient, and its rows cannot move once they are "
                    "divided. Place the PyG Data itself, or use a NodeEmbedding"
                )
    out = copy.copy(data)
    for (kind, key), x in divided.items():
        (out if kind is None else out[kind])[key] = _moved(x, originals[kind, key], placement)
    for store in out.edge_stores:
        graph = store.get("edge_index")
        if isinstance(graph, PlacedGraph):
            if placement and graph._holders == placement.propagators:
                continue
            store.edge_index = graph = graph.restored()
        if placement and _fits(graph, size := sizes_of(out, store)):
            store.edge_index = PlacedGraph.spread(graph, size, ranks, placement)
    return out


def _moved(x: NodeTensor, original: Tensor, placement: Placement | None) -> NodeTensor:
    rows = replace(layout_of(x), placement=placement).rows(len(x))
    if rows == layout_of(x):
        own = local_of(x)
    elif isinstance(original, NodeTensor):
        own = collectives.move_rows(local_of(x), layout_of(x), rows)
    elif original.requires_grad:  # Its rows must follow its updates.
        own = collectives.shard(original, rows)
    else:  # A copy lets the whole tensor be freed.
        own = original[rows.own].to(x.device, copy=rows.count < rows.total).contiguous()
    return NodeTensor(own, rows, history_of(x))


def _fits(graph: Any, size: Any) -> bool:
    """Whether it is an `edge_index` within `size`.

    A subclass of `Data` may number two sets of nodes, and `from_data` forgets the class.
    """
    if not isinstance(graph, Tensor) or is_matrix(graph) or None in size:
        return False
    if isinstance(graph, Graph) or graph.numel() == 0:
        return True
    return all(int(ids.max()) < count for ids, count in zip(graph, size, strict=True))
