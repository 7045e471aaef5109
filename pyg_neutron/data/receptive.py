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
from ..graph.levels import of_edges, positions_of
from ..graph.normalization import weights_digest
from ..graph.stored import CPU, NODE_BYTES, StoredTopology, edges_by_target
from ..graph.topology import Outside
from ..kernels.digest import digest
from ..storage import FileArray, Streamed, blocks_of, scratch
from ..storage.external import ENTRY_BYTES, position_dtype
from ..storage.streamed import streams
from ..tensor import NodeTensor, group_of, history_of, layout_of, local_of, placement_of
from ..tensor.rules.gathering import whole_of
from .attributes import Place, attributes, is_on_edges, name_of
from .budgeting import budget_of

# The bytes for each node while a field is built: masks, distances, positions, ids, degrees and the
# row pointers of a sort.
BUILDING_BYTES = 40


def receptive_field(
    data: Any, index: Any, num_hops: int, node_type: str | None
) -> tuple[dict[Place, Any], Tensor]:
    """The field's attributes, and the positions of `index` among the nodes of its type."""
    given, budget = attributes(data), budget_of(data)
    group, index = group_of(*given.values()), whole_of(index, "receptive_field")
    graphs = {kind: unplaced(x) for (kind, name), x in given.items() if name == "edge_index"}
    with Agreement(group, "receptive_field") as agreement:
        counts = {_compat.type_of(store): store.num_nodes for store in data.node_stores}
        _check(given, graphs, num_hops, node_type, counts)
        index = _node_ids(index, counts[node_type])
        if budget is not None:
            budget.require(BUILDING_BYTES * sum(counts.values()), "taking a receptive field")
        wholes = {
            kind: read_edges(
                graph, None, (counts[kind and kind[0]], counts[kind and kind[2]])
            ).topology
            for kind, graph in graphs.items()
        }
        agreement.require({"'index'": digest(index), "'num_hops'": num_hops, "the type": node_type})
        agreement.require({"the graph": [whole.fingerprint for whole in wholes.values()]})
        nodes = _reached(wholes, counts, node_type, index, num_hops)
        fields = {kind: _subgraph(whole, kind, nodes) for kind, whole in wholes.items()}

    device, out = next(iter(wholes.values())).device, dict[Place, Any]()
    for (kind, name), x in given.items():
        on_edges = kind in wholes and _is_on_edges(name, x, wholes[kind].num_edges, kind)
        if name in ("edge_index", "num_nodes"):
            continue
        if on_edges and not (kind is None and isinstance(x, NodeTensor)):
            out[kind, name] = of_edges(whole_of(x, name), fields[kind][1], wholes[kind])
        elif kind in nodes:
            for found in nodes[kind].of(name, x, device):
                out[kind, name] = found
        elif "index" not in name:
            out[kind, name] = x
    for kind, own in nodes.items():
        out[kind, "num_nodes"] = len(own.ids)
        out.setdefault((kind, "n_id"), own.ids.to(device))
        if budget is not None:  # The field's degrees and scales live as long.
            budget.hold(own.ids, (8 + 8 + NODE_BYTES) * len(own.ids))
    placement = None if budget else placement_of(*given.values())
    for kind, (field, _) in fields.items():
        targets, weight = nodes[kind and kind[2]], (kind, "edge_weight")
        outside = _outside(wholes[kind], field, targets.ids, given.get(weight), out.get(weight))
        distance = None if kind else targets.distance[targets.ids]
        field.outside, graph = outside._replace(hops=num_hops, distance=distance), Graph(field)
        placed = placement and PlacedGraph.spread(graph, field.size, group, placement)
        out[kind, "edge_index"] = graph if placed is None else placed
    return out, nodes[node_type].position[index].long().to(device)


class _Nodes:
    """The nodes of one type, each with its `distance` in hops from the chosen nodes."""

    def __init__(self, distance: Tensor, num_hops: int) -> None:
        self.distance, self.kept, self.inner = distance, distance <= num_hops, distance < num_hops
        self.ids, self.position = self.kept.nonzero().view(-1), positions_of(self.kept)
        self._layouts: dict[Layout, tuple[Layout, Layout]] = {}

    def of(self, name: str, x: Any, device: torch.device) -> list[Any]:
        """The field's form of a node attribute as a list of one, or `[]` if it is left out."""
        count, ids = len(self.kept), self.ids
        if isinstance(x, NodeTensor):
            if (rows := layout_of(x)) not in self._layouts:
                self._layouts[rows] = _layouts(rows, self.kept, ids.to(x.device))
            return [
                _rows(x, self.kept, *self._layouts[rows], hash_of((history_of(x), digest(ids))))
            ]
        if not isinstance(x, Tensor) or x.dim() == 0:
            per_node = hasattr(x, "__len__") and not isinstance(x, Tensor | str | dict)
            return [[x[at] for at in ids.tolist()] if per_node and len(x) == count else x]
        if _lists_nodes(name, x, count):
            x = x.cpu()[self.distance[x.cpu()] == 0]
            return [self.position[x].long().to(device)]
        if len(x) == count and not name.endswith("edge_index"):
            x = x.index_select(0, ids.to(x.device))
            if "mask" in name:  # Only the results of the chosen nodes are right.
                x[(self.distance[ids] > 0).to(x.device)] = 0
            return [x]
        return [x] * ("index" not in name and "edge" not in name)


