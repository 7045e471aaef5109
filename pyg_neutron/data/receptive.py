"""The part of a graph that can reach some nodes within a number of hops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..distributed import Layout, collectives
from ..distributed.agreement import Agreement, hash_of
from ..engine.placed import PlacedGraph, unplaced
from ..graph import Graph, Operator, Topology, read_edges
from ..graph.files import sort_graph
from ..graph.forms import check_ids, is_matrix
from ..graph.normalization import weights_digest
from ..graph.stored import CPU, StoredTopology, edges_by_target
from ..graph.topology import Outside
from ..kernels.digest import digest
from ..storage import Budget, FileArray, Streamed, blocks_of, scratch
from ..storage.external import ENTRY_BYTES, permute, position_dtype
from ..storage.streamed import streams
from ..tensor import NodeTensor, group_of, history_of, layout_of, local_of, placement_of
from ..tensor.rules.gathering import whole_of


def receptive_field(data: Any, index: Any, num_hops: int) -> tuple[dict[str, Any], Tensor]:
    """The field's attributes, and the positions of `index` among its nodes."""
    group, index = group_of(*_compat.store_of(data).values()), whole_of(index, "receptive_field")
    graph, count = unplaced(data.get("edge_index")), data.num_nodes
    with Agreement(group, "receptive_field") as agreement:
        _check(data, graph, num_hops)
        index = _node_ids(index, count)
        topology = read_edges(graph, None, (count, count)).topology
        agreement.require({"'index'": digest(index), "'num_hops'": num_hops})
        agreement.require({"the graph": topology.fingerprint})
        chosen = torch.zeros(count, dtype=torch.bool).index_fill_(0, index, True)
        inner, kept = torch.zeros_like(chosen), chosen
        for _ in range(num_hops):
            inner, kept = kept, kept.clone()
            for source, target, _ in edges_by_target(topology):
                kept[source[inner[target]]] = True
        nodes, position = kept.nonzero().view(-1), kept.cumsum(0) - 1
        field, edges = _subgraph(topology, inner, kept, position.int())

    out: dict[str, Any] = {"edge_index": Graph(field), "num_nodes": len(nodes)}
    layouts = {}
    for name, x in _compat.store_of(data).items():
        if name in out:
            continue
        if isinstance(x, NodeTensor):
            if layout_of(x) not in layouts:
                layouts[layout_of(x)] = _layouts(layout_of(x), kept, x.device)
            out[name] = _rows(
                x, kept, *layouts[layout_of(x)], hash_of((history_of(x), digest(nodes)))
            )
        elif not isinstance(x, Tensor) or x.dim() == 0:
            per_node = hasattr(x, "__len__") and not isinstance(x, Tensor | str | dict)
            out[name] = [x[at] for at in nodes.tolist()] if per_node and len(x) == count else x
        elif "edge" in name and len(x) == topology.num_edges and "index" not in name:
            out[name] = _of_edges(x, edges, topology.budget)
        elif _lists_nodes(name, x, count):
            x = x.cpu()[chosen[x.cpu()]]
            out[name] = position[x].to(graph.device)
        elif len(x) == count and not name.endswith("edge_index"):
            x = x.index_select(0, nodes.to(x.device))
            if "mask" in name:  # Only the results of the chosen nodes are right.
                x[~chosen[nodes].to(x.device)] = 0
            out[name] = x
        elif "index" not in name and "edge" not in name:
            out[name] = x
    out["n_id"] = out.get("n_id", nodes.to(graph.device))
    field.outside = _outside(
        topology, field, nodes, data.get("edge_weight"), out.get("edge_weight")
    )
    if placement := placement_of(*_compat.store_of(data).values()):
        out["edge_index"] = PlacedGraph.spread(out["edge_index"], field.size, group, placement)
    return out, position[index].to(graph.device)


def _lists_nodes(name: str, x: Tensor, count: int) -> bool:
    """Whether `x` holds node ids, as `train_idx` does, rather than a number for each node."""
    named = name.endswith(("idx", "index", "indices")) and "edge" not in name
    is_split = len(x) != count or name.startswith(("train", "val", "test"))
    return named and is_split and x.dim() == 1 and x.dtype in (torch.int32, torch.int64)


