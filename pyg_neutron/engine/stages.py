"""Runs T and P tasks as a chain of *stages*, through which the nodes pass chunk by chunk.

A stage is a generator in each direction, which draws chunks from the stage before it and yields
its own. Every rank runs every generator, with empty chunks where the rows are another rank's. So
all ranks start the same exchanges in the same order. A P task on its own is a chain of one stage
and one chunk.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..distributed.routes import length
from ..kernels import memory
from ..ops.base import EdgeOp, Tile, take
from ..ops.spmm import Spmm
from .blocks import Values
from .exchanges import Exchanges
from .schedule import Schedule
from .transport import Inbox, Outbox, Port

Stream = Iterator[Values]


class Stage:
    """One task of a chain, whose two passes map a stream of chunks to another.

    In backward, a chunk holds the gradients of those values whose samples need one.
    """

    inputs: Values  # A sample of each value, without rows.
    outputs: Values
    weights: Sequence[Tensor] = ()
    grad_weights: Sequence[Tensor | None] = ()  # Complete once backward is exhausted.
    saved: Sequence[Tensor | None] = ()  # What autograd keeps between forward and backward.
    failure: Exception | None = None  # On this rank.

    @property
    def key(self) -> object:
        """What the ranks compare. It decides the sizes of the stage's exchanges."""
        raise NotImplementedError

    def forward(self, chunks: Stream, exchanges: Exchanges) -> Stream:
        raise NotImplementedError

    def backward(self, chunks: Stream, exchanges: Exchanges) -> Stream:
        raise NotImplementedError


def learned(samples: Values) -> Values:
    """The values that need a gradient."""
    return {name: x for name, x in samples.items() if x.requires_grad}


def _one_ahead(arrivals: Iterable[Callable[[], Values]]) -> Stream:
    """Starts the next chunk's exchanges before this chunk is waited for."""
    waiting: deque[Callable[[], Values]] = deque()
    for arrival in arrivals:
        waiting.append(arrival)
        del arrival
        if len(waiting) > 1:
            yield waiting.popleft()()
    while waiting:
        yield waiting.popleft()()


@dataclass(eq=False)
class Handover(Stage):
    """Passes values from one group of T ranks to another, each rank's to its counterpart."""

    inputs: Values
    schedule: Schedule
    senders: range
    receivers: range

    def __post_init__(self) -> None:
        self.outputs = self.inputs

    @property
    def key(self) -> object:
        kinds = [(x.shape, x.dtype, x.requires_grad) for x in self.inputs.values()]
        return self.senders, self.receivers, kinds

    def forward(self, chunks: Stream, exchanges: Exchanges) -> Stream:
        return _one_ahead(self.start(at, chunk, exchanges) for at, chunk in enumerate(chunks))

    def backward(self, chunks: Stream, exchanges: Exchanges) -> Stream:
        return self.reversed().forward(chunks, exchanges)

    def reversed(self) -> Handover:
        schedule = self.schedule.backward()
        return Handover(learned(self.inputs), schedule, self.receivers, self.senders)

    def start(self, at: int, chunk: Values, exchanges: Exchanges) -> Callable[[], Values]:
        """Starts to send chunk `at`. Returns the function that waits for what arrives here."""
        if self.senders == self.receivers:
            return partial(dict, {name: chunk[name] for name in self.inputs})
        rank, shift = exchanges.group.rank, self.receivers.start - self.senders.start
        count = sum(map(length, self.schedule.ranges(at, self.receivers)))
        found, transfers = {}, []
        for name, like in self.inputs.items():
            x = chunk[name].to(like.dtype).contiguous()
            found[name] = out = memory.empty((count, *like.shape[1:]), like)
            counts = ({rank - shift: out.numel()}, {rank + shift: x.numel()})
            transfers.append(exchanges.start(out, x, *counts))

        def wait() -> Values:
            for transfer in transfers if count else ():
                transfer.wait()
            return found

        return wait


