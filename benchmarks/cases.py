"""What the benchmarks compare."""

from typing import NamedTuple

OURS, CSR, EDGE_INDEX = "pyg_neutron", "PyG, CSR", "PyG, edge_index"
COMPILED = "PyG, torch.compile"
METIS = "partitioned"  # The strategy `rows`, on the parts that METIS finds.


class Case(NamedTuple):
    model: str
    shape: str
    system: str = OURS
    dropout: float = 0.0
    ranks: int = 1
    threads: int = 1
    device: str = "cpu"
    depth: int = 2
    recompute: bool = False
    reuse: bool = True
    autocast: bool = False
    aggr: str = "mean"  # SAGE's and EdgeConv's.
    norm: str | None = None  # "batch" or "layer", between the layers.
    residual: bool = False
    backend: str = "auto"
    strategy: str = "tensor"
    pipeline: bool = True

    def widths(self, shapes):
        features, hidden, classes = shapes[self.shape].widths
        return [features, *[hidden] * (self.depth - 1), classes]

    @property
    def title(self):
        notes = {
            f"{self.depth} layers": self.depth != 2,
            self.aggr: self.aggr != "mean",
            f"{self.norm} norm": self.norm is not None,
            "residual": self.residual,
            "dropout": self.dropout > 0,
        }
        return ", ".join([self.model, *(note for note, applies in notes.items() if applies)])

    @property
    def label(self):
        notes = {
            "one thread": self.ranks == self.threads == 1 and self.device == "cpu",
            f"{self.ranks} ranks": self.ranks > 1,
            self.strategy: self.ranks > 1,
            "no pipeline": not self.pipeline,
            "recompute": self.recompute,
            "reuse=False": not self.reuse,
            "bfloat16 autocast": self.autocast,
            "cuSPARSE": self.backend == "cusparse",
        }
        return ", ".join([self.system, *(note for note, applies in notes.items() if applies)])


def beside(case, *peers):
    return [case, *(case._replace(system=system) for system in peers)]


def peers(cores):
    """One process with all the cores. With an `edge_index`, PyG's GCN is slower and far larger."""
    for model, shape, dropout, others in [
        ("GCN", "reddit-like", 0.0, [CSR, "DGL"]),
        ("GCN", "products-like", 0.0, [CSR, "DGL"]),
        ("GCN", "products-like", 0.5, [CSR, "DGL"]),
        ("GCN", "full Reddit", 0.0, ["DGL"]),
        ("SAGE", "products-like", 0.0, [CSR, "DGL"]),
        ("GATv2", "arxiv-like", 0.0, [EDGE_INDEX, "DGL"]),
    ]:
        yield from beside(Case(model, shape, dropout=dropout, threads=cores), *others)


def messages(cores):
    """Layers that run their own message function."""
    yield from beside(Case("Transformer", "arxiv-like", threads=cores), EDGE_INDEX, COMPILED, "DGL")
    for model in ("ResGated", "GEN", "own", "EdgeConv"):
        yield from beside(Case(model, "arxiv-like", threads=cores), EDGE_INDEX, COMPILED)
    yield from beside(Case("EdgeConv", "arxiv-like", threads=cores, aggr="max"), EDGE_INDEX)


def halos(cores):
    """Such layers on two ranks beside one. Two shared cores are too noisy for the page."""
    for model in ("Transformer", "own"):
        yield from (Case(model, "arxiv-like", ranks=ranks) for ranks in (1, 2))


def edges(cores):
    """Link prediction, a state on edges, and attention that PyG has no room for."""
    yield from beside(Case("GAE", "arxiv-like", threads=cores), EDGE_INDEX, CSR)
    case = Case("MeshGraphNet", "small mesh", depth=8)
    yield case._replace(ranks=4, strategy="rows")
    yield case._replace(system=EDGE_INDEX, threads=cores)
    yield Case("Transformer", "reddit-like", threads=cores)


def small(cores):
    """Small graphs, where Python and the ranks' messages count for most."""
    for model in ("GCN", "GATv2", "Transformer"):
        yield from beside(Case(model, "Cora-like", threads=cores), EDGE_INDEX)
    case = Case("SAGE", "grid", dropout=0.5, threads=cores, depth=5, norm="layer", residual=True)
    yield from (*beside(case, EDGE_INDEX), case._replace(ranks=2, threads=max(1, cores // 2)))


def ranks(cores):
    """Two ranks beside one, with a thread for each."""
    for shape, strategies in [
        ("reddit-like", ["tensor", "rows"]),
        ("products-like", ["tensor", "rows"]),
        ("communities", ["tensor", METIS]),
    ]:
        yield Case("GCN", shape)
        yield from (Case("GCN", shape, ranks=2, strategy=name) for name in strategies)
    case = Case("GATv2", "arxiv-like", ranks=2)
    yield from (case._replace(ranks=1), case, case._replace(strategy="rows"))
    yield from (case._replace(strategy="task", pipeline=pipeline) for pipeline in (True, False))


def memory(cores):
    """A deep model, with the setting that takes least."""
    case = Case("GCN", "products-like", depth=4, reuse=False, ranks=4)
    yield from (case._replace(ranks=1, threads=cores), case, case._replace(strategy="rows"))
    case = case._replace(model="decoupled GCN", recompute=True)
    yield from (case._replace(ranks=1, threads=cores), case._replace(strategy="hybrid"))


CASES = {x.__name__: x for x in (peers, messages, halos, edges, small, ranks, memory)}
