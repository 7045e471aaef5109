"""`StreamedEdges`: the edges of a message under a budget, which stay in their files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ... import kernels
from ...distributed import Group
from ...graph.stamp import stamp
from ...graph.stored import RESIDENT_BYTES, StoredTopology
from ...ops.blocks import EdgesByTarget, Program
from ...ops.compiler import Fused
from ...ops.parts import Part, Parts, by_parts
from ...storage import Budget, FileArray
from ...storage.streamed import streams

EDGE_BYTES = 64  # Two buffers for the ids, a part's own, and its sort by source.
# How many tensors of an input's size backward adds: its gradient, and perhaps a part's.
GRADIENTS = {"sources": 2, "targets": 1, "edges": 1, "whole": 0}
ADVICE = "A message streams its edges, but holds its nodes' features. More ranks divide them"


@dataclass
class StreamedEdges:
    topology: StoredTopology
    targets: slice  # Those of this rank.
    budget: Budget
    group: Group
    name: str

    @property
    def bounds(self) -> Tensor:
        return self.topology.side(1).rowptr.read(self.targets.start, self.targets.stop + 1)

    def run(
        self,
        program: Program,
        fused: Fused | None,
        inputs: Sequence[Tensor],
        is_private: Sequence[bool],
        step: int,
    ) -> list[Tensor]:
        files = {at: self._sorted(x) for at, x in enumerate(inputs) if streams(x)}

        def as_one() -> Part:
            count, what = self.topology.num_edges, "a second derivative, which holds all edges"
            self._require((RESIDENT_BYTES + 2 * program.edge_bytes) * count, what)
            return next(self._parts(files, count + self.topology.size[1]))

        count = self.targets.stop - self.targets.start
        parts = Parts(count, partial(self._parts, files, step), as_one, self.budget)
        return by_parts(program, fused, parts, inputs, is_private)

    def admit(self, program: Program, fused: Fused | None, inputs: Sequence[Tensor]) -> int:
        """Refuses a call that does not fit, on all ranks. Gives the number of edges in a part."""
        budget, count = self.budget, self.targets.stop - self.targets.start
        edge_bytes = EDGE_BYTES + (2 * program.edge_bytes if fused is None else 0)
        needed = 0
        for x, (space, _) in zip(inputs, program.reads, strict=True):
            if space == "edges":
                edge_bytes += 4 * x.shape[1:].numel() * x.itemsize
            if space != "whole" and not streams(x):
                learns = x.requires_grad and torch.is_grad_enabled()
                needed += x.nbytes * (1 + learns * GRADIENTS[str(space)])
        # A part's targets are no more than its edges. Each has results, sums and their gradients.
        row_bytes = program.target_bytes + program.result_bytes
        needed += 3 * count * program.result_bytes
        hub = self.topology.largest_degree
        needed += max(0, hub * edge_bytes - budget.working)
        self._require(needed, f"the message of {self.name}", ADVICE)
        degree = max(1, self.topology.num_edges // max(1, self.topology.size[1]))
        return max(1, budget.working // (edge_bytes + 2 * row_bytes // degree))

    def _require(self, nbytes: int, what: str, advice: str = "") -> None:
        (largest,) = max(self.group.share(self.budget.taken + nbytes))
        self.budget.require_in_all(largest, what, advice)

    def _sorted(self, x: Tensor) -> FileArray:
        """Sorts values on edges into the order by target, in a file. The last four are kept."""
        kept, key = self.topology.derive("sorted for messages", dict[object, FileArray]), stamp(x)
        kept[key] = kept.pop(key) if key in kept else self.topology.sorted_values(x, 1)[1]
        for old in list(kept)[:-4]:
            del kept[old]
        return kept[key]

    def _parts(self, files: dict[int, FileArray], step: int) -> Iterator[Part]:
        topology, side = self.topology, self.topology.side(1)
        extra = [*files.values(), *([] if side.order is None else [side.order])]
        for chunk in topology.chunks(side, step, *extra, cut_rows=False, within=self.targets):
            size, count = len(chunk.col), len(chunk.rowptr) - 1
            ids = torch.arange(chunk.start, chunk.start + size, device=topology.device)
            graph = EdgesByTarget(
                chunk.rowptr,
                chunk.col,
                kernels.expand(chunk.rowptr, size),
                None,
                ids if side.order is None else chunk.extra[-1].long(),
                torch.arange(chunk.top, chunk.top + count, device=topology.device),
            )
            first = chunk.top - self.targets.start
            streamed = dict(zip(files, chunk.extra, strict=False))
            yield Part(graph, slice(first, first + count), streamed)
