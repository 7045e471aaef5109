"""`Exchanges`: the all-to-alls that are in flight while a rank computes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from torch import Tensor

from ..distributed import Group
from ..distributed.group import Trade
from ..kernels.spans import span


class Transfer:
    """An exchange in flight. Waiting for it frees what was sent."""

    def __init__(self, trade: Trade, then: Callable[[], None] | None) -> None:
        self.trade: Trade | None = trade
        self.then = then

    def is_ready(self) -> bool:
        return self.trade is None or self.trade.is_completed()

    def wait(self) -> None:
        trade, then, self.trade, self.then = self.trade, self.then, None, None
        if trade is not None:
            with span("exchange"):
                trade.wait()
                if then is not None:
                    then()


class Exchanges:
    """The exchanges of one pass. All ranks start the same ones, in the same order."""

    def __init__(self, group: Group, overlap: bool = True) -> None:
        self.group, self.overlap = group, overlap
        self.pending: deque[Transfer] = deque()

    def start(
        self,
        out: Tensor,
        x: Tensor,
        receive: dict[int, int],
        send: dict[int, int],
        then: Callable[[], None] | None = None,
    ) -> Transfer:
        """Starts an all-to-all from `x` into `out`. `then` runs once that has arrived.

        `receive` and `send` count the elements from and to each peer.
        """
        self.free_completed()
        ranks = range(self.group.size)
        counts = [[given.get(rank, 0) for rank in ranks] for given in (receive, send)]
        with span("exchange"):
            self.pending.append(transfer := Transfer(self.group.trade(out, x, *counts), then))
        if not self.overlap:
            transfer.wait()
        return transfer

    def free_completed(self) -> None:
        while self.pending and self.pending[0].is_ready():
            self.pending.popleft().wait()

    def finish(self) -> None:
        while self.pending:
            self.pending.popleft().wait()
