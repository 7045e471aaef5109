"""`convert` on tables, and `write_table`."""

import csv
import gzip
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import to_undirected

import pyg_neutron as pn
from pyg_neutron.cli import main

from support import assert_same, rank
from tables import converted, saved

EDGES = "source,target,weight\n70,5,0.5\n5,900,1.25\n900,70,2\n5,70,3\n"
FEATURES = "id,age,height\n5,1.5,2\n900,3,4.25\n70,5,6\n8,7,8\n"
LABELS = "id,label\n70,cat\n5,dog\n8,cat\n"
SPLITS = "id,split\n5,train\n70,test\n8,val\n"
EXPECTED = {
    "node_id": [5, 900, 70, 8],
    "edge_index": [[2, 0, 1, 0], [0, 1, 2, 2]],
    "edge_weight": [0.5, 1.25, 2, 3],
    "x": [[1.5, 2], [3, 4.25], [5, 6], [7, 8]],
    "y": [1, -1, 0, 0],
    "class_names": ["cat", "dog"],
    "train_mask": [True, False, False, False],
    "val_mask": [False, False, False, True],
    "test_mask": [False, False, True, False],
}


def cells(change):
    return lambda text: "".join(
        ",".join(change(cell, at, row) for at, cell in enumerate(line.split(","))) + "\n"
        for row, line in enumerate(text.splitlines())
    )


VARIANTS = {
    "clean": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", "   "),
    "padded": lambda text: text.replace(",", " , "),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "comments": lambda text: "# made, today\n" + text.replace("\n", "\n% one, more, thing\n"),
    "SNAP": lambda text: "# Nodes: 4 Edges: 4\n# " + text.replace(",", "\t"),
    "title": lambda text: "Export of 3 May\n\n" + text,
    "padded title": lambda text: "Export" + "," * text.split()[0].count(",") + "\n" + text,
    "no header": lambda text: text.split("\n", 1)[1],
    "capitals": cells(lambda cell, at, row: cell if row else cell.upper()),
    "empty rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "quotes": cells(lambda cell, at, row: f'"{cell}"'),
    "float ids": cells(lambda cell, at, row: f"{cell}.0" if cell.isdigit() else cell),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "decimal commas and spaces": lambda text: text.replace(",", " ").replace(".", ","),
    "R": lambda text: "".join(
        (f'"{at}" ' + line if at else '"' + line.replace(",", '","') + '"').replace(",", " ") + "\n"
        for at, line in enumerate(text.splitlines())
    ),
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_tables_as_people_save_them(name, tmp_path):
    edges, features, labels, splits = map(VARIANTS[name], (EDGES, FEATURES, LABELS, SPLITS))
    assert converted(tmp_path, edges, features=features, labels=labels, splits=splits) == EXPECTED


def test_one_table_of_nodes_with_other_names(tmp_path):
    features = (
        ",Key,age,town,height,topic,split\n0,5,1.5,Oslo,2,dog,train\n1,900,3,Rome,4.25,,\n"
        "2,70,5,Bern,6,cat,Test\n3,8,7,Riga,8,cat,valid\n"
    )
    edges = "weight,seller,buyer\n0.5,5,70\n1.25,900,5\n2,70,900\n3,70,5\n"
    columns = {"id": "key", "label": "topic", "source": "buyer"}
    with pytest.warns(UserWarning, match="features.csv: left out 'town'"):
        assert converted(tmp_path, edges, features=features, columns=columns) == EXPECTED


def test_ids_without_a_table_of_nodes(tmp_path):
    found = converted(tmp_path, f"{2**62} -3\n7 -3\n", labels="id,y\n7,0.5\n9,2\n")
    assert found["node_id"] == [-3, 7, 9, 2**62] and found["edge_index"] == [[3, 1], [0, 0]]
    np.testing.assert_equal(found["y"], [np.nan, 0.5, 2, np.nan])
    assert converted(tmp_path, "007,7\n7,8\n")["node_id"] == ["007", "7", "8"]
    assert converted(tmp_path, 'from,to\nZoë,"a,\nb"\nNA,Zoë\n')["node_id"] == [
        "Zoë",
        "a,\nb",
        "NA",
    ]
    assert converted(tmp_path, "3,1\n", num_nodes=6) == {"edge_index": [[3], [1]]}
    assert pn.FeatureSlicedData.load(tmp_path / "graph").num_nodes == 6


def as_csv(columns):
    rows = zip(*(np.asarray(x).tolist() for x in columns.values()), strict=True)
    return "".join(",".join(map(str, row)) + "\n" for row in [columns, *rows])


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_in_many_blocks(seed, tmp_path):
    rng, count = np.random.default_rng(seed), 700
    ids = rng.choice(10**12, count, replace=False)
    ids = np.array([f"n-{x}" for x in ids]) if seed % 2 else ids
    ends, weight = rng.integers(count, size=(2, 3000)), rng.random(3000, np.float32)
    x, y = rng.random((count, 12), np.float32), rng.integers(5, size=count)
    order, known = rng.permutation(count), rng.permutation(count)[:200]
    form = as_csv if seed < 2 else dict
    found = converted(
        tmp_path,
        form({"src": ids[ends[0]], "dst": ids[ends[1]], "weight": weight, "age": -weight}),
        nodes=form({"id": ids}),
        features=form({"id": ids[order]} | {f"f{at}": x[order, at] for at in range(12)}),
        labels=form({"id": ids[known], "label": y[known]}),
        memory_budget="512KiB",
    )
    y = np.where(np.isin(np.arange(count), known), y, -1)
    expected = {"node_id": ids, "edge_index": ends, "edge_weight": weight, "x": x, "y": y}
    assert found == {k: v.tolist() for k, v in (expected | {"edge_attr": -weight[:, None]}).items()}


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T.copy(), lambda x: x.T.astype(">f8")])
def test_arrays(layout, tmp_path):
    rng = np.random.default_rng(0)
    ends, x = rng.integers(300, size=(2, 2000)), rng.random((300, 5), np.float32)
    y, masks = rng.integers(4, size=300), rng.random((300, 3)) < 0.5
    options = {"features": np.asfortranarray(x), "labels": y, "splits": masks}
    found = converted(tmp_path, layout(ends), **options, memory_budget="64KiB")
    expected = dict(zip(["train_mask", "val_mask", "test_mask"], masks.T, strict=True))
    expected |= {"edge_index": ends, "x": x, "y": y}
    assert found == {key: value.tolist() for key, value in expected.items()}


