"""Each column gets its right role, or the user hears what to pass."""

import io
import re
import shlex
import uuid
from datetime import datetime, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from pyg_neutron.cli import main

from tables import converted, saved, with_warnings

PATH = "source,target\n0,1\n1,2\n"
FOUR = "source,target\n1,2\n2,3\n3,0\n"
TRIPLES = "ada\tknows\tbo\nbo\tlikes\tcy\n"
TYPED = {
    "pairs": [("ada", "bo"), ("bo", "cy")],
    "edge_type": [0, 1],
    "relation_names": ["knows", "likes"],
}
TIMES = [1700000001, 1700000002, 1700000003]
NS = 1706745600 * 10**9
UUIDS = [uuid.UUID(int=(1 << 127) + n) for n in range(2)]


def frame(index, name):
    return pd.DataFrame(
        {"f": [0.5, 1.5, 2.5, 3.5], "label": list("abab")}, pd.Index(index, name=name)
    )


def text_of(array, **options):
    np.savetxt(out := io.StringIO(), array, **options)
    return out.getvalue()


def with_times(header, times):
    return header + "".join(f"{at},{at + 1},{time}\n" for at, time in enumerate(times))


# The edges, the options, what must come back, and the warning.
READ = {
    "pandas' index in the metadata": (
        "source,target\n1,2\n",
        {"features": frame(range(1, 5), "id")},
        {"node_id": [1, 2, 3, 4], "pairs": [(1, 2)], "x": [[0.5], [1.5], [2.5], [3.5]]},
        "",
    ),
    "an index without a name": (
        "source,target\n1,2\n",
        {"features": frame(range(4, 0, -1), None)},
        {"edge_index": [[3], [2]]},
        "",
    ),
    "a stored index": (
        FOUR,
        {"features": frame([2, 0, 3, 1], "user")},
        {"node_id": [2, 0, 3, 1], "x": [[0.5], [1.5], [2.5], [3.5]]},
        "",
    ),
    "ends in the index": (
        pd.DataFrame({"a": [5, 6], "b": [6, 7], "cost": [0.5, 1]}).set_index(["a", "b"]),
        {},
        {"pairs": [(5, 6), (6, 7)], "edge_attr": [[0.5], [1]]},
        "",
    ),
    "an edge's id": (
        "edge_id,node_1,node_2\n0,2,3\n1,3,0\n",
        {},
        {"pairs": [(2, 3), (3, 0)]},
        "left out 'edge_id'",
    ),
    "a counter": ("index,u,v\n0,2,3\n1,3,0\n", {}, {"pairs": [(2, 3), (3, 0)]}, ""),
    "a time first": (
        "timestamp,user,item\n1700000001,2,3\n1700000002,3,0\n",
        {},
        {"pairs": [(2, 3), (3, 0)], "time": TIMES[:2]},
        "node_types",
    ),
    "the target first": ("dst_node,src_node\n0,1\n", {}, {"pairs": [(1, 0)]}, ""),
    "the receiver first": ("toAccount,fromAccount,fee\n0,1,5\n", {}, {"pairs": [(1, 0)]}, ""),
    "numbered features": ("buyer,seller,f1,f2\n7,8,1,2\n", {}, {"edge_attr": [[1, 2]]}, ""),
    "a comment's mark in quotes": (
        'source,target,note,weight\n1,2,"good day\n#happy",5\n2,3,"a\n\n,,\n% b",6\n3,1,c,7\n',
        {},
        {"pairs": [(1, 2), (2, 3), (3, 1)], "edge_weight": [5, 6, 7]},
        "left out 'note'",
    ),
    "spaces in quotes": ('from to\n"a  b"  "c\td"\n', {}, {"pairs": [("a  b", "c\td")]}, ""),
    "padding before quotes": (
        'from, to\n"a, ""b""", "c, d"\n',
        {},
        {"pairs": [('a, "b"', "c, d")]},
        "",
    ),
    "a row in a comment": ("1,2\n#2,3\n3,4\n", {}, {"pairs": [(1, 2), (3, 4)]}, ""),
    "a comment in Latin-1": (
        b"# Zo\xeb\n1 2\n# Zo\xeb\n2 3\n",
        {},
        {"pairs": [(1, 2), (2, 3)]},
        "",
    ),
    "a comment like a row": (
        "from,to\na,b\n# c,d\n",
        {},
        {"pairs": [("a", "b")]},
        "line 3.*as a comment",
    ),
    **{
        f"{word} as an id": (
            f'"from","to"\n"ann","bob"\n"bob",{word}\n"cy",{word}\n',
            {},
            {},
            "read as the id of one node",
        )
        for word in ("NA", "null", r"\N")
    },
    "labels that are declared text": (
        FOUR,
        {"labels": {"id": range(4), "label": ["1.1", "1.10", "01", "1"]}},
        {"class_names": ["01", "1", "1.1", "1.10"], "y": [2, 3, 0, 1]},
        "4 classes",
    ),
    "integers that are declared text": (
        PATH,
        {"labels": {"id": range(3), "label": ["2", "10", "2"]}},
        {"y": [2, 10, 2]},
        "",
    ),
    "ids that are declared text": (
        {"from": ["1", "1e3"], "to": ["1.0", "'007"]},
        {},
        {"node_id": ["1", "1.0", "1e3", "'007"]},
        "",
    ),
    "numbers as classes": (
        PATH,
        {"labels": "id,label\n0,30\n1,7\n2,7\n", "categories": ["label"]},
        {"class_names": ["30", "7"], "y": [0, 1, 1]},
        "",
    ),
    "a number for no label": (
        PATH,
        {"labels": "id,label\n0,9\n1,1\n2,unknown\n", "missing_labels": ["9", "unknown"]},
        {"y": [-1, 1, -1]},
        "",
    ),
    "the label among the features": (
        PATH,
        {"features": "id,f,target\n0,5,1\n1,6,0\n2,7,1\n", "labels": "id,target\n0,1\n1,0\n2,1\n"},
        {"x": [[5], [6], [7]], "y": [1, 0, 1]},
        "left out 'target', which may be the label",
    ),
    "Unix times": (
        with_times("source,target,timestamp\n", TIMES),
        {},
        {"time": TIMES, "edge_attr": None},
        "",
    ),
    "Unix times without a name": (
        with_times("", TIMES),
        {},
        {"time": TIMES, "edge_weight": None},
        "looks like Unix",
    ),
    "Unix times as a feature": (
        with_times("src,dst,ts\n", [2**31] * 2),
        {"columns": {"time": None}},
        {"edge_attr": [[2**31]] * 2},
        "",
    ),
    "fractions of seconds": (
        with_times("src,dst,time\n", [1700000001.25]),
        {},
        {"time": [1700000001.25]},
        "",
    ),
    "nanoseconds": (
        with_times("src,dst,time\n", [NS + 1, ""]),
        {},
        {"time": [NS + 1, -(2**63)]},
        "",
    ),
    "a duration": (
        with_times("src,dst,time\n", [2.5, 40]),
        {},
        {"edge_attr": [[2.5], [40]], "time": None},
        "",
    ),
    "dates": (
        with_times("src,dst,date\n", ["2024-02-01", "2024-02-01 00:00:01"]),
        {},
        {"time": [NS, NS + 10**9]},
        "",
    ),
    "dates with zones": (
        with_times("src,dst,date\n", ["2024-02-01T01:00:00+01:00"]),
        {},
        {"time": [NS]},
        "",
    ),
    "times of nodes and edges": (
        {"src": [0], "dst": [1], "created_at": [datetime(2024, 2, 1, tzinfo=timezone.utc)]},
        {"features": "id,f,joined\n0,.5,1700000001\n1,.5,1700000002\n"},
        {"edge_time": [NS], "time": TIMES[:2], "x": [[0.5], [0.5]]},
        "'joined' looks like Unix",
    ),
    "triples by position": (TRIPLES, {"columns": {"target": 2}}, TYPED, ""),
    "triples by name": ("head\trelation\ttail\n" + TRIPLES, {"header": True}, TYPED, ""),
    "numbered relations": ("h,relation,t\n5,3,6\n", {}, {"pairs": [(5, 6)], "edge_type": [3]}, ""),
    "two relations of one pair": (
        "src,dst,relation\na,b,x\nb,a,y\nb,a,x\n",
        {"undirected": True},
        {"edge_type": [0, 1, 0, 1]},
        "",
    ),
    "users and items": (
        "userId,itemId,rating\n1,1,5\n1,2,3\n2,3,4\n3,1,2\n",
        {},
        {},
        "--node-types user,item",
    ),
    "KONECT's two types": ("% bip unweighted\n1 1\n1 2\n", {}, {}, "--node-types"),
    "one class in two spellings": (PATH, {"labels": "id,label\n0,Go\n1,go\n"}, {}, "count as two"),
    "a header in a comment, as told": (
        "# a\tb\n0\t1\n1\t2\n",
        {"header": True},
        {"pairs": [(0, 1), (1, 2)]},
        "",
    ),
    "STRING's header": (
        "#node1\tnode2\tscore\nA\tB\t0.5\n",
        {},
        {"pairs": [("A", "B")], "edge_weight": [0.5]},
        "",
    ),
    "two types in a comment": (
        "# Gene ID\tDisease ID\n1\t1\n",
        {},
        {},
        "--node-types gene,disease",
    ),
    "Neo4j's two types": (
        ":START_ID(Person)|:END_ID(Post)\n1|1\n",
        {},
        {},
        "--node-types person,post",
    ),
    "ids named as an end is": (
        "movieId,sequel\n10,11\n",
        {"features": "directorId,movieId\n10,11\n11,10\n"},
        {"node_id": [11, 10]},
        "",
    ),
    "names as labels": (
        PATH,
        {"nodes": "Id,Label,group\n0,Ann,1\n1,Bob,1\n2,Cy,2\n"},
        {},
        "may hold their names.*--column label=",
    ),
    "counts in the first row": (
        "5 5\n1 2\n2 3\n3 4\n4 5\n5 1\n",
        {},
        {},
        "counts the nodes and the edges",
    ),
    "UUIDs": (
        {end: pa.array([x.bytes], pa.binary(16)) for end, x in zip("uv", UUIDS, strict=True)},
        {},
        {"pairs": [tuple(map(str, UUIDS))]},
        "",
    ),
    "lists of texts": (
        PATH,
        {"features": {"id": range(3), "tags": [["a"], [], ["b", "c"]], "f": [1, 2, 3]}},
        {"x": [[1], [2], [3]]},
        "left out 'tags'",
    ),
    "what only looks like numbers": (
        "source,target\n0,1\n",
        {
            "features": "id,none,day,ip,f\n0,,01.02.2024,10.0.0.1,1\n"
            "1,,02.02.2024,192.168.100.200,2\n"
        },
        {"x": [[1], [2]]},
        r"left out 'none' \(empty.*, 'day', 'ip'",
    ),
    "dropped columns": (
        "1,2,3,4\n" * 5,
        {"features": "id,a,b,c\n1,,5,6\n2,1,7,8\n", "drop": ["A", "edges.2", "features.c"]},
        {"x": [[5], [7]], "edge_attr": [[4]] * 5},
        "",
    ),
    "kept columns": (
        PATH,
        {"features": "id,a,b,c\n0,1,2,3\n1,4,5,6\n2,7,8,x\n", "keep": ["b"]},
        {"x": [[2], [5], [8]]},
        "",
    ),
    "a list in a cell": (
        "7 8\n",
        {"features": "7\t0,1,0,1\t3\n8\t1,1,0,0\t2\n", "columns": {"label": 2}},
        {"x": [[0, 1, 0, 1], [1, 1, 0, 0]], "y": [3, 2]},
        "",
    ),
    "a list and a number": (
        "7 8\n",
        {"features": "7\t0,1,0,1\t3\n8\t1,1,0,0\t2\n"},
        {"x": [[0, 1, 0, 1, 3], [1, 1, 0, 0, 2]]},
        "--column label=2",
    ),
    "a printed list": (
        "7 8\n",
        {"features": 'id,v\n7,"[0.5, 1]"\n8,[ 2. -1.]\n'},
        {"x": [[0.5, 1], [2, -1]]},
        "",
    ),
}


