"""`Evaluation`: computes expressions in their three stages, on this rank's nodes and edges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from ... import kernels
from ...distributed import notes
from ...distributed.agreement import Agreement
from ...kernels import memory
from ...kernels.dense import put_rows, take_rows
from ...ops.blocks import Program
from ...ops.compiler import Columns, Fused, Stage, compiled, on_columns, staged
from ...ops.expressions import Expression, Space, inputs_of
from ...ops.messages import on_edges
from ..inputs import Untraceable
from .columns import ColumnTile, suits_columns
from .streaming import StreamedEdges
from .tile import EdgeTile


class Evaluation:
    """One evaluation, which all ranks make together. Their `history` must be equal."""

    def __init__(self, tile: EdgeTile, history: int) -> None:
        self.tile, self.history = tile, history
        self.note: notes.Note | None = None  # How the edges ran, if there was work on them.
        self._values: dict[Expression, Tensor] = {}  # Of inputs: this rank's rows, on axis 0.
        self._private: set[Expression] = set()  # Those that the user's code cannot write to.

    def run(
        self, outputs: Sequence[Expression], trusted: set[int], may_compile: bool
    ) -> list[Tensor]:
        """This rank's rows of the outputs. Inputs with `trusted` ids are not compared."""
        device, inputs = self.tile.sample.device, inputs_of(outputs)
        stages = staged(outputs, device)
        results = stages.on_edges.results
        if self.tile.streams and any(x.space == "edges" for x in results):
            raise Untraceable("a tensor with a row for each edge, under a budget", lasts=False)
        fused = self._compile(results, may_compile) if results else None
        columns = self._choose_columns(results, fused) if results else None
        if fused is not None and columns is not None:
            fused, results = fused.sliced(columns), on_columns(results, columns)

        tile = self.tile
        self._values.update(zip(inputs, tile.local_inputs(inputs, trusted), strict=True))
        with torch.autocast(device.type, enabled=False):
            if stages.before:
                rows = {end: tile.with_edges(end) for end in stages.before}
                self._on_all_ranks(lambda: self._before(stages.before, rows))
            given = inputs_of(stages.on_edges.results)
            tiles = [tile.to_tile(self._values[x], x) for x in given]
            is_private = [
                x in self._private or y is not self._values[x]
                for x, y in zip(given, tiles, strict=True)
            ]
            middle = self._middle(results, fused, tiles, is_private)

            def after(outs: Iterable[Tensor]) -> list[Tensor]:
                self._values.update(zip(stages.on_edges.stand_ins, outs, strict=True))
                program = Program(stages.after)
                outs = program(tile.targets.count, [self._values[x] for x in program.inputs])
                return [x.contiguous() for x in outs]

            if not isinstance(tile, ColumnTile):
                return self._on_all_ranks(lambda: after(middle()))
            outs = list(map(tile.to_rows, self._on_all_ranks(middle), stages.on_edges.results))
            return self._on_all_ranks(lambda: after(outs))

    def _middle(
        self,
        results: Sequence[Expression],
        fused: Fused | None,
        tiles: list[Tensor],
        is_private: list[bool],
    ) -> Callable[[], list[Tensor]]:
        """The work on edges, which involves no other rank."""
        if not results:
            return list
        program, edges = Program(results), self.tile.edges
        program.inputs = []  # Backward keeps the program.
        if isinstance(edges, StreamedEdges):
            step = edges.admit(program, fused, tiles)
            return partial(edges.run, program, fused, tiles, is_private, step)
        return partial(on_edges, program, fused, edges, tiles, is_private)

    def _compile(self, results: Sequence[Expression], may_compile: bool) -> Fused | None:
        sample = self.tile.sample
        if not may_compile:
            found: Fused | str = "the graph is small"
        elif not kernels.can_fuse(sample):
            found = "Triton is missing, or has failed"
        else:
            found = compiled(results, sample.device, self.tile.owner)
        is_fused = isinstance(found, Fused)
        self.note = (
            notes.Note(notes.FUSED, "it is compiled")
            if is_fused
            else notes.Note(notes.BLOCKS, str(found))
        )
        return found if isinstance(found, Fused) else None

    def _choose_columns(self, results: Sequence[Expression], fused: Fused | None) -> Columns | None:
        """This rank's columns, if the ranks are to divide the columns rather than the edges.

        In that case it also replaces `tile` by a `ColumnTile`.
        """
        if not suits_columns(self.tile, results):
            return None
        found = None if fused is None else ColumnTile.of(self.tile, results, fused)
        with Agreement(self.tile.group, self.tile.name) as agreement:
            agreement.compare(found and found[0].groups)
        if found is None or not agreement.alike:
            return None
        self.tile, columns = found
        self.note = notes.Note(notes.FUSED, "it is compiled, and sliced by columns or heads")
        return columns

    def _before(self, stages: dict[Space, Stage], used: dict[Space, Tensor | None]) -> list[Tensor]:
        """Runs the work on nodes that precedes the edges, on the rows that are `used`.

        Nodes without an edge are left out, as in PyG. A NaN of theirs would reach a gradient.
        """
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
            program, rows = Program(stage.results), used[end]
            count = 0 if end == "whole" else self.tile.layout(end).count
            given = [rows_of(x, rows) for x in program.inputs]
            outs = program(count if rows is None else len(rows), given)
            for x, out in zip(stage.stand_ins, outs, strict=True):
                self._values[x] = out if rows is None else put_rows(out, rows, count)
                self._private.update([x] * (end != "whole"))
        return []

    def _on_all_ranks(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Returns `run()`, or raises `Untraceable` on all ranks if it has failed on one.

        The call then starts again as PyG's code, which raises on all ranks from the user's own
        line.
        """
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