def test_a_parquet_column_of_lists(tmp_path):
    features = {"id": ["b", "a"], "embedding": [[1.0, 2.0], [3.0, 4.0]]}
    found = converted(tmp_path, {"from": ["a"], "to": ["b"]}, features=features)
    assert found == {"node_id": ["b", "a"], "x": [[1, 2], [3, 4]], "edge_index": [[1], [0]]}


@pytest.mark.parametrize("budget", [None, "64KiB"])
def test_undirected_keeps_each_pair_once_with_its_first_weight(budget, tmp_path):
    ends, weight = torch.randint(40, (2, 1500)), torch.arange(1500.0)
    edges = as_csv({"source": 3 * ends[0], "target": 3 * ends[1], "weight": weight})
    found = converted(tmp_path, edges, undirected=True, memory_budget=budget)
    ends, weight = to_undirected(ends, weight, reduce="min")
    assert (found["edge_index"], found["edge_weight"]) == (ends.flip(0).tolist(), weight.tolist())


PATH = "source,target\n0,1\n1,2\n"
WORDS = "buyer,seller\nann,bob\nbob,cy\n"
REGIONS = "id,label\n0,EU\n1,NA\n2,\n"
BARS = "user|1,item|7\nuser|2,item|7\n"
LATE = {"id": range(3000), "label": [""] * 2999 + ["cat"]}
GOOD = [
    (PATH, {"features": ",paper_id,f\n0,2,2.5\n1,0,0.5\n2,1,1.5\n"}, {"node_id": [2, 0, 1]}),
    (PATH, {"labels": ",paper_id,label\n0,2,c\n1,0,a\n2,1,b\n"}, {"y": [0, 1, 2]}),
    (PATH, {"features": ",f\n2,7\n0,8\n1,9\n"}, {"node_id": [2, 0, 1], "x": [[7], [8], [9]]}),
    (
        PATH,
        {"features": ",age,f\n2,7,1\n0,8,1\n1,9,1\n", "columns": {"id": "Unnamed: 0"}},
        {"node_id": [2, 0, 1]},
    ),
    (
        PATH,
        {"nodes": "key\n0\n1\n2\n", "labels": "id,y\n2,5\n", "columns": {"id": "key"}},
        {"y": [-1, -1, 5]},
    ),
    ("0,1\n", {"features": "0,1,2\n.5,1.0,2.0\n3.5,4.0,.5\n"}, {"x": [[0.5, 1, 2], [3.5, 4, 0.5]]}),
    ("0,1\n1,2\n", {"labels": "0,1\n1,0\n"}, {"edge_index": [[0, 1], [1, 2]], "y": [1, 0, -1]}),
    ("0,1\n1,2\n0,1\n", {"header": True}, {"edge_index": [[1, 0], [2, 1]]}),
    ("0,1\nann,bob\n", {}, {"node_id": ["ann", "bob"]}),
    (WORDS, {"header": {"edges": True}, "labels": "ann,0\nbob,1\ncy,1\n"}, {"y": [0, 1, 1]}),
    (WORDS, {"header": True, "labels": "id,y\nann,0\nbob,1\n"}, {"y": [0, 1, -1]}),
    ("class,object\nobject,call\n", {"header": False}, {"node_id": ["class", "object", "call"]}),
    ("from\tto\n1\t10\t20\n2\t20\t30\n", {"header": True}, {"node_id": [10, 20, 30]}),
    ("10 20 0,5\n20 30 1\n30 10 2,5\n", {}, {"edge_weight": [0.5, 1, 2.5]}),
    ("a b,c d,1\ne f,c d,2\n", {}, {"node_id": ["a b", "c d", "e f"]}),
    ("ann;bob;0,5\nbob;cy;1,5\n", {}, {"edge_weight": [0.5, 1.5]}),
    ("Export\n1,2\n2,3\n", {}, {"node_id": [1, 2, 3]}),
    (BARS, {"separator": {"edges": ","}}, {"node_id": ["user|1", "item|7", "user|2"]}),
    ("from,to\nann,bob\n", {"labels": "name,score\ncy,\nann,1\nbob,2\n"}, {"y": [1, 2, -1]}),
    (PATH, {"labels": REGIONS, "missing_labels": []}, {"y": [0, 1, -1]}),
    (PATH, {"labels": REGIONS, "missing_labels": ["NA"]}, {"y": [0, -1, -1]}),
    (PATH, {"labels": "label\nNeural Nets\nCase Based\nRule Learning\n"}, {"y": [1, 0, 2]}),
    (PATH, {"labels": as_csv(LATE)}, {"y": [-1] * 2999 + [0], "class_names": ["cat"]}),
    (PATH, {"labels": LATE | {"label": [None] * 2999 + ["cat"]}}, {"y": [-1] * 2999 + [0]}),
    (PATH, {"labels": LATE | {"label": [None] * 2999 + [4]}}, {"y": [-1] * 2999 + [4]}),
]


