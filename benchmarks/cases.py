"""What the benchmarks compare."""

from typing import NamedTuple


class Case(NamedTuple):
    model: str
    shape: str
    system: str = "pyg_neutron"
    dropout: float = 0.0
    ranks: int = 1
    threads: int = 1
    chunks: int | None = None
    overlap: bool = True
    device: str = "cpu"
    depth: int = 2
    recompute: bool = False

    @property
    def label(self):
        notes = ["one chunk"] * (self.chunks == 1) + ["no overlap"] * (not self.overlap)
        notes += [f"{self.depth} layers"] * (self.depth != 2) + ["recompute"] * self.recompute
        return ", ".join([self.system, *notes])


def gcn(cores):
    """A 2-layer GCN beside its peers. Every system gets all the cores."""
    for shape in ("reddit-like", "products-like"):
        for dropout in (0.0, 0.5):
            systems = ["pyg_neutron", "PyG, CSR", "DGL", "dense floor"]
            if shape == "products-like" and not dropout:  # On reddit-like it needs over 24 GiB.
                systems.insert(1, "PyG, edge_index")
            yield from (Case("GCN", shape, system, dropout, threads=cores) for system in systems)


def ranks(cores):
    """More ranks of one thread each, and the overlap."""
    case = Case("GCN", "products-like")
    yield from (case._replace(ranks=count) for count in (1, 2, 4))
    yield case._replace(threads=2)  # What a second core gives without any exchange.
    yield case._replace(ranks=2, overlap=False)
    yield case._replace(ranks=2, chunks=1)


def layers(cores):
    """GATv2, SAGE and the decoupled GCN."""
    for dropout in (0.0, 0.5):
        for system in ("pyg_neutron", "PyG, edge_index", "DGL"):
            yield Case("GATv2", "arxiv-like", system, dropout, threads=cores)
    yield Case("GATv2", "reddit-like", threads=cores)
    for system in ("pyg_neutron", "PyG, CSR", "DGL"):
        yield Case("SAGE", "products-like", system, threads=cores)
    deep = Case("GCN", "products-like", threads=cores, depth=4)
    yield deep
    for recompute in (False, True):
        yield deep._replace(model="decoupled GCN", recompute=recompute)


SUITES = {"gcn": gcn, "ranks": ranks, "layers": layers}
