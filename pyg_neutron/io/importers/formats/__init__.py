"""Opens a table in any of the formats."""

from __future__ import annotations

import re
from pathlib import Path

from ..blocks import Reading, Table
from ..options import Source
from .arrays import ArrayTable
from .columnar import Feather, Parquet
from .json_lines import JsonLines
from .lines import head_of
from .parts import Parts
from .sparse import sparse_table
from .text import Text

_COLUMNAR = {".parquet": Parquet, ".pq": Parquet} | dict.fromkeys([".feather", ".arrow"], Feather)
_OTHERS = (".pt", ".pkl", ".xlsx", ".xls", ".zip", ".xz", ".h5", ".mat", ".orc", ".avro")
# How files of whole graphs begin, and the function of NetworkX that reads each.
_GRAPHS = {
    "GraphML": (r"(?s)<.{0,2000}graphml", "read_graphml"),
    "GEXF": (r"(?s)<.{0,2000}gexf", "read_gexf"),
    "GML": (r"(.*\n){0,4}graph\s*\[", "read_gml"),
    "Pajek": (r"(?i)(%.*\n)*\*(vertices|network)\b", "read_pajek"),
    "DOT": (r"(strict )?(di)?graph\b[^\n,]*\s*\{", "nx_pydot.read_dot"),
    "node-link JSON": (r'(?s)\{.{0,2000}"(nodes|links|edges)"\s*:\s*\[\s*\{', "node_link_graph"),
}


def is_text_file(path: Path) -> bool:
    if path.is_dir():
        return any(is_text_file(x) for x in path.rglob("[!._]*") if x.is_file())
    return path.suffix.lower() not in (".npy", ".npz", *_COLUMNAR)


def open_table(source: Source, reading: Reading) -> Table:
    def open_file(path: Path, first: Table | None = None) -> Table:
        suffix = path.suffix.lower()
        path.open("rb").close()  # The system words it best if there is no such file.
        if suffix in _OTHERS:
            raise ValueError(f"{path} is no table that can be read. Save it as CSV or Parquet")
        if suffix == ".npy":
            return ArrayTable(path, reading, pairs=source.kind == "edges")
        if suffix in _COLUMNAR:
            return _COLUMNAR[suffix](path, reading)
        head = "" if suffix == ".npz" else head_of(path)
        if suffix in (".npz", ".mtx") or re.match("%+MatrixMarket", head):
            return sparse_table(path, reading, source.kind == "edges")
        _refuse_graphs(path, head.lstrip())
        if re.match(r'\s*\{\s*"', head) or (suffix == ".json" and head.strip()):
            return JsonLines(path, reading, head, first)
        return Text(path, reading, source, head, first)

    return (
        Parts(source.path, reading, open_file) if source.path.is_dir() else open_file(source.path)
    )


def _refuse_graphs(path: Path, head: str) -> None:
    for name, (start, reader) in _GRAPHS.items():
        if re.match(start, head):
            raise ValueError(
                f"{path} is a {name} file, which is no table. Read it with networkx.{reader}, and "
                "give torch_geometric.utils.from_networkx(graph) to pyg_neutron.convert"
            )
