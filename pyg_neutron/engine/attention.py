"""`Attention`: the softmax-weighted sum of GAT and GATv2, under every strategy and budget.

Where the ranks divide the heads, each takes some heads and runs one op, whose exchanges overlap
with it as those of a sum do. Attention whose weights are needed for themselves is in `weights`.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops

from ..distributed.agreement import Agreement
from ..distributed.routes import Route
from ..graph import Edges
from ..graph.attention import AttentionGraph, attention_graph, listed_ends, listed_order
from ..graph.levels import Level
from ..kernels.keys import EdgeDropout, Keys
from ..kernels.matrix import sum_dtype
from ..ops.attention import Attend, distinct
from ..ops.base import Differentiated, EdgeOp, repeat
from ..tensor.parameters import replicate_all
from ..tensor.rules.random import key_for
from .attention_rounds import AttentionInRounds
from .inputs import LayerGraph
from .reduction import PipelinePlace, Reduction
from .shards import Shard
from .stages import Propagate
from .steps import Aggregate
from .streamed_attention import NODE_COPIES, StreamedAttention, StreamedGraph, can_stream
from .weights import WithWeights, hops_with_weights

INPUT_COPIES = 5  # Its three inputs, and what the exchanges hold.
HUB_BYTES = 96  # For each edge and head of the largest neighbourhood, which is never cut.


@dataclass(eq=False)
class Attention(Reduction):
    """The attention-weighted sum over each node's neighbours.

    Its inputs are the values, the sources' keys and any targets' keys, each of shape `[nodes, heads
    * channels]`. `Keys` gives the formula of the scores.

    Args:
        att: Of shape `[1, heads, channels]`.
        edge_map: The weight of the linear map from `edge_attr` to keys.
        edge_att: If the keys have one channel, what reduces the result of `edge_map` to it.
        returns_weights: Whether `run` leaves PyG's edges and their weights in `returned`.
    """

    att: Tensor
    negative_slope: float
    add_self_loops: bool
    dropout: float = 0.0
    edge_attr: Tensor | None = None
    edge_map: Tensor | None = None
    edge_att: Tensor | None = None
    fill_value: float | Tensor | str = "mean"
    returns_weights: bool = False

    in_files = False  # Whether its nodes' features are too large for the budget.

    def __post_init__(self) -> None:
        self.heads = self.graph.heads = self.att.size(1)
        self.dtype = self.att.dtype

    def bind(self, step: Aggregate) -> None:
        graph, edges, features = self.graph, self.graph.edges, self.edge_attr
        with Agreement(graph.group, graph.name, defer=True) as agreement:
            self._check(edges.topology.total_edges)
            options = (self.add_self_loops, self.negative_slope, self.dropout, self.returns_weights)
            kind = features is None or (features.dtype, features.dim())
            agreement.require({"the settings": options, "the type of 'edge_attr'": kind})
        self.features = None if features is None else graph.on_edges("edge_attr", features)
        self.key = key_for(graph.group) if self.dropout else None

    @property
    def adds_loops(self) -> bool:
        return self.add_self_loops

    def on_level(self, level: Level, graph: LayerGraph) -> Attention:
        out = copy.copy(self)
        out.graph, out.add_self_loops = graph, False
        return out

    def takes_files(self, step: Aggregate, x: Tensor) -> bool:
        self.in_files = self._needs_files(step, x)
        return self.in_files

    def _needs_files(self, step: Aggregate, value: Tensor) -> bool:
        graph, budget = self.graph, self.graph.topology.budget
        is_usual = step.is_one_hop and not self.returns_weights
        if budget is None or not is_usual or not can_stream(graph.edges, self.features):
            return False
        width = value.size(1) / graph.group.size * sum_dtype(value.dtype).itemsize
        needed = (NODE_COPIES + INPUT_COPIES) * max(graph.topology.size) * width
        needed += graph.topology.largest_degree * HUB_BYTES * self.heads
        return needed > min(graph.group.share(budget.free))[0]

    def _check(self, count: int) -> None:
        if not 0 <= self.dropout <= 1:
            raise ValueError(
                f"dropout probability has to be between 0 and 1, but got {self.dropout}"
            )
        if self.edge_attr is not None and self.edge_map is not None:
            width, shape = self.edge_map.size(-1), self.edge_attr.shape
            if shape != (count, width) and (shape, width) != ((count,), 1):
                raise ValueError(
                    f"'edge_attr' must have shape {[count, width]} (got {list(shape)})"
                )

    def learns(self) -> bool:
        used = [self.att, *((self.edge_map, self.edge_att, self.edge_attr) * self.has_features)]
        return any(x is not None and x.requires_grad for x in used)

    @property
    def has_features(self) -> bool:
        return self.edge_attr is not None

    def joins(self, workers: range) -> bool:
        """Whether these ranks can each take some heads."""
        placement = self.graph.placement
        is_forced = placement is not None and placement.scores != "auto" and len(workers) > 1
        return self.heads % len(workers) == 0 and not is_forced

    def _parameters(self) -> tuple[Tensor, Tensor | None]:
        """`Keys.att` and `Keys.weight`, for all heads."""
        given = [self.att, self.edge_map, self.edge_att][: 3 if self.has_features else 1]
        att, *edge = replicate_all([x for x in given if x is not None], self.graph.group)
        if not edge:
            return att[0], None
        weight = edge[0].unflatten(0, (self.heads, -1))
        return att[0], (weight * edge[1][0, :, :, None]).sum(1, True) if edge[1:] else weight

    def _listed_features(self, edges: Edges) -> Tensor | None:
        """`[E, edge_dim]` in the order of the attention graph, those of added loops included."""
        if (features := self.features) is None or self.edge_map is None:
            return None
        if self.add_self_loops:
            index = torch.stack(edges.topology.ends()).long()
            index, features = remove_self_loops(index, features)
            # PyG's reduction fails at a target that gets no loop. Its row is not listed below.
            size = edges.topology.size
            count = size[1] if isinstance(self.fill_value, str) else min(size)
            features = add_self_loops(index, features, self.fill_value, count)[1]
        features = features.index_select(0, listed_order(edges, self.add_self_loops))
        return features.view(-1, self.edge_map.size(-1))

    def _on_own_heads(
        self, edges: Edges, route: Route
    ) -> tuple[AttentionGraph, list[Tensor], EdgeDropout | None]:
        """The graph, the weights of `Attend` and the dropout, for the tile of this rank."""
        scored = attention_graph(edges, self.add_self_loops)
        own = route.columns(self.heads)[route.rank]
        att, weight = self._parameters()
        weights = [att if own == slice(0, self.heads) else att[own]]
        if weight is not None and (features := self._listed_features(edges)) is not None:
            weights += [features, weight[own]]
        if self.key is None:
            return scored, weights, None
        # Each weight is dropped by one rank alone, so the ranks need not share their key.
        first, total, positions = 0, scored.num_edges, None
        if isinstance(edges.topology, Shard):
            first, total, positions = edges.topology.place_in_whole(scored, self.add_self_loops)
        first += own.start * total
        return scored, weights, EdgeDropout(self.dropout, self.key, first, total, positions)

    def run(self, step: Aggregate, *inputs: Tensor) -> Tensor:
        graph, edges, slope = self.graph, self.graph.edges, float(self.negative_slope)
        value, source, *given = inputs
        target = given[0] if given else source.new_zeros(graph.targets.count, source.size(1))
        if self.in_files:
            return self._in_rounds(value, source, target)
        is_streamed = not self.returns_weights and can_stream(edges, self.features)
        is_shard = isinstance(edges.topology, Shard)
        is_one_op = is_shard or (step.is_one_hop and self.joins(graph.workers))
        if is_streamed or self.returns_weights or not is_one_op:
            return self._with_weights(step, value, source, target, is_streamed)
        tiling = graph.tiling(value)
        scored, weights, dropout = self._on_own_heads(edges, tiling.sources)

        def hop(_: int, z: Tensor) -> Tensor:
            shares_rows = tiling.sources is tiling.targets
            inputs, roles, takes_targets = distinct(z, source, target, shares_rows)
            op = Attend(scored, roles, takes_targets, weights, slope, dropout)
            return self._run_op(op, inputs, tiling, self.heads)

        # A shard's sources are other ranks' targets, so rows travel between two hops.
        return repeat(hop, value, step.hops, step.teleport)

    def _in_rounds(self, value: Tensor, source: Tensor, target: Tensor) -> Tensor:
        graph, slope = self.graph, float(self.negative_slope)
        files = StreamedGraph(graph.topology, self.add_self_loops, self.features, self.fill_value)
        att, weight = self._parameters()
        options = (self.dropout, self.key, self.result_dtype(value), self.spills)
        run = AttentionInRounds(files, graph, slope, *options)
        return run(value, Keys(source, target, att, slope, None, weight))

    def _with_weights(
        self, step: Aggregate, value: Tensor, source: Tensor, target: Tensor, is_streamed: bool
    ) -> Tensor:
        graph, edges = self.graph, self.graph.edges
        by_heads = {id(x): x.unflatten(1, (self.heads, -1)) for x in (value, source, target)}
        att, weight = self._parameters()
        keys = Keys(by_heads[id(source)], by_heads[id(target)], att, float(self.negative_slope))
        keys = keys._replace(weight=weight)
        given = (graph, by_heads[id(value)], self.dropout, self.key, self.joins(graph.workers))
        run: WithWeights
        if is_streamed:
            files = StreamedGraph(
                edges.topology, self.add_self_loops, self.features, self.fill_value
            )
            run = StreamedAttention(files, keys, *given)  # type: ignore[arg-type]
        else:
            keys = keys._replace(features=self._listed_features(edges))
            run = WithWeights(attention_graph(edges, self.add_self_loops), keys, *given)
        out = run(self.result_dtype(value), step.hops, step.teleport).flatten(1)
        self.keeps_result = True  # It may be a view.
        if self.returns_weights:
            alpha = run.whole_weights()
            order = listed_order(edges, self.add_self_loops)
            index = torch.stack(listed_ends(edges, self.add_self_loops)).long()
            self.returned = index, torch.empty_like(alpha).index_put((order,), alpha).to(out.dtype)
        return out

    def stage(self, step: Aggregate, samples: Sequence[Tensor], place: PipelinePlace) -> Propagate:
        edges, slope = self.graph.edges, float(self.negative_slope)
        is_causal = place.schedule.is_approximate and not self.has_features
        if is_causal and place.before.works:
            edges = edges._replace(topology=place.schedule.thinned(edges.topology, edges.end)[0])
        scored, weights, dropout = self._on_own_heads(edges, place.before)
        value, source, target = samples
        inputs, roles, takes_targets = distinct(value, source, target, shares_rows=True)
        op: EdgeOp = Attend(scored, roles, takes_targets, weights, slope, dropout)

        def run(*tensors: Tensor) -> Tensor:
            att, *edge_term = tensors[len(inputs) :]
            tiles = [x.unflatten(1, (len(att), -1)) for x in tensors[: len(inputs)]]
            keys = Keys(tiles[roles.source], tiles[roles.target], att, slope, *edge_term)
            out, _ = hops_with_weights(scored, keys, tiles[0], dropout, step.hops, step.teleport)
            return out.flatten(1)

        if step.hops > 1 or step.teleport:
            op = Differentiated(run, weights, takes_targets)
        named = dict(zip(step.inputs, samples, strict=True))
        return self._stage(op, step, named, place, self.heads, is_causal)