@pytest.mark.parametrize(("edges", "options", "expected"), GOOD, ids=range(len(GOOD)))
def test_tables_that_are_easy_to_misread(edges, options, expected, tmp_path):
    found = converted(tmp_path, edges, **options, memory_budget="1MiB")
    assert {key: found[key] for key in expected} == expected


def test_a_word_that_is_read_as_no_label_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="'NA' may be a class.*read as no label"):
        assert converted(tmp_path, PATH, labels=REGIONS.replace("EU", "cat"))["y"] == [0, -1, -1]


MANY = "source,target\n" + "1,2\n\n# note\n" * 3000
BAD = [
    (EDGES.encode("utf-16"), {}, r"line 1: not UTF-8"),
    (MANY + "1,x\n", {}, r"edges.csv, line 9002: 'x' in column 2 is not an integer"),
    (MANY + "1,2,3\n", {}, r"edges.csv, line 9002: expected 2 cells, found 3"),
    (MANY + "1,\n", {}, r"edges.csv, line 9002: an empty cell"),
    (MANY + "1.5,2\n", {}, r"line 9002: '1.5' in column 1 is not an integer"),
    (MANY + '1,"2\n', {}, r"line 9002"),
    (MANY.encode() + b"1,\xe9\n", {}, r"line 9002: not UTF-8"),
    (gzip.compress(MANY.encode())[:-12], {}, r"edges.csv.gz is damaged"),
    ("1.23457E+11,1.23458E+11\n", {}, r"line 1: '1.23457E\+11' in column 1 is not an integer"),
    ("ann,bob\ncy,dee\n", {}, r"line 1: 'ann, bob' may be a header or a row"),
    ("id,friend,since\n1,2,3\n", {}, r"'id' may name the edge or its source"),
    ("source,target\n", {}, r"edges.csv has no rows"),
    ("", {}, r"edges.csv has no rows"),
    ("1\n2\n", {}, r"has one column"),
    (EDGES + "5,6,1\n", {"features": FEATURES}, r"line 6: '6' .* not an id in .*features.csv"),
    (EDGES, {"features": FEATURES + "70,1,1\n"}, r"features.csv, line 6: '70' .* an earlier row"),
    (EDGES, {"features": FEATURES + "1,,1\n"}, r"features.csv, line 6: a value in column 2 is"),
    (EDGES, {"features": FEATURES + '1,"1,234",1\n'}, r"line 6: '1,234' .* not a plain number"),
    (EDGES, {"splits": SPLITS + "900,tset\n"}, r"splits.csv, line 5: 'tset'"),
    (EDGES, {"labels": "id,label,class\n5,1,2\n"}, r"both 'label' and 'class' may be the label"),
    (EDGES, {"nodes": "id\n5\n8\n70\n900\n1\n", "features": FEATURES}, r"each of the 5 nodes"),
    (EDGES, {"features": np.ones((71, 2))}, r"line 4: '900' .* not a node from 0 to 70"),
    (EDGES, {"columns": {"source": "buyer"}}, r"No table has a column 'buyer'"),
    (EDGES, {"num_nodes": 10**15}, r"at most \d+ nodes"),
    (EDGES, {"num_nodes": 10**8}, r"The smallest that would do is '\d+"),
    (np.array([[0, 1, -1], [1, 2, 0]]), {"num_nodes": 3}, r"edges.npy, row 2 \(from 0\): -1"),
    (np.arange(30000).reshape(2, -1), {}, r"edges.npy, row .* at least 80 bytes for each node"),
    (np.array([[{}, 1]]), {}, r"edges.npy cannot be read: it holds object"),
    (PATH, {"features": ",key,f\n0,2,.5\n1,0,.5\n2,1,.5\n"}, r"ids may be 'key' or the index"),
    (PATH, {"features": {"f": [0.5] * 3, "paper_id": [2, 0, 1]}}, r"'paper_id' or the row numbers"),
    (PATH, {"features": "0,1,2\n1,0,0\n0,1,0\n0,0,1\n"}, r"header=\{'features': True\}"),
    (WORDS, {"header": True, "labels": "ann,0\nbob,1\n"}, r"labels.csv, line 1: .* like a row"),
    (WORDS, {"header": False, "labels": "id,label\nann,go\n"}, r"labels.csv, .* like a header"),
    (WORDS, {"header": {"edge": True}}, r"'header' must map tables \(edges\)"),
    (WORDS, {"separator": ","}, r"'separator' must map tables"),
    ("class,object\nuse,call\n", {}, r"line 1: .* may be a header or a row"),
    ("from\tto\n1\t10\t20\n2\t20\t30\n", {}, r"line 1: expected 3 cells, found 2.*row names"),
    ("0 1 {'weight': 0.5, 'year': 2001}\n1 2 {}\n", {}, r"line 1: .* as NetworkX writes"),
    (BARS, {}, r"the separator may be '\|' or ','"),
    ("ann bob 0,5\nbob cy 1,5\n", {}, r"the separator may be ',' or ' '"),
    ("ann,bob\nbob,cy,1\ncy,dan,2\n", {}, r"line 1: expected 3 cells, found 2"),
    ("ann\nbob,cy,1\ncy,dan,2\n", {}, r"line 1: expected 3 cells, found 1. If it is a title"),
    ("ann,bob,x\nbob,cy,1\ncy,dan,2\n", {}, r"line 1: .* may be a header or a row"),
    ("from,to\nplay,##ing\n##ing,well\n", {}, r"line 3: '##ing,well' may be a comment or a row"),
    ("from,to\nplay,#\n#,well\n", {}, r"line 3: '#,well' may be a comment or a row"),
    (PATH, {"labels": REGIONS}, r"'NA' may be a class"),
]


