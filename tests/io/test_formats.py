"""The formats of tables, and random tables through the libraries that write them."""

import csv
import json
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

import pyg_neutron as pn

from tables import converted, with_warnings

TABLES = Path(__file__).parents[3] / "shared" / "data" / "tables"
EDGES = pd.DataFrame(
    {"source": ["2024-01-02", "b", "c"], "target": list("bcb"), "weight": [1, 2, 3.5]}
)
EXPECTED = {
    "node_id": ["2024-01-02", "b", "c"],
    "edge_index": [[0, 1, 2], [1, 2, 1]],
    "edge_weight": [1, 2, 3.5],
}


@pytest.mark.parametrize(
    ("name", "nodes", "edges"),
    [
        ("ca-GrQc.txt", 5242, 28980),
        ("cora.cites", 2708, 5429),
        ("out.dolphins", 62, 159),
        ("email-Eu-core.csv", 1005, 25571),
        ("karate.mtx", 34, 156),
        ("netscience.mtx", 1589, 5484),
    ],
)
def test_public_files(name, nodes, edges, tmp_path):
    if not TABLES.exists():
        pytest.skip("needs the public tables")
    found, said = with_warnings(tmp_path, TABLES / name)
    assert (len(found["node_id"]), len(found["pairs"]), said) == (nodes, edges, "")


def test_feather_and_json_lines(tmp_path):
    EDGES.to_feather(tmp_path / "e.feather", chunksize=2)
    for name in ("e.jsonl", "e.json", "e.txt", "e.jsonl.gz"):
        EDGES.to_json(tmp_path / name, orient="records", lines=True)
    for path in list(tmp_path.iterdir()):
        assert converted(tmp_path, path) == EXPECTED, path
    EDGES.to_json(tmp_path / "e.json", orient="records")
    with pytest.raises(ValueError, match="an object on each line"):
        converted(tmp_path, tmp_path / "e.json")
    lines = '{"source":0,"target":1}\n\n' * 999 + '{"target":1}\n'
    with pytest.raises(ValueError, match="line 1999: an empty cell"):
        converted(tmp_path, lines, memory_budget="1MiB")