def _check(data: Any, graph: Any, num_hops: Any) -> None:
    if type(num_hops) is not int or num_hops < 0:
        raise ValueError(f"'num_hops' must be a whole number, at least 0 (got {num_hops!r})")
    if graph is None or is_matrix(graph):
        raise ValueError("receptive_field needs the graph as data.edge_index")
    if isinstance(graph, Graph) and graph._topology.outside is not None:
        raise ValueError("This is a receptive field already. Take another from the whole graph")
    for name, x in _compat.store_of(data).items():
        if isinstance(x, Tensor) and x.requires_grad:
            raise ValueError(
                f"data.{name} needs a gradient, and a receptive field would hold a copy that does "
                "not follow its updates. Keep it outside the data, and index it with field.n_id"
            )


def _node_ids(index: Any, count: int) -> Tensor:
    index = torch.as_tensor(index).cpu()
    if index.dtype == torch.bool and index.shape == (count,):
        return index.nonzero().view(-1)
    if index.dim() != 1 or (index.dtype not in (torch.int32, torch.int64) and len(index)):
        raise ValueError(
            f"'index' must be a list of node ids, or a mask of all {count} nodes (got "
            f"{index.dtype} of shape {list(index.shape)})"
        )
    check_ids(index, count)
    return index.long()


def _subgraph(
    topology: Topology, inner: Tensor, kept: Tensor, position: Tensor
) -> tuple[Topology, FileArray | Tensor]:
    """The edges into `inner` and the loops of `kept`, by target, and where each came from."""
    size, budget = (int(kept.sum()),) * 2, topology.budget
    ids, found = scratch((0,), position_dtype(topology.num_edges)) if budget else None, []

    def blocks() -> Iterator[Tensor]:
        for source, target, locate in edges_by_target(topology):
            at = (inner[target] | ((source == target) & kept[target])).nonzero().view(-1)
            found.append(locate(at)) if ids is None else ids.append(locate(at))
            yield torch.stack([position[source[at]], position[target[at]]])

    if budget is None or ids is None:
        ends = torch.cat([position.new_empty(2, 0), *blocks()], 1).to(topology.device)
        edges = torch.cat([torch.empty(0, dtype=torch.int64), *found])
        return Topology.build(ends[0], ends[1], size), edges
    files = sort_graph(blocks(), size, max(1, budget.working // (4 * ENTRY_BYTES)))
    return StoredTopology(files, budget, topology.device), ids


def _of_edges(x: Tensor, edges: FileArray | Tensor, budget: Budget | None) -> Tensor:
    if isinstance(edges, Tensor):
        return x.index_select(0, edges.to(x.device))
    assert budget is not None
    return Streamed.of(permute(x, edges, budget.working), budget, x.device)


def _layouts(rows: Layout, kept: Tensor, device: torch.device) -> tuple[Layout, Layout]:
    """Where the kept rows are, and where they go: streamed rows stay, and others spread out."""
    found = replace(rows, counts=tuple(int(part.sum()) for part in kept.split(rows.counts)))
    new = found if rows.budget else rows.rows(found.total)
    return found, replace(new, ids=kept.nonzero().view(-1).to(device))


def _rows(x: NodeTensor, kept: Tensor, found: Layout, new: Layout, history: int) -> NodeTensor:
    own, mine = local_of(x), kept[layout_of(x).own].to(x.device)
    if new.budget and streams(own):
        array = scratch((0, *x.shape[1:]), x.dtype)
        for start, block in blocks_of(own, new.budget.rows(array.row_bytes, 4, x.device)):
            array.append(block[mine[start : start + len(block)]])
        return NodeTensor(Streamed.of(array, new.budget, x.device), new, history)
    own = own.index_select(0, mine.nonzero().view(-1))
    return NodeTensor(own if found == new else collectives.move_rows(own, found, new), new, history)


def _outside(whole: Topology, field: Topology, nodes: Tensor, weight: Any, left: Any) -> Outside:
    """The differences between the nodes' degrees in the whole graph and in the field."""
    count = whole.degree(1).cpu()[nodes] - field.degree(1).cpu()
    if weight is None or left is None:
        return Outside(count, None, None)
    sums = _weighted_degree(whole, weight)[nodes] - _weighted_degree(field, left)
    return Outside(count, sums.where(count > 0, 0.0), weights_digest(left))


def _weighted_degree(topology: Topology, weight: Tensor) -> Tensor:
    count = topology.size[1]
    ones, out = torch.ones(2, count, 1, dtype=torch.float64, device=topology.device)
    operator = Operator(topology, 1, values=weight.flatten())
    operator.product(torch.float64, None, 0, (0, count), False)(ones, out, False)
    return out[:, 0].to(CPU)
