"""What the benchmarks compare."""

from typing import NamedTuple

OURS, CSR, EDGE_INDEX, FLOOR = "pyg_neutron", "PyG, CSR", "PyG, edge_index", "dense floor"
COMPILED = "PyG, torch.compile"
METIS = "partitioned"  # The strategy `rows`, on the parts that METIS finds.


class Case(NamedTuple):
    model: str
    shape: str
    system: str = OURS
    dropout: float = 0.0
    ranks: int = 1
    threads: int = 1
    chunks: int | None = None
    device: str = "cpu"
    depth: int = 2
    recompute: bool = False
    reuse: bool = True
    autocast: bool = False
    huge_pages: bool = True  # For all of torch's allocations.
    aggr: str = "mean"  # SAGE's and EdgeConv's.
    norm: str | None = None  # "batch" or "layer", between the layers.
    residual: bool = False
    backend: str = "auto"
    strategy: str = "tensor"

    @property
    def label(self):
        notes = {
            self.strategy: self.strategy != "tensor",
            "one chunk": self.chunks == 1,
            f"{self.depth} layers": self.depth != 2,
            "recompute": self.recompute,
            "reuse=False": not self.reuse,
            "bfloat16 autocast": self.autocast,
            "default allocator": not self.huge_pages,
            self.aggr: self.aggr != "mean",
            f"{self.norm} norm": self.norm is not None,
            "residual": self.residual,
            "cuSPARSE": self.backend == "cusparse",
        }
        return ", ".join([self.system, *(note for note, applies in notes.items() if applies)])


def ranks(cores):
    """More ranks of one thread each, by columns and by rows."""
    for shape in ("reddit-like", "products-like", "communities", "mesh"):
        case = Case("GCN", shape, ranks=2)
        yield from (case._replace(ranks=1), case)
        yield from (case._replace(strategy=name) for name in ("rows", METIS, "auto"))
    for name in ("tensor", "rows"):
        # Dropout makes the wide first layer propagate at every step.
        yield Case("GCN", "products-like", dropout=0.5, ranks=2, strategy=name)
        yield Case("GCN", "products-like", ranks=4, strategy=name)
    yield Case("GCN", "products-like", ranks=2, chunks=1)


def gcn(cores):
    """A 2-layer GCN beside its peers. Every system gets all the cores."""
    peers = {
        ("reddit-like", 0.0): [CSR, "DGL", FLOOR],  # With an edge_index, PyG needs over 24 GiB.
        ("reddit-like", 0.5): [CSR, "DGL"],
        ("products-like", 0.0): [EDGE_INDEX, CSR, "DGL", FLOOR],
        ("products-like", 0.5): [CSR, "DGL"],
        ("arxiv-like", 0.0): [CSR, "DGL"],
        ("communities", 0.0): ["DGL"],
    }
    for (shape, dropout), systems in peers.items():
        yield from (Case("GCN", shape, name, dropout, threads=cores) for name in [OURS, *systems])


def full(cores):
    """Reddit's size. PyG needs about 12 GiB for it."""
    yield from (Case("GCN", "full Reddit", name, threads=cores) for name in (OURS, "DGL", CSR))


def layers(cores):
    """GATv2, SAGE and the decoupled GCN."""
    for system in (OURS, EDGE_INDEX, "DGL"):
        yield Case("GATv2", "arxiv-like", system, threads=cores)
    yield Case("GATv2", "reddit-like", threads=cores)
    yield from (Case("SAGE", "products-like", name, threads=cores) for name in (OURS, CSR, "DGL"))
    deep = Case("GCN", "products-like", threads=cores, depth=4)
    yield deep
    for recompute in (False, True):
        yield deep._replace(model="decoupled GCN", recompute=recompute)


def messages(cores):
    """Layers that run their own message function, link prediction, and a state on edges."""
    cases = [Case(model, "arxiv-like") for model in ("Transformer", "ResGated", "GEN", "own")]
    cases += [Case("EdgeConv", "arxiv-like", aggr=aggr) for aggr in ("mean", "max")]
    for case in cases:
        systems = [OURS, EDGE_INDEX, *[COMPILED] * (case.aggr == "mean")]
        systems += ["DGL"] * (case.model == "Transformer")
        yield from (case._replace(system=name, threads=cores) for name in systems)
    for case in (cases[0], cases[3]):
        yield from (case, case._replace(ranks=2))
    yield Case("Transformer", "reddit-like", threads=cores)
    yield from (Case("GAE", "arxiv-like", name, threads=cores) for name in (OURS, EDGE_INDEX, CSR))
    case = Case("MeshGraphNet", "small mesh", depth=8)
    yield from (
        case._replace(ranks=4, strategy="rows"),
        case._replace(system=EDGE_INDEX, threads=cores),
    )
    yield from (
        Case("Transformer", "Cora-like", name, threads=cores) for name in (OURS, EDGE_INDEX)
    )


def options(cores):
    """One setting changed at a time."""
    case = Case("GCN", "products-like", threads=cores)
    yield from (case, case._replace(reuse=False), case._replace(autocast=True))
    yield from (case._replace(system=name, huge_pages=False) for name in (OURS, "DGL"))


def small(cores):
    """Small graphs, where Python and the ranks' messages count for most."""
    yield from (Case("GCN", "Cora-like", name, threads=cores) for name in (OURS, EDGE_INDEX, CSR))
    yield from (Case("GATv2", "Cora-like", name, threads=cores) for name in (OURS, EDGE_INDEX))
    case = Case("SAGE", "grid", dropout=0.5, threads=cores, depth=5, norm="layer", residual=True)
    yield from (case, case._replace(ranks=2, threads=max(1, cores // 2)))
    yield from (case._replace(system=name) for name in (EDGE_INDEX, CSR))


SUITES = {
    "ranks": ranks,
    "gcn": gcn,
    "full": full,
    "layers": layers,
    "messages": messages,
    "small": small,
    "options": options,
}