@pytest.mark.parametrize("name", READ)
def test_tables_that_are_read(name, tmp_path):
    edges, options, expected, warning = READ[name]
    found, said = with_warnings(tmp_path, edges, **options)
    assert {key: found.get(key) for key in expected} == expected
    assert re.search(warning, said) if warning else not said


LATE = {"id": range(300), "label": ["1"] * 299 + ["01"]}
REFUSED = [
    (text_of(np.arange(10).reshape(2, 5)), {}, "edge_index.T"),
    (text_of(np.eye(6), fmt="%d"), {}, "adjacency matrix"),
    (np.arange(15).reshape(3, 5), {}, "edge_index.T"),
    ("source,target\n1,2\n#N/A,3\n3,4\n", {}, "line 3: '#N/A'"),
    ("1,2\n#ann,3\n3,4\n", {}, "line 2: '#ann,3' may be a comment or a row"),
    ('1,2\n# a,"b\n3,4\n5,"6"\n', {}, "line 2: unclosed quote"),
    ('from\tto\n"a\tb\nc\td\n"e\tf\n', {}, "line 2: unclosed quote"),
    ('from,to\n"a\n\nb",c\nd\n', {}, "line 5: expected 2 cells"),
    ("1.152921504606847e+18,1.1529215046068472e+18\n", {}, "passed through floats"),
    (text_of([[2**60, 2**61]]), {}, "passed through floats"),
    (f"1.0,{2**53}.0\n", {}, "passed through floats"),
    ({"from": [1.0], "to": [2.0**53]}, {}, "too large to be exact"),
    (",a,b,c\na,0,1,0\nb,1,0,1\nc,0,1,0\n", {}, "adjacency matrix"),
    ("user_id,item_id,list\n0,0,0.1,0.2\n1,1,0.3,0.4\n", {"header": True}, "expected 4 cells"),
    (PATH, {"labels": "id,class\n0,unknown\n1,1\n2,2\n"}, "--missing-label"),
    (PATH, {"labels": LATE}, "'1' and '01' are the same number.*--category label"),
    (PATH, {"features": "id,f\n0,1\n1,\n2,3\n"}, "line 3.*missing.*--fill mean"),
    (PATH, {"features": "a,b\n.5,1\n,\n.5,2\n.5,3\n"}, "line 3: the empty row may be a node"),
    (PATH, {"features": "id\tf\n0\t1,2,3\n1\t1,2,3,4\n2\t5,6,7\n"}, "lists that differ in length"),
    (PATH, {"drop": ["note"]}, "No table has a column 'note' for 'drop'"),
    (PATH, {"drop": [0], "labels": "id,y\n0,1\n"}, "needs its table"),
    (PATH, {"columns": {"target": 2}}, "No table has a column 2"),
    (PATH, {"columns": {"source": 0, "target": "source"}}, "two roles"),
    (PATH, {"fill": "median"}, "'mean' or a number"),
    (with_times("src,dst,date\n", ["2024-02-01", "9999-12-31"]), {}, "line 3.*--drop date"),
    (
        '<?xml version="1.0"?>\n<graphml xmlns="x">\n<node id="a"/>\n',
        {},
        "GraphML.*networkx.read_graphml",
    ),
    ("graph [\n  node [\n    id 0\n", {}, "GML.*networkx.read_gml"),
    ('{"directed": false, "nodes": [{"id": 0}], "links": []}', {}, "node_link_graph"),
]


