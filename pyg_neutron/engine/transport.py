"""Moves rows along a `Route`, with exchanges in flight while tiles are computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed import Group, collectives
from ..distributed.routes import Round, Route, Share, length
from ..kernels import copy_rows, memory
from ..ops.base import Tile, places, take
from .exchanges import Exchanges, Transfer


class Port(NamedTuple):
    """A tensor's way along a route. `like` has its type and its shape, but no rows."""

    route: Route
    like: Tensor
    unit: int = 1  # Its last axis is divided in multiples of this.

    def columns(self) -> list[slice]:
        return self.route.columns(self.like.size(-1), self.unit)

    def new(self, rows: int, width: int) -> Tensor:
        return memory.empty((rows, *self.like.shape[1:-1], width), self.like)

    def elements(self, blocks: Sequence[Share], width: Callable[[int], int]) -> dict[int, int]:
        """How many elements each peer's blocks have, at `width(peer)` columns."""
        found = dict.fromkeys((peer for peer, _ in blocks), 0)
        for peer, rows in blocks:
            found[peer] += length(rows) * self.like.shape[1:-1].numel() * width(peer)
        return found

    @property
    def key(self) -> tuple[object, ...]:
        return (
            self.route.key,
            self.like.shape[1:],
            self.like.dtype,
            self.like.device.type,
            self.unit,
        )


def wire_dtype(dtype: torch.dtype, wire: torch.dtype | None) -> torch.dtype:
    """The type that rows travel in. Only float32 is narrowed to `wire`, the `exchange_dtype`."""
    return wire if wire is not None and dtype == torch.float32 else dtype