@dataclass(eq=False)
class Propagate(Stage):
    """A P task: rows go to tiles, an op reduces over their edges, and the result returns to rows.

    Values that later stages need go around the op, through `bypass`.
    """

    op: EdgeOp
    ports: list[tuple[str, Port]]  # The op's inputs. Their samples have the types that travel.
    result: tuple[str, Port]
    bypass: Handover | None = None
    is_causal: bool = False  # Whether edges lead only to later chunks.
    is_reversed: bool = False  # Whether backward takes the chunks from the last to the first.

    def __post_init__(self) -> None:
        passing = self.bypass.inputs if self.bypass else {}
        self.inputs = {**{name: port.like for name, port in self.ports}, **passing}
        self.outputs = {**passing, self.result[0]: self.result[1].like}
        self.weights = self.op.weights
        self.op.learns = self.result[1].like.requires_grad

    @property
    def key(self) -> object:
        ports = [(port.key, port.like.requires_grad) for _, port in (*self.ports, self.result)]
        return ports, isinstance(self.op, Spmm), self.bypass and self.bypass.key

    def forward(self, chunks: Stream, exchanges: Exchanges) -> Stream:
        op, (_, result) = self.op, self.result
        if isinstance(op, Spmm) and op.learns and result.route.works and self.bypass:
            ((_, port),), ((_, source),) = self._backward_ports()
            op.t().prepare(self._inbox(op.t(), port, exchanges), source.route.pieces)

        def compute(tiles: list[Tile]) -> Iterator[list[Tensor]]:
            return map(_listed, op.forward(tiles, result.route.pieces, result.like.dtype))

        yield from self._run(chunks, exchanges, op, compute, self.ports, [self.result], self.bypass)
        # With a placeholder on ranks without a tile, activation checkpointing replays on all.
        self.saved = op.saved or [torch.empty(0)] * (not isinstance(op, Spmm))
        op.saved = ()

    def _backward_ports(self) -> tuple[list[tuple[str, Port]], list[tuple[str, Port]]]:
        """The ports on which the result's gradient enters, and the inputs' gradients leave."""
        (name, result), ports = self.result, self.ports
        if self.is_reversed:
            routes = {id(port.route): port.route.reversed() for _, port in (*ports, (name, result))}
            ports = [(other, port._replace(route=routes[id(port.route)])) for other, port in ports]
            result = result._replace(route=routes[id(result.route)])
        return [(name, result)], ports

    def backward(self, chunks: Stream, exchanges: Exchanges) -> Stream:
        bypass = self.bypass and self.bypass.reversed()
        self.grad_weights = [None] * len(self.weights)
        if not self.op.learns:
            assert bypass is not None
            yield from bypass.forward(chunks, exchanges)
            return
        grad, ports = self._backward_ports()
        source = ports[0][1]
        op: EdgeOp = self.op.t() if isinstance(self.op, Spmm) else self.op
        op.saved, self.saved = self.saved, ()

        def compute(tiles: list[Tile]) -> Iterator[list[Tensor]]:
            if isinstance(op, Spmm):
                return map(_listed, op.forward(tiles, source.route.pieces, source.like.dtype))
            return op.backward(tiles, source.route.pieces)

        yield from self._run(chunks, exchanges, op, compute, grad, ports, bypass, returns_all=False)
        self.grad_weights = op.grad_weights or [torch.zeros_like(x) for x in self.weights]
        op.saved, op.grad_weights, op.grad_target = (), (), None

    def _inbox(self, op: EdgeOp, port: Port, exchanges: Exchanges) -> Inbox:
        if not isinstance(op, Spmm):
            return Inbox(port, exchanges, is_causal=self.is_causal)
        scale = op.source_scale(port.like.dtype)
        inbox = Inbox(port, exchanges, scale, pads=True, is_causal=self.is_causal)
        inbox.split = None if self.is_reversed else inbox.split  # Its chunks differ in each step.
        return inbox

    def _run(
        self,
        chunks: Stream,
        exchanges: Exchanges,
        op: EdgeOp,
        compute: Callable[[list[Tile]], Iterator[list[Tensor]]],
        inward: list[tuple[str, Port]],
        outward: list[tuple[str, Port]],
        bypass: Handover | None,
        returns_all: bool = True,
    ) -> Stream:
        """Either pass: sends all chunks to the tiles, computes, and yields the returning chunks.

        Backward unsets `returns_all`. Then only the values that need a gradient get one, which is
        added to any that came through `bypass` under the same name.
        """
        route = outward[0][1].route
        inboxes = [self._inbox(op, port, exchanges) for _, port in inward]
        if isinstance(op, Spmm) and route.works:
            op.prepare(inboxes[0], route.pieces)
        passing: deque[Callable[[], Values]] = deque()
        for at, chunk in enumerate(chunks):
            for index, (name, _) in enumerate(inward):
                inboxes[index].send(at, chunk[name])
            passing.append(bypass.start(at, chunk, exchanges) if bypass else dict)
            del chunk
        pieces = compute(list(inboxes)) if route.works else None
        del inboxes
        outboxes = {
            index: Outbox(port, exchanges)
            for index, (_, port) in enumerate(outward)
            if returns_all or port.like.requires_grad
        }
        on_targets = len(outward) - 1 if op.takes_targets and not returns_all else None

        def send(at: int) -> Callable[[], Values]:
            """Returns the function that waits for the chunk."""
            for count, round in enumerate(r for r in route.outward if r.chunk == at):
                exchanges.free_completed()
                found = next(pieces) if pieces else [None] * len(outward)
                for index, outbox in outboxes.items():
                    if index != on_targets:
                        outbox.send(round, found[index])
                    elif count == 0:
                        _send_all(outbox, at, op.grad_target)
                del found
            if pieces and at == len(route.chunk_rows) - 1:
                deque(pieces, maxlen=0)  # That frees the tiles, and ends the weights' gradients.
            return partial(receive, at)

        def receive(at: int) -> Values:
            chunk = passing.popleft()()
            for index, outbox in outboxes.items():
                name, x = outward[index][0], outbox.receive(at)
                chunk[name] = chunk[name] + x if name in chunk else x
            return chunk

        yield from _one_ahead(map(send, range(len(route.chunk_rows))))


def _listed(x: Tensor) -> list[Tensor]:
    return [x]


def _send_all(outbox: Outbox, chunk: int, tile: Tensor | None) -> None:
    for round in outbox.port.route.outward:
        if round.chunk == chunk:
            outbox.send(round, None if tile is None else take(tile, round.piece))