@pytest.mark.parametrize(("edges", "options", "message"), REFUSED, ids=range(len(REFUSED)))
def test_tables_that_are_refused(edges, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        converted(tmp_path, edges, **options)
    assert not (tmp_path / "graph").exists()


# The edges, a table of nodes, and what the summary says once the advice is followed.
ADVISED = [
    (TRIPLES, None, "ada -knows-> bo, bo -likes-> cy"),
    ("gene1,gene2\nBRCA1,TP53\nTP53,MDM2\n", None, "2 edges: BRCA1 -> TP53"),
    ("gene1,gene2,source\n1,2,7\n", None, "1 -> 2"),
    ("pmid,gene1,gene2\n9,1,2\n", None, "1 -> 2"),
    ("src_ip,src_port,dst_ip,dst_port\n1,80,2,443\n", None, "1 -> 2"),
    ("review_id,user_id,shop_id\n7,1,2\n8,1,3\n", None, "1 -> 2"),
    ("n,caller,callee\n1,5,6\n2,6,7\n", None, "5 -> 6"),
    ("#Drug\tGene\nasa\tcox\nasa\ttbx\n", None, "2 edges: asa -> cox"),
    ("step,type,nameOrig,balance,nameDest\n0,7,1,50,2\n", None, "1 -> 2"),
    ("step,customer,merchant,amount\n0,1,2,3.5\n", None, "1 -> 2"),
    ("# Disease ID\tDisease Name\tGene ID\nC1\tflu\t14\n", None, "C1 -> 14"),
    (PATH, ("features", "rank,f,user_id\n2,.5,0\n1,.5,1\n0,.5,2\n"), "id         user_id"),
    ("0.5 1 2\n0.7 2 3\n0.1 3 1\n", None, "1 -> 2"),
    ("1700000001 1 2\n1700000002 2 3\n1700000003 3 1\n", None, "1 -> 2"),
    (PATH, ("labels", "id,sure,topic\n0,.5,a\n1,.5,b\n2,.5,a\n"), "2 classes (a: 2, b: 1)"),
    (PATH, ("features", "index,user_id,f\n0,2,.5\n1,0,.5\n2,1,.5\n"), "id         user_id"),
]


@pytest.mark.parametrize(("edges", "nodes", "summary"), ADVISED, ids=range(len(ADVISED)))
def test_a_refusal_shows_flags_that_settle_it(edges, nodes, summary, tmp_path, capsys):
    command = ["convert", str(saved(tmp_path, "edges", edges)), str(tmp_path / "graph")]
    command += [f"--{nodes[0]}={saved(tmp_path, *nodes)}"] if nodes else []
    assert main(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert main(command + shlex.split(re.search(r"(?:\(|pass )(--[^),]*)", line)[1])) == 0
    assert summary in capsys.readouterr().out


def test_the_summary_and_a_dry_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "edges", "note,to,from\n" + "x,bob,ann\ny,cy,bob\n" * 20_000)
    saved(tmp_path, "nodes", "id,age,label\nann,3,go\nbob,4,\ncy,5,go\ndan,6,chess\n")
    command = ["convert", "edges.csv", "graph", "--nodes=nodes.csv", "--memory-budget=1MiB"]
    assert main([*command, "--dry-run"]) == 0
    dry = capsys.readouterr().out
    assert sorted(x.name for x in tmp_path.iterdir()) == ["edges.csv", "nodes.csv"]
    assert main(command) == 0
    assert capsys.readouterr().out.splitlines()[:-1] == [
        "edges.csv",
        "  target     to",
        "  source     from",
        "  left out   note",
        "nodes.csv",
        "  id         id",
        "  features   age",
        "  label      label",
        "4 nodes, 2 classes (go: 2, chess: 1), 1 unlabelled",
        "40,000 edges: ann -> bob, bob -> cy, ann -> bob, ...",
    ]
    assert "  source     from" in dry and "edges: ann -> bob" in dry and "40,000" not in dry