def padded(width: int, itemsize: int) -> int:
    """Rounds a row up to half cache lines where that wastes little, so it straddles fewer."""
    extra = -width % (32 // itemsize)
    return width + extra if 16 * extra <= width else width


class Inbox(Tile):
    """This rank's tile, which `send` fills chunk by chunk.

    Args:
        scale: A factor for each row of the tile, which its holder applies while it packs the row.
        pads: Whether rows may travel with padding, for a CPU's sparse product.
        is_causal: Whether a piece of the result depends only on the chunks up to its own.
    """

    def __init__(
        self,
        port: Port,
        exchanges: Exchanges,
        scale: Tensor | None = None,
        pads: bool = False,
        is_causal: bool = False,
    ) -> None:
        route, like = port.route, port.like
        self.port, self.exchanges, self.is_causal = port, exchanges, is_causal
        self.split = None if is_causal else route.split
        self.columns = port.columns()
        self.transfers: list[tuple[int, Transfer]] = []
        self.own = next((r.piece[0] for r in route.inward if r.is_local), None)
        packs = self.own is not None and not route.is_home
        self.is_scaled = packs and scale is not None
        self.scale = scale[self.own].to(like.dtype) if scale is not None and packs else None
        self.widths = [length(columns) for columns in self.columns]
        if pads and packs and like.is_cpu and like.dim() == 2:
            self.widths = [padded(width, like.itemsize) for width in self.widths]

    def send(self, chunk: int, x: Tensor) -> None:
        """Sends this rank's rows of a chunk to the workers, and starts to receive its tile's."""
        route, x = self.port.route, x.to(self.port.like.dtype)
        if route.is_home:
            self.tensor = x
            return
        if chunk == 0:
            self.buffer = self.port.new(route.tile_rows, self.widths[route.rank])
            self.tensor = self.buffer[..., : length(self.columns[route.rank])]
        for round in (round for round in route.inward if round.chunk == chunk):
            if round.is_local:
                self._pack(x, round.held[0], self.buffer[self.own])
            else:
                self._trade(x, round)

    def _pack(self, x: Tensor, block: Share, out: Tensor) -> None:
        """Copies the rows and columns of `x` that one peer needs into `out`, and scales them."""
        (peer, rows), columns = block, self.columns[block.peer]
        if isinstance(rows, Tensor) and columns == self.columns[self.port.route.rank]:
            torch.index_select(self.buffer[self.own], 0, rows, out=out)  # These are packed already.
            return
        scale = None if self.scale is None else self.scale[rows]
        copy_rows(x[..., self.columns[peer]][rows], out[..., : length(columns)], scale)

    def _trade(self, x: Tensor, round: Round) -> None:
        port, piece, width = self.port, round.piece, self.widths[self.port.route.rank]
        send = port.elements(round.held, self.widths.__getitem__)
        if len(round.held) == 1 and port.route.num_blocks == 1 and self.own is None:
            message = x.contiguous()
        else:
            message = memory.empty((sum(send.values()),), port.like)
            for block, out in zip(round.held, message.split([*send.values()] or [0]), strict=False):
                shape = (length(block.rows), *x.shape[1:-1], self.widths[block.peer])
                self._pack(x, block, out.view(shape))
        buffer = self.buffer
        out = buffer[piece[0]] if len(piece) == 1 else port.new(sum(map(length, piece)), width)

        def unpack() -> None:
            for rows, block in places(piece, out):
                buffer[rows] = block

        receive = port.elements(round.tiled, lambda _: width)
        then = unpack if len(piece) > 1 else None
        self.transfers.append((round.part, self.exchanges.start(out, message, receive, send, then)))

    def is_ready(self, part: int) -> bool:
        """Whether to use this part now, rather than work ahead on other pieces.

        The host runs ahead of a GPU, so what has arrived by now says nothing of when the GPU gets
        here, and the order is fixed. A rank with rows of its own works on those while the others
        travel. In a pipeline it finishes each piece first, because the next task waits for it.
        """
        if not self.port.like.is_cpu:
            return self.own is None
        return all(transfer.is_ready() for at, transfer in self.transfers if at <= part)

    def wait(self, part: int | None = None) -> Tensor:
        for at, transfer in self.transfers:
            if part is None or at <= part:
                transfer.wait()
        return self.tensor

    def wait_for(self, piece: int) -> Tensor:
        return self.wait(piece if self.is_causal and piece >= 0 else None)

    def arrivals(self) -> Iterator[slice]:
        for round in sorted(self.port.route.inward, key=lambda round: round.part):
            self.wait(round.part)
            yield from round.piece


class Outbox:
    """Sends the pieces of this rank's tile to their holders, and joins those that it receives."""

    def __init__(self, port: Port, exchanges: Exchanges) -> None:
        self.port, self.exchanges, self.columns = port, exchanges, port.columns()
        self.transfers: dict[int, list[Transfer]] = {}
        self.arriving: dict[int, list[tuple[Share, Tensor]]] = {}

    def send(self, round: Round, piece: Tensor | None) -> None:
        port, widths = self.port, [length(columns) for columns in self.columns]
        piece = port.like if piece is None else piece.to(port.like.dtype)
        arriving = self.arriving.setdefault(round.chunk, [])
        if round.is_local:
            arriving.append((round.held[0], piece))
            return
        receive = port.elements(round.held, widths.__getitem__)
        send = port.elements(round.tiled, lambda _: widths[port.route.rank])
        sizes = [(length(rows), widths[peer]) for peer, rows in round.held]
        if len(sizes) == 1:
            blocks = [out := port.new(*sizes[0])]
        else:
            out = memory.empty((sum(receive.values()),), port.like)
            parts = zip(out.split([*receive.values()] or [0]), sizes, strict=False)
            blocks = [x.view(rows, *port.like.shape[1:-1], width) for x, (rows, width) in parts]
        arriving += zip(round.held, blocks, strict=True)
        transfer = self.exchanges.start(out, piece.contiguous(), receive, send)
        if blocks:
            self.transfers.setdefault(round.chunk, []).append(transfer)

    def receive(self, chunk: int) -> Tensor:
        """This rank's rows of a chunk.

        Rows that several tiles have, with the same columns, are added up.
        """
        route, arriving = self.port.route, self.arriving.pop(chunk, [])
        shape = (route.chunk_rows[chunk], self.port.like.size(-1))
        ranges = [entry for entry in arriving if not route.is_copy(entry[0])]
        copies = [entry for entry in arriving if route.is_copy(entry[0])]
        del arriving
        transfers = self.transfers.pop(chunk, [])
        out = ranges.pop()[1] if len(ranges) == 1 else self.port.new(*shape)
        while ranges:  # This rank's own block is the last, and need not be waited for.
            (peer, rows), block = ranges.pop()
            for transfer in transfers if peer != self.port.route.rank or self._is_whole() else ():
                transfer.wait()
            copy_rows(block, out[rows][..., self.columns[peer]])
            del block
        for transfer in transfers:
            transfer.wait()
        for (peer, rows), block in copies:
            if isinstance(rows, slice):
                out[rows].add_(block)
            else:
                out[..., self.columns[peer]].index_add_(0, rows, block)
        return out

    def _is_whole(self) -> bool:
        """Whether even this rank's own block passes through the all-to-all."""
        return not self.port.route.outward[-1].is_local


def spread(x: Tensor, route: Route, group: Group, unit: int = 1) -> Tensor:
    """Turns this rank's rows into its tile, on a route of one chunk. It is differentiable."""
    if route.is_home:
        return x
    port, width = Port(route, x.new_empty(0, *x.shape[1:]), unit), x.size(-1)

    def run(x: Tensor) -> Tensor:
        inbox = Inbox(port, Exchanges(group))
        with group.ledger.exchange("to tiles", port.key):
            inbox.send(0, x)
            inbox.wait()
        return inbox.buffer

    return collectives.exchange(x, group, run, lambda g: collect(g, route, group, width, unit))


def collect(tile: Tensor, route: Route, group: Group, width: int, unit: int = 1) -> Tensor:
    """Turns this rank's tile into its rows, with `width` columns. It is the adjoint of `spread`."""
    if route.is_home:
        return tile
    port = Port(route, tile.new_empty(0, *tile.shape[1:-1], width), unit)

    def run(tile: Tensor) -> Tensor:
        outbox = Outbox(port, exchanges := Exchanges(group))
        with group.ledger.exchange("from tiles", port.key):
            for round in route.outward:
                piece = take(tile, round.piece)
                outbox.send(round, piece.clone() if round.is_local else piece)
            exchanges.finish()
        return outbox.receive(0)

    return collectives.exchange(tile, group, run, lambda grad: spread(grad, route, group, unit))
