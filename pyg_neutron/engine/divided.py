"""`DividedGraph`: an `edge_index` of which no rank holds all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..distributed import Layout, collectives
from ..distributed.agreement import Agreement
from ..distributed.placement import Placement
from ..kernels import memory
from ..tensor import NodeTensor
from ..tensor.workers import refuse_in_worker
from .placed import Blank, PlacedGraph
from .shards import Cut, EdgeList, Shard, in_slots


class DividedGraph(PlacedGraph):
    """Stands for the whole `edge_index`, in the user's order. Each edge is on its target's rank.

    A layer that needs the edges divided otherwise, as under the opposite `flow`, gets a second
    shard.
    """

    _shards: dict[Cut, Shard]
    _LOSS = "the ranks no longer divide that memory"

    @classmethod
    def from_shard(cls, shard: Shard) -> DividedGraph:
        size = (shard.cut.sources.total, shard.cut.targets.total)
        outline = Blank(size, shard.total_edges, shard.fingerprint, None, shard.device)
        graph = _compat.make_wrapper(
            cls, (2, shard.total_edges), dtype=torch.int64, device=shard.device
        )
        graph._topology, graph._index, graph._group = outline, None, shard.group
        graph._holders, graph._shards = range(0), {shard.cut: shard}
        return graph

    @property
    def stored(self) -> Shard:
        """The shard that it was made from."""
        return next(iter(self._shards.values()))

    @property
    def outline(self) -> Blank:
        """The size and the fingerprint of the whole graph, without its edges."""
        assert isinstance(self._topology, Blank)
        return self._topology

    @property
    def row_groups(self) -> int:
        return self.stored.cut.row_groups

    def layouts(self, flow: str) -> list[Layout]:
        """The layouts of the senders and of the receivers that it was divided for."""
        ends = [self.stored.cut.sources, self.stored.cut.targets]
        return ends if flow == "source_to_target" else ends[::-1]

    def _serves(self, placement: Placement | None) -> bool:
        return True

    def _copy(self, device: torch.device) -> DividedGraph:
        if device != self.device:
            return self.from_shard(self.stored.to(device))  # type: ignore[arg-type]
        graph = self.from_shard(self.stored)
        graph._shards = self._shards
        return graph

    def _flipped(self) -> Tensor:
        if self._edited():
            return super()._flipped()
        sources, targets, row_groups, _ = self.stored.cut

        def compute() -> dict[Cut, Shard]:
            cut, name = Cut(targets, sources, row_groups), f"{self.stored.fingerprint}, flipped"
            return {cut: self._redivided(cut, flips=True, fingerprint=name)}

        shards = self.stored.derive("flipped", compute)
        graph = self.from_shard(next(iter(shards.values())))
        graph._shards = shards
        return graph

    def _whereabouts(self) -> str:
        return f"in {self.row_groups} shards"

    def _index_from_ranks(self) -> Tensor:
        edges = self.stored.own_edges()
        ends = torch.stack([edges.source, edges.target], 1).int()
        return collectives.gather(ends, self.stored.edge_layout()).t().contiguous()

    def _row(self, at: int) -> NodeTensor:
        """`edge_index[at]`, with each id on the rank of its edge."""
        return NodeTensor(self.stored.own_ends()[at].long(), self.stored.edge_layout(), at % 2)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        graph = args[0] if args else None
        if isinstance(graph, DividedGraph) and graph.stored.cut.targets.divides_indexing:
            index = args[1] if func is Tensor.__getitem__ else None
            if isinstance(index, tuple) and len(index) == 2 and index[1] is not None:
                is_all = index[1] is Ellipsis or (
                    type(index[1]) is slice and index[1] == slice(None)
                )
                index = index[0] if is_all else None
            if type(index) is int and -2 <= index < 2 and not graph._edited():
                return graph._row(index)
            unbinds = (
                func in (Tensor.unbind, torch.unbind) and args[1:] in ((), (0,)) and not kwargs
            )
            if unbinds and not graph._edited():
                return graph._row(0), graph._row(1)
        return super().__torch_function__(func, types, args, kwargs)

    def shard(self, cut: Cut) -> Shard:
        if cut not in self._shards:
            with memory.preparing():
                self._shards[cut] = self._redivided(cut, cut.end == 0, self.stored.fingerprint)
        return self._shards[cut]

    def _redivided(self, cut: Cut, flips: bool, fingerprint: str) -> Shard:
        """Sends each edge to its ranks under another `cut`, reversed if it `flips`."""
        refuse_in_worker(self._group)
        with Agreement(self._group, "dividing the edges") as agreement:
            agreement.require({"the division": cut.signature, "the graph": fingerprint})
        edges, group, count = self.stored.own_edges(), self._group, len(cut.members)
        edges = EdgeList(edges.target, edges.source, edges.positions) if flips else edges
        slots = [collectives.slots_of_ids(rows, self.device) for rows in (cut.sources, cut.targets)]
        table = torch.stack([x.long() for x in in_slots(edges, *slots)], 1)
        table = table[table[:, 1].argsort(stable=True)]
        bounds = table.new_tensor(cut.targets.bounds[::count])
        parts = table.split(torch.searchsorted(table[:, 1].contiguous(), bounds).diff().tolist())
        leaving = [part for part in parts for _ in range(count)]
        send = [len(part) for part in leaving]
        receive = [number for (number,) in group.transpose([[number] for number in send])]
        source, target, positions = collectives.send_rows(
            torch.cat(leaving), group, receive, send
        ).t()
        edges = EdgeList(source.int(), target.int(), positions.to(edges.positions.dtype))
        return Shard(cut, edges, self.stored.total_edges, fingerprint)
