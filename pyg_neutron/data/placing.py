"""Lays data out for a strategy."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from torch.distributed import ProcessGroup

from ..distributed import Group
from ..distributed.agreement import Agreement
from ..distributed.placement import Placement
from ..engine.placed import PlacedGraph
from ..tensor import NodeTensor, facts_of, layout_of
from .attributes import attributes, name_of, sizes_of, usable_graphs
from .budgeting import budget_of, laid_out_in_files, with_budget
from .dividing import divide, is_receptive_field
from .sliced import FeatureSlicedData, FeatureSlicedHeteroData
from .transfer import laid_out


def place(
    data: Any,
    placement: Placement | None,
    *,
    row_groups: int = 1,
    group: ProcessGroup | None = None,
) -> Any:
    """A `FeatureSlicedData` for a `placement`, for a grid of `row_groups`, or else for `tensor`.

    Under a placement, rows go to the first T ranks and edges to the P ranks. `data` is left as it
    is. Only `tensor` keeps a memory budget here: `Plan.place` streams the other strategies through
    `laid_out_in_files`. Every rank must call this.
    """
    given = data
    if not isinstance(data, FeatureSlicedData | FeatureSlicedHeteroData):
        data = FeatureSlicedData.from_data(data, group=group)
    if (placement is not None or row_groups > 1) and budget_of(data) is not None:
        given = data = with_budget(data, None)
    elif budget_of(data) is not None:
        return laid_out_in_files(data, None, 1)
    divided = {at: x for at, x in attributes(data).items() if isinstance(x, NodeTensor)}
    ranks = next((layout_of(x).group for x in divided.values()), None) or Group.join(group)
    with Agreement(ranks, "place") as agreement:
        agreement.require({"the placement": (placement, row_groups)})
        if placement is not None:
            placement.check_size(ranks.size)
        for at, x in divided.items():
            agreement.require(facts_of(x, name_of(at)))
    originals = attributes(given)
    if row_groups > 1 and not is_receptive_field(data):
        return divide(data, ranks, row_groups, originals=originals)
    out = copy.copy(data)
    for (kind, key), x in divided.items():
        store = out if kind is None else out[kind]
        if "edge" in key and layout_of(x).positions is not None:
            store[key] = x.full()
            continue
        rows = replace(layout_of(x), placement=placement, row_groups=1).rows(len(x))
        store[key] = laid_out(x, originals[kind, key], rows, name_of((kind, key)))
    for store, _ in usable_graphs(out):
        graph = store.edge_index
        if isinstance(graph, PlacedGraph):
            if placement and graph._holders == placement.propagators:
                continue
            store.edge_index = graph = graph.restored()
        if placement:
            store.edge_index = PlacedGraph.spread(graph, sizes_of(out, store), ranks, placement)
    return out
