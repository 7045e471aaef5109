"""`Evaluation`: computes expressions in their three stages, on this rank's nodes and edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ... import kernels
from ...distributed import notes
from ...distributed.agreement import Agreement
from ...kernels import memory
from ...kernels.dense import put_rows, take_rows
from ...ops.blocks import Program
from ...ops.compiler import Fused, compiled, staged
from ...ops.compiler.stages import Stage
from ...ops.expressions import Expression, Space, in_order
from ...ops.messages import on_edges
from ..inputs import Untraceable
from .tile import EdgeTile


class Evaluation:
    """All ranks make one together. Their `history` must be equal."""

    def __init__(self, tile: EdgeTile, history: int) -> None:
        self.tile, self.history = tile, history
        self.notes: list[notes.Note] = []
        self._values: dict[Expression, Tensor] = {}  # Of inputs: this rank's rows, on axis 0.
        self._private: set[Expression] = set()  # Those that the user's code cannot write to.

    def run(
        self, outputs: Sequence[Expression], trusted: set[int], may_compile: bool
    ) -> list[Tensor]:
        device, inputs = self.tile.sample.device, [x for x in in_order(outputs) if x.run is None]
        self._values.update(zip(inputs, self.tile.local_inputs(inputs, trusted), strict=True))
        stages = staged(outputs, device)
        with torch.autocast(device.type, enabled=False):
            if stages.before:
                rows = {end: self.tile.with_edges(end) for end in stages.before if end != "whole"}
                self._on_all_ranks(lambda: self._before(stages.before, rows))
            inputs = self._tiles(stages.on_edges)

            def rest() -> list[Tensor]:
                self._on_edges(stages.on_edges, inputs, may_compile)
                after = Program(stages.after)
                given = [self._values[x] for x in after.inputs]
                return [x.contiguous() for x in after(len(self.tile.edges.rowptr) - 1, given)]

            return self._on_all_ranks(rest)

    def _before(self, stages: dict[Space, Stage], used: dict[Space, Tensor | None]) -> list[Tensor]:
        """Nodes without an edge are left out, as in PyG. A NaN of theirs would reach a gradient."""
        copies: dict[tuple[int, int], Tensor] = {}

        def rows_of(x: Expression, rows: Tensor | None) -> Tensor:
            """Autograd saves a copy, as in PyG. So the user may write to the input."""
            own = self._values[x]
            if x.reads == "whole":
                return own
            if (key := (id(own), id(rows))) not in copies:
                copies[key] = own.clone() if rows is None else take_rows(own, rows)
            return copies[key]

        for end, stage in stages.items():
            program, rows = Program(stage.results), used.get(end)
            count = 0 if end == "whole" else self.tile.layout(end).count
            given = [rows_of(x, rows) for x in program.inputs]
            outs = program(count if rows is None else len(rows), given)
            for x, out in zip(stage.stand_ins, outs, strict=True):
                self._values[x] = out if rows is None else put_rows(out, rows, count)
                self._private.update([x] * (end != "whole"))
        return []

    def _tiles(self, stage: Stage) -> list[Tensor]:
        inputs = [x for x in in_order(stage.results) if x.run is None]
        sources = [x for x in inputs if x.reads == "sources"]
        self._private.update(sources * (self.tile.group.size > 1))
        return [
            self.tile.with_halo(self._values[x]) if x in sources else self._values[x]
            for x in inputs
        ]

    def _on_edges(self, stage: Stage, inputs: list[Tensor], may_compile: bool) -> None:
        if not stage.results:
            return
        program, sample = Program(stage.results), self.tile.sample
        found: Fused | str = "the graph is small"
        if may_compile:
            found = "Triton is missing, or has failed"
            found = compiled(stage.results, sample.device) if kernels.can_fuse(sample) else found
        note = (notes.BLOCKS, found) if isinstance(found, str) else (notes.FUSED, "it is compiled")
        self.notes.append(notes.Note(*note))
        fused = None if isinstance(found, str) else found
        is_private = [x in self._private for x in program.inputs]
        program.inputs = []  # Backward keeps the program.
        outs = on_edges(program, fused, self.tile.edges, inputs, is_private)
        self._values.update(zip(stage.stand_ins, outs, strict=True))

    def _on_all_ranks(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Bad values fail on one rank. PyG's code then raises on all, from the user's own line."""
        failure = None
        with Agreement(self.tile.group, self.tile.name) as agreement:
            try:
                outs = run()
            except (IndexError, ValueError, RuntimeError) as error:
                if memory.is_out_of_memory(error):
                    raise
                failure = error
            agreement.compare(failure is None, self.history)
        if failure is not None or not agreement.alike:
            reason = "an error in one block, or Python numbers that differ between the ranks"
            raise Untraceable(reason, lasts=False) from failure
        return outs