def _reached(
    wholes: dict[Any, Topology], counts: dict[Any, int], first: Any, index: Tensor, num_hops: int
) -> dict[Any, _Nodes]:
    """Finds the nodes' distances by a breadth-first search from `index`, against the edges."""
    dtype = torch.int8 if num_hops < 127 else torch.int64
    distances = {kind: torch.full((n,), num_hops + 1, dtype=dtype) for kind, n in counts.items()}
    distances[first][index] = 0
    for hop in range(num_hops):
        newest = {kind: distance == hop for kind, distance in distances.items()}
        for kind, whole in wholes.items():
            distance, is_new = distances[kind and kind[0]], newest[kind and kind[2]]
            named = torch.zeros_like(distance, dtype=torch.bool)
            for source, target, _ in edges_by_target(whole):
                named[source[is_new.index_select(0, target)]] = True
            distance.masked_fill_(named & (distance > hop), hop + 1)
    return {kind: _Nodes(distance, num_hops) for kind, distance in distances.items()}


def _is_on_edges(name: str, x: Any, count: int, kind: Any) -> bool:
    """Whether `x` has a row for each edge. In an edge type's store, any name will do."""
    return isinstance(x, Tensor) and is_on_edges(f"edge {name}" if kind else name, x.shape, count)


def _lists_nodes(name: str, x: Tensor, count: int) -> bool:
    """Whether `x` holds node ids, as `train_idx` does, rather than a number for each node."""
    named = name.endswith(("idx", "index", "indices")) and "edge" not in name
    is_split = len(x) != count or name.startswith(("train", "val", "test"))
    return named and is_split and x.dim() == 1 and x.dtype in (torch.int32, torch.int64)


def _check(
    given: dict[Place, Any], graphs: dict[Any, Any], num_hops: Any, kind: Any, counts: Any
) -> None:
    if type(num_hops) is not int or num_hops < 0:
        raise ValueError(f"'num_hops' must be a whole number, at least 0 (got {num_hops!r})")
    if kind not in counts:
        raise ValueError(f"'node_type' must be one of {list(counts)} (got {kind!r})")
    is_typed_matrix = any(kind and name in ("adj", "adj_t") for kind, name in given)
    if not graphs or any(map(is_matrix, graphs.values())) or is_typed_matrix:
        raise ValueError("receptive_field needs the graph as data.edge_index")
    if any(isinstance(x, Graph) and x._topology.outside is not None for x in graphs.values()):
        raise ValueError("This is a receptive field already. Take another from the whole graph")
    for place, x in given.items():
        if isinstance(x, Tensor) and x.requires_grad:
            raise ValueError(
                f"{name_of(place)} needs a gradient, and a receptive field would hold a copy that "
                "does not follow its updates. Keep it outside the data, and index it with n_id"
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
    topology: Topology, kind: Any, nodes: dict[Any, _Nodes]
) -> tuple[Topology, FileArray | Tensor]:
    """The field's edges, sorted by target, and the position of each in the whole graph.

    They are the edges into nodes less than `num_hops` away, and the self-loops of all its nodes.
    """
    sources, targets = nodes[kind and kind[0]], nodes[kind and kind[2]]
    size, budget = (len(sources.ids), len(targets.ids)), topology.budget
    ids, found = scratch((0,), position_dtype(topology.num_edges)) if budget else None, []

    def blocks() -> Iterator[Tensor]:
        for source, target, locate in edges_by_target(topology):
            is_kept = targets.inner.index_select(0, target)
            if sources is targets:
                is_kept |= (source == target) & targets.kept.index_select(0, target)
            at = is_kept.nonzero().view(-1)
            found.append(locate(at)) if ids is None else ids.append(locate(at))
            pairs = ((sources, source), (targets, target))
            yield torch.stack(
                [own.position.index_select(0, x.index_select(0, at)) for own, x in pairs]
            )

    if budget is None or ids is None:
        ends = torch.cat([sources.position.new_empty(2, 0), *blocks()], 1).to(topology.device)
        edges = torch.cat([torch.empty(0, dtype=torch.int64), *found])
        return Topology.build(ends[0], ends[1], size), edges
    files = sort_graph(blocks(), size, max(1, budget.working // (4 * ENTRY_BYTES)))
    return StoredTopology(files, budget, topology.device), ids


def _layouts(rows: Layout, kept: Tensor, ids: Tensor) -> tuple[Layout, Layout]:
    """The layouts of the kept rows before and after they move. Under a budget they stay."""
    found = replace(rows, counts=tuple(int(part.sum()) for part in kept.split(rows.counts)))
    new = found if rows.budget else rows.rows(found.total)
    return found, replace(new, ids=ids)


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
    like, count = torch.empty(0, dtype=torch.float64, device=topology.device), topology.size[1]
    ones, out = like.new_ones(topology.size[0], 1), like.new_empty(count, 1)
    operator = Operator(topology, 1, values=weight.flatten())
    operator.product(torch.float64, None, 0, (0, count), False)(ones, out, False)
    return out[:, 0].to(CPU)
