"""The rates of one rank, stated or measured."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ..distributed import Group
from ..distributed.agreement import Agreement
from ..distributed.routes import by_columns
from ..engine import propagate
from ..engine.transport import collect, spread
from ..graph import Graph, read_edges
from ..graph.attention import attention_graph
from ..kernels.dense import linear, relu
from ..kernels.keys import Keys
from ..ops.attention import attend

# The largest probe: well past the caches, and done in a few seconds.
NODES, EDGES = {"cpu": 1 << 18, "cuda": 1 << 21}, {"cpu": 1 << 22, "cuda": 1 << 25}
ROUNDS = 3
BACKWARD = 3  # Attention's backward costs this many forward passes.


@dataclass(frozen=True)
class Hardware:
    """The rates of one rank while all ranks work, per second."""

    dense: float  # Floating-point operations of a matrix product.
    memory: float  # Bytes that row-wise operations read and write.
    exchange: float  # Bytes sent, while as many arrive.
    sparse: float  # Bytes of a sparse product, as `sparse_bytes` counts them.
    attention: float  # Bytes of attention, as `attention_bytes` counts them.
    allocation: float = math.inf  # Bytes of new memory touched for the first time.
    storage: float = 1e10  # Bytes read from files under a budget. It is never measured.
    latency: float = 3e-5  # Seconds for a small message.
    cpu: bool = False  # A CPU copies its exchanges itself, and skips rows of zeros.

    @classmethod
    def stated(cls, rates: Hardware | Mapping[str, Any]) -> Hardware:
        """Sparse products and attention run at the rate of `memory`, unless they are given."""
        if isinstance(rates, Hardware):
            return rates
        names = [field.name for field in fields(cls)]
        if not isinstance(rates, Mapping) or not {*names[:3]} <= {*rates} <= {*names}:
            raise ValueError(
                f"'hardware' is a dict with {', '.join(names[:3])} and perhaps "
                f"{', '.join(names[3:])} (got {rates!r})"
            )
        for name, rate in rates.items():
            number = isinstance(rate, int | float) and 0 <= rate < math.inf
            if not number or (rate == 0 and name in names[:7]):
                raise ValueError(f"hardware[{name!r}] must be a positive number (got {rate!r})")
        sparse = rates.get("sparse", rates["memory"])
        return cls(**{"sparse": sparse, "attention": sparse, **rates})

    def __str__(self) -> str:
        rates = ("memory", "sparse", "attention", "exchange")
        listed = ", ".join(f"{name} {getattr(self, name) / 1e9:,.2f} GB/s" for name in rates)
        return f"dense {self.dense / 1e9:,.1f} GFLOP/s, {listed}"


def sparse_bytes(nodes: int, edges: float, width: float) -> float:
    """What one product touches. Finding an edge's row costs as much as reading 48 bytes of it."""
    return edges * (48 + 32 * math.ceil(width / 32)) + nodes * (64 + 2 * width)


def attention_bytes(nodes: int, edges: int, width: float, heads: float) -> float:
    """The bytes that attention touches for its scores, softmax and sum."""
    return (edges + nodes) * (48 + width + 24 * heads)


def probe(
    group: Group,
    device: torch.device | str,
    nodes: int | None = None,
    edges: int | None = None,
    budget: int | None = None,
) -> Hardware:
    """Times the package's own kernels and exchanges for a few seconds. Every rank must call it.

    All ranks get the slowest rank's rates. A graph's `nodes` and `edges` make the probe resemble
    it. One rank has no exchange to time, and assumes a sixteenth of its `memory` rate.
    """
    device = torch.device(device)
    kind = "cpu" if device.type == "cpu" else "cuda"
    degree = 16 if nodes is None or edges is None else min(64, max(1, edges // max(1, nodes)))
    count = max(256, min(nodes or NODES[kind], NODES[kind], EDGES[kind] // min(degree, 32)))
    count = max(256, min(count, (budget or 1 << 62) // (4096 + 128 * degree)))
    source = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=source, device=device, dtype=torch.float32)

    def seconds(run: Callable[[], Any]) -> float:
        group.share(0)
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (
            max(other for (other,) in group.share(int(1e9 * (time.perf_counter() - start)))) / 1e9
        )

    def both_ways(run: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], Any]:
        inputs = tuple(x.detach().requires_grad_() for x in inputs)
        grad = run(*inputs).detach()
        return lambda: torch.autograd.grad(run(*inputs), inputs, grad)

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(kind, enabled=False):
        with Agreement(group, "probe") as agreement:
            agreement.require({"the size of the probe": (count, degree)})
            x, narrow = random(min(count // 2, NODES[kind] // 4), 256) - 0.5, random(count, 32)
            # Degrees follow a power law, and the numbering has no locality.
            ends = (count * random(2, count * degree) ** 2.2).long().clamp_(max=count - 1)
            graph = Graph(torch.randperm(count, generator=source, device=device)[ends], count)
            scored = attention_graph(read_edges(graph, None, (count, count)), True)
            del ends
        route = by_columns(group.rank, (count,) * group.size, range(group.size), 1)
        runs = [
            both_ways(linear, x, random(128, 256)),
            both_ways(relu, x),
            x.neg_,
            lambda: propagate(narrow, graph),
            both_ways(
                lambda value, keys, att: attend(scored, Keys(value, keys, att, 0.2), value, None),
                *(random(count, 2, 16), random(count, 2, 16), random(2, 16)),
            ),
            lambda: collect(spread(narrow, route, group), route, group, narrow.size(1)),
            lambda: [group.share(0) for _ in range(8)],
        ]
        # They take turns, since a shared machine's speed drifts. The first round compiles.
        rounds = [[seconds(run) for run in runs] for _ in range(1 + ROUNDS)][1:]
    times = map(statistics.median, zip(*rounds, strict=True))
    dense, gated, streaming, sparse, attention, trip, messages = times
    memory = 2 * x.nbytes / streaming
    allocation = 2 * x.nbytes / max(gated / 100, gated - 5 * x.nbytes / memory)
    dense = max(dense / 2, dense - 4.5 * x.nbytes / memory - 1.5 * x.nbytes / allocation)
    return Hardware(
        dense=6 * x.numel() * 128 / dense,
        memory=memory,
        exchange=2 * narrow.nbytes * (1 - 1 / group.size) / trip or memory / 16,
        sparse=sparse_bytes(count, count * degree, 128) / sparse,
        attention=(1 + BACKWARD) * attention_bytes(count, count * degree, 128, 2) / attention,
        allocation=allocation,
        latency=messages / 8 if group.size > 1 else Hardware.latency,
        cpu=kind == "cpu",
    )