@pytest.mark.parametrize("form", ["parquet", "csv", "no header", "one header", "json"])
def test_a_folder_of_parts_is_one_table(form, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    (folder / "_SUCCESS").touch()
    (folder / ".part-0.crc").write_bytes(b"\0")
    for at, part in {0: EDGES[:0], 2: EDGES[:2], 7: EDGES[:0], 10: EDGES[2:]}.items():
        if form == "parquet":
            part.reset_index(drop=True).to_parquet(folder / f"part-{at}.snappy.parquet")
        elif form == "json":
            part.to_json(folder / f"part-{at}.json", orient="records", lines=True)
        else:
            header = form == "csv" or (form == "one header" and at == 2)
            part.to_csv(folder / f"part-{at}.csv", index=False, header=header)
    assert converted(tmp_path, folder) == EXPECTED


def test_folders_add_columns_and_unlike_files_are_no_parts(tmp_path):
    nodes = pd.DataFrame({"id": [5, 6, 7], "f": [0.5, 1, 2], "split": ["train", "test", "train"]})
    nodes.to_parquet(tmp_path / "nodes", partition_cols=["split"], index=False)
    found = converted(tmp_path, "5 6\n", features=tmp_path / "nodes")
    assert (found["node_id"], found["train_mask"]) == ([6, 5, 7], [False, True, True])
    (folder := tmp_path / "parts").mkdir()
    (folder / "part-0.csv").write_text("source,target\na,b\n")
    for name, message in [("part-1.csv", "other columns"), ("nodes.csv", "Name the file")]:
        (folder / name).write_text("target,source\nc,d\n")
        with pytest.raises(ValueError, match=message):
            converted(tmp_path, folder)


def test_sparse_matrices(tmp_path):
    dense = np.array([[0, 2, 0, 0], [0, 0, 3, 0], [0] * 4, [0] * 4], np.float32)
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_matrix(dense))
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.coo_matrix(dense))
    expected = {"edge_index": [[0, 1], [1, 2]], "edge_weight": [2, 3], "x": dense.tolist()}
    assert converted(tmp_path, tmp_path / "a.npz", features=tmp_path / "a.npz") == expected
    found = converted(
        tmp_path, tmp_path / "a.mtx", features=tmp_path / "a.mtx", labels="id,y\n4,7\n"
    )
    assert found == expected | {"node_id": [1, 2, 3, 4], "y": [-1, -1, -1, 7]}

    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_matrix(np.ones((300, 200))))
    np.savez(tmp_path / "b.npz", x=dense)
    for name, options, message in [
        ("a.npz", {}, "--node-types"),
        ("a.npz", {"memory_budget": "1MiB"}, "is read whole"),
        ("b.npz", {}, r"each of its arrays \(x\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            converted(tmp_path, tmp_path / name, **options)
    pn.convert(tmp_path / "a.npz", tmp_path / "graph", node_types=("doc", "word"))
    assert pn.FeatureSlicedData.load(tmp_path / "graph")["word"].num_nodes == 200


def test_a_column_of_long_texts_is_not_read(tmp_path):
    notes = ["short"] * 300 + [f"{at} " * 500 for at in range(300)]
    table = {"id": range(600), "note": notes, "f": np.arange(600) / 2}
    read, original = set(), pq.ParquetFile.iter_batches

    def spy(file, step, groups, columns, **options):
        read.update(columns)
        return original(file, step, groups, columns, **options)

    with mock.patch.object(pq.ParquetFile, "iter_batches", spy):
        found, said = with_warnings(tmp_path, "0 1\n", features=table)
    assert read == {"id", "f"} and found["x"][599] == [299.5] and "left out 'note'" in said


@pytest.mark.parametrize(
    "write", [pq.write_table, pyarrow.feather.write_feather, pyarrow.csv.write_csv]
)
def test_the_steps_of_python_do_not_multiply_blocks_by_columns(write, tmp_path):
    x = np.random.default_rng(0).random((300, 200), np.float32)
    path = tmp_path / f"x.{write.__module__.split('.')[1].strip('_')}"
    write(pa.table({f"f{at}": x[:, at] for at in range(200)} | {"id": range(300)}), str(path))
    with mock.patch("pyg_neutron.io.importers.blocks.Block._floats") as one_column:
        found = converted(tmp_path, "0 1\n", features=path, memory_budget="2MiB")
    assert found["x"] == x.tolist() and not one_column.called


PIECES = [
    *"ab7é0#%;|,'\"\\=-+. \t",
    "\n",
    "\r\n",
    "\r",
    '""',
    ", ",
    ', "',
    "\n#",
    "\n\n",
    "NA",
    "1e3",
    "中",
]
NAMES = [("source", "target"), ("src_node", "dst_node"), ("From", "To"), ("from_user", "to_user")]


def awkward(rng):
    return "".join(rng.choices(PIECES, k=rng.randint(1, 5)))


def random_ids(rng, count):
    """No format keeps spaces around an id, or tells `write_table`'s apostrophe from another."""
    if rng.random() < 0.3:
        return rng.sample(range(rng.choice([count, 10**6, 2**62])), count)
    ids = {"node": None}
    while len(ids) < count:
        ids[awkward(rng).strip().lstrip("'").strip() or "node"] = None
    return rng.sample(list(ids), count)


def write_randomly(rng, path, columns, key):
    """Through pandas, Arrow or `csv`, with the columns in any order."""
    names = rng.sample(list(columns), len(columns))
    frame = pd.DataFrame({name: columns[name] for name in names})
    way, quoting = (
        rng.randrange(7),
        rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    )
    separator, end = rng.choice(",,\t;| "), rng.choice(["\n", "\r\n"])
    path = path.with_suffix(
        [".csv", ".csv", ".csv", ".parquet", ".parquet", ".feather", ".jsonl"][way]
    )
    index = rng.choice([None, "plain", "shuffled", key])
    if index == "shuffled":
        frame.index = rng.sample(range(len(frame)), len(frame))
    indexed = frame.set_index(key) if index == key else frame
    if way == 0:
        indexed.to_csv(path, sep=separator, quoting=quoting, index=bool(index), lineterminator=end)
    elif way == 1:
        with open(path, "w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as file:
            writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=end)
            writer.writerows([names, *zip(*(columns[name] for name in names), strict=True)])
    elif way == 2:
        options = pyarrow.csv.WriteOptions(delimiter=separator)
        pyarrow.csv.write_csv(pa.table({name: columns[name] for name in names}), path, options)
    elif way == 3:
        indexed.to_parquet(path, row_group_size=rng.randint(1, 50))
    elif way == 4:
        pq.write_table(pa.table({name: columns[name] for name in names}), path)
    elif way == 5:
        pyarrow.feather.write_feather(indexed, path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))
    return path


def round_trip(seed, folder):
    """Whether the tables were read. It fails if they were read as another graph in silence."""
    rng = random.Random(seed)
    count, (source, target) = rng.randint(3, 40), rng.choice(NAMES)
    ids = random_ids(rng, count)
    pairs = [tuple(rng.choices(ids, k=2)) for _ in range(rng.randint(1, 150))]
    weights, x = ([rng.randrange(64) / 4 for _ in rows] for rows in (pairs, ids))
    labels = rng.choices(["cat", "a, b", 'say "x"', "#1\nfan"], k=count)
    edges = {source: [a for a, _ in pairs], target: [b for _, b in pairs], "weight": weights}
    nodes = {"id": ids, "f": x, "label": labels}
    for table, rows in ((edges, pairs), (nodes, ids)):
        if rng.random() < 0.5:
            table["note"] = [awkward(rng) + "z" for _ in rows]
    has_nodes = rng.random() < 0.7
    options = {"features": write_randomly(rng, folder / "nodes", nodes, "id")} if has_nodes else {}
    try:
        path = write_randomly(rng, folder / "edges", edges, source)
        found, said = with_warnings(folder, path, **options, memory_budget="64KiB")
    except ValueError as error:
        assert str(folder) in str(error)
        return False
    if "read as a comment" in said:
        return False
    assert [tuple(map(str, x)) for x in found["pairs"]] == [tuple(map(str, x)) for x in pairs], seed
    assert found["edge_weight"] == weights and "edge_attr" not in found, seed
    if has_nodes:
        assert found["node_id"] == ids and found["x"] == [[value] for value in x], seed
        assert [found["class_names"][y] for y in found["y"]] == labels, seed
    return True


def test_random_tables_come_back_as_the_same_graph_or_are_refused(tmp_path):
    read = [round_trip(seed, tmp_path) for seed in range(80)]
    assert sum(read) > 55
