"""Writes a saved graph without pyg_neutron: a triangle, in the folder `triangle`.

docs/formats.md describes the format.
"""

import json
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

folder = Path("triangle/arrays")
folder.mkdir(parents=True)


def array(name, values, dtype):
    values = np.asarray(values, dtype)
    raw = values.tobytes()
    sums = b"".join(xxh3_64_digest(raw[at : at + 2**20]) for at in range(0, len(raw), 2**20))
    (folder / name).write_bytes(raw)
    (folder / f"{name}.sum").write_bytes(sums)
    checksum = xxh3_64_hexdigest(sums)
    return {"file": name, "dtype": dtype, "shape": values.shape, "checksum": checksum}


rowptr = array("rowptr", [0, 1, 2, 3], "int64")
edges = {"type": None, "size": [3, 3], "count": 3, "symmetric": False}
edges["by_target"] = {"rowptr": rowptr, "col": array("sources", [2, 0, 1], "int32")}
edges["by_source"] = {"rowptr": rowptr, "col": array("targets", [1, 2, 0], "int32")}
x = {"type": None, "name": "x", "form": "tensor", "array": array("x", np.eye(3), "float32")}
manifest = {"format": "pyg_neutron.graph", "version": 1, "digest": "0" * 16, "folder": "arrays"}
manifest |= {"nodes": [{"type": None, "count": 3}], "edges": [edges], "attributes": [x]}
text = json.dumps(manifest)
text = text.replace("0" * 16, xxh3_64_hexdigest(text.encode()), 1)
Path("triangle/manifest.json").write_text(text)