@pytest.mark.parametrize(("edges", "options", "message"), BAD, ids=range(len(BAD)))
def test_bad_tables_are_reported_and_leave_nothing(edges, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        converted(tmp_path, edges, **options, memory_budget="1MiB")
    assert not (tmp_path / "graph").exists()


def test_an_array_that_claims_more_than_it_has(tmp_path):
    with open(tmp_path / "edges.npy", "wb") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": (2, 10**15)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="too few for its shape"):
        pn.convert(tmp_path / "edges.npy", tmp_path / "graph")


def test_the_command(tmp_path, capsys):
    edges, features = saved(tmp_path, "edges", EDGES), saved(tmp_path, "features", FEATURES)
    command = ["convert", str(edges), str(tmp_path / "graph"), f"--features={features}"]
    assert main([*command, "--column", "id=id", "--progress"]) == 0
    printed = capsys.readouterr()
    assert "4 nodes, 4 edges, x[4, 2]" in printed.out and "edges.csv: 100%" in printed.err
    edges.write_text(EDGES + "5,five,1\n")
    for more, message in [([], "edges.csv, line 6: 'five'"), (["--labels=no.csv"], "no.csv: No")]:
        assert main(command + more) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert pn.FeatureSlicedData.load(tmp_path / "graph").num_edges == 4


def test_the_flags_that_settle_doubts(tmp_path):
    edges, labels = saved(tmp_path, "edges", BARS), saved(tmp_path, "labels", "a\tb\nuser|2\tNA\n")
    flags = ["--separator=edges=,", r"--separator=labels=\t", "--missing-label="]
    flags += ["--no-header-in=edges", "--header-in=labels", f"--labels={labels}"]
    assert main(["convert", str(edges), str(tmp_path / "graph"), *flags]) == 0
    data = pn.FeatureSlicedData.load(tmp_path / "graph")
    assert (data.y.tolist(), data.class_names) == ([-1, -1, 0], ["NA"])


def written(data, path, *node_type):
    data.write_table(path, *node_type, f=(data[node_type[0]] if node_type else data).x)
    return dict(zip(*pq.read_table(path).to_pydict().values(), strict=True))


def test_ids_follow_their_nodes_into_a_part_of_the_graph(tmp_path):
    converted(tmp_path, "from,to\nbob,cy\ncy,dan\n", features="id,f\nann,1\nbob,2\ncy,3\ndan,4\n")
    data, path = pn.FeatureSlicedData.load(tmp_path / "graph"), tmp_path / "out.parquet"
    for subset in (torch.tensor([3, 2]), torch.arange(4) > 1):
        assert written(data.subgraph(subset), path) == {"cy": 3, "dan": 4}
    for transform in (T.LargestConnectedComponents(), T.RemoveIsolatedNodes()):
        assert written(transform(data), path) == {"bob": 2, "cy": 3, "dan": 4}
    assert pa.array(data.node_id).to_pylist() == ["ann", "bob", "cy", "dan"]
    assert written(data.receptive_field([3], 1)[0], path) == {"cy": 3, "dan": 4}
    del data.node_id
    assert written(data.receptive_field([3], 1)[0], path) == {2: 3, 3: 4}
    data.node_id = ["ann"] * 5
    with pytest.raises(ValueError, match="node_id has 5 ids for 4 nodes"):
        written(data, path)


@pytest.mark.ranks(2)
def test_divided_data_converts_and_one_node_type_is_written(tmp_path):
    x, edges = torch.arange(3.0)[:, None], torch.tensor([[0], [1]])
    pn.convert(pn.FeatureSlicedData.from_data(Data(x=x, edge_index=edges)), tmp_path / "graph")
    assert_same(pn.FeatureSlicedData.load(tmp_path / "graph").x, x)
    data = HeteroData(p={"x": x, "node_id": ["a", "b", "c"]}, q={"x": x[:2]})
    data, path = pn.FeatureSlicedData.from_data(data), tmp_path / "out.parquet"
    assert written(data, path, "p") == {"a": 0, "b": 1, "c": 2}
    for wrong in ([], ["r"]):
        with pytest.raises(ValueError, match=r"one of the node types \['p', 'q'\]"):
            data.write_table(path, *wrong, f=x)


RISKY = ["007", "=1+1", "-x", "@a", "+4", "1e5", "SEPT2", "3-4", "1.10", "TRUE", "'a", "1" * 17]


@pytest.mark.ranks(1, 3)
def test_predictions_come_back_under_the_ids(tmp_path):
    ids = [*RISKY, "12", "plain", 'a "b", c']
    random.Random(0).shuffle(ids)
    if rank() == 0:
        saved(tmp_path, "edges", {"source": ["12"], "target": ["plain"]})
        saved(tmp_path, "nodes", {"id": ids, "size": np.arange(len(ids)) / 2})
    edges, nodes = tmp_path / "edges.parquet", tmp_path / "nodes.parquet"
    pn.convert(edges, tmp_path / "graph", features=nodes)
    data = pn.FeatureSlicedData.load(tmp_path / "graph")
    columns = {"label": (2 * data.x).long(), "score": data.x.repeat(1, 2), "name": ids[::-1]}
    for name in ("out.csv", "out.parquet"):
        data.write_table(tmp_path / name, **columns)

    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert list(table) == ["id", "label", "score_0", "score_1", "name"]
    assert (table["id"], table["label"]) == (ids, list(range(len(ids))))
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    shown = ["'" * (x in RISKY) + x for x in ids]
    assert [x["id"] for x in rows] == shown == [x["name"] for x in rows[::-1]]
    assert [float(x["score_1"]) for x in rows] == [at / 2 for at in range(len(ids))]

    data.write_table(tmp_path / "out.csv", label=columns["label"])
    pn.convert(edges, tmp_path / "again", features=nodes, labels=tmp_path / "out.csv")
    assert_same(pn.FeatureSlicedData.load(tmp_path / "again").y, torch.arange(len(ids)))

    with pytest.raises(ValueError, match="a row for each of the 15 nodes"):
        data.write_table(tmp_path / "out.csv", label=torch.zeros(3))
    with pytest.raises(OSError, match=r"no\.csv"):
        pn.convert(tmp_path / "no.csv", tmp_path / "graph")
    assert not list(tmp_path.glob(".*"))


def test_written_names_stay_text_and_a_killed_write_is_cleared(tmp_path):
    data = pn.FeatureSlicedData.from_data(Data(x=torch.ones(1, 1)))
    (tmp_path / ".out.csv.0123abcd.partial").touch()
    data.write_table(tmp_path / "out.csv", **{"=1+1": data.x, "1-2": data.x})
    assert (tmp_path / "out.csv").read_text().startswith('"id","\'=1+1","\'1-2"')
    assert [x.name for x in tmp_path.iterdir()] == ["out.csv"]


@pytest.mark.parametrize(
    "damage", [b"", b"\0" * 64, b'{"format": "pyg_neutron.graph", "version": 1}']
)
def test_a_graph_with_a_damaged_manifest_is_replaced(damage, tmp_path, capsys):
    converted(tmp_path, PATH)
    (tmp_path / "graph" / "manifest.json").write_bytes(damage)
    before = sorted((tmp_path / "graph").iterdir())
    assert main(["train", str(tmp_path / "graph")]) == 1
    assert "is damaged" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no rows"):
        converted(tmp_path, "")
    assert sorted((tmp_path / "graph").iterdir()) == before
    assert converted(tmp_path, "5 6\n")["node_id"] == [5, 6]
    assert len(list((tmp_path / "graph").iterdir())) == 2
