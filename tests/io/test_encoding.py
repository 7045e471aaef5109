"""Categories, gaps and scaling, their reuse for later tables, and graphs with node types."""

import numpy as np
import pandas as pd
import pytest

import pyg_neutron as pn
from pyg_neutron.cli import main

from support import assert_same
from tables import converted, lists_of, saved, with_warnings

OPTIONS = {"categories": ["town", "floor"], "fill": "mean", "scale": True}


def people(seed, count):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "key": [f"p{seed}-{at}" for at in range(count)],
            "town": rng.choice(["Oslo", "Bern", "NA", None], count),
            "age": np.where(rng.random(count) < 0.2, np.nan, rng.normal(1e11, 9, count)),
            "floor": rng.choice([2, 10, np.nan], count),
            "one": 1,
            "label": rng.choice(["b", "c"], count),
        }
    )


def encoded(table, fitted):
    age = (table.age.fillna(fitted.age.mean()) - fitted.age.mean()) / fitted.age.std(ddof=0)
    towns = [table.town == x for x in ("Bern", "NA", "Oslo")]
    return np.stack([age, 0 * age, *towns, table.floor == 10, table.floor == 2], 1).tolist()


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.to_csv(index=False)])
def test_features_are_encoded_and_later_ones_in_the_same_way(form, tmp_path):
    first, later = people(0, 900), people(1, 50).drop(columns="label")
    ids = "key\n" + "\n".join(first.key[::-1])
    found = converted(
        tmp_path,
        "payer,payee\np0-1,p0-2\n",
        nodes=ids,
        features=form(first),
        columns={"id": "key"},
        **OPTIONS,
        undirected=True,
        memory_budget="256KiB",
    )
    assert_same(found["x"][::-1], encoded(first, first), tol=1e-4)

    like = (tmp_path / "graph").rename(tmp_path / "first")
    later.loc[0, "town"], later["extra"] = "Rome", 5
    options = {"features": form(later.iloc[:, ::-1]), "labels": "key,label\np1-0,a\np1-1,c\n"}
    found, said = with_warnings(tmp_path, "payee,payer\np1-1,p1-2\n", **options, like=like)
    assert_same(found["x"], encoded(later, first), tol=1e-4)
    assert len(found["pairs"]) == 2 and found["class_names"] == ["b", "c", "a"]
    assert found["y"][:3] == [2, 1, -1] and "'Rome'" in said and "left out 'extra'" in said
    for options, message in [
        ({"features": form(later.drop(columns="age"))}, "lacks the feature 'age'"),
        ({"features": np.ones((3, 7))}, "must have a header"),
        ({}, "needs a table with the same columns"),
        ({"features": form(later), "scale": True}, "as they were before"),
    ]:
        with pytest.raises(ValueError, match=message):
            converted(tmp_path, "payee,payer\np1-1,p1-2\n", **options, like=like)


def test_edges_keep_their_direction_and_attributes_are_encoded(tmp_path):
    edges = "payer,payee,fee,way\n1,2,,card\n2,3,4,cash\n"
    found = converted(tmp_path, edges, categories="way", fill=0)
    assert found["edge_attr"] == [[0, 1, 0], [4, 0, 1]]
    like = (tmp_path / "graph").rename(tmp_path / "first")
    found, _ = with_warnings(tmp_path, "way,payee,payer,fee\ncash,8,9,\n", like=like)
    assert (found["pairs"], found["edge_attr"]) == ([(9, 8)], [[0, 0, 1]])


def test_later_edges_without_a_header_keep_the_chosen_ends(tmp_path):
    converted(tmp_path, "src,dst,weight\n1,2,5\n", columns={"source": 1, "target": 0})
    like = (tmp_path / "graph").rename(tmp_path / "first")
    assert with_warnings(tmp_path, "3,4,5\n", like=like)[0]["pairs"] == [(4, 3)]
    with pytest.raises(ValueError, match="Choose the ends"):
        converted(tmp_path, "3,4\n", like=like)


def test_arrays_are_scaled_and_must_keep_their_width(tmp_path):
    found = converted(
        tmp_path, "0 1\n", features=np.array([[1, np.nan], [3, 5]]), scale=True, fill=7
    )
    assert found["x"] == [[-1, 2], [1, 0]]
    with pytest.raises(ValueError, match="3 numbers in a row, and the earlier table had 2"):
        converted(tmp_path, "0 1\n", features=np.ones((2, 3)), like=tmp_path / "graph")


RATINGS = "userId,itemId,rating\n1,1,5\n1,2,3\n2,3,4\n3,1,2\n"


@pytest.mark.filterwarnings("error::UserWarning")
def test_two_node_types_from_one_table(tmp_path):
    edges = saved(tmp_path, "edges", RATINGS)
    pn.convert(edges, tmp_path / "graph", node_types=("user", "item"), undirected=True)
    data = pn.FeatureSlicedData.load(tmp_path / "graph")
    assert lists_of(data["user"]) == lists_of(data["item"]) == {"node_id": [1, 2, 3]}
    index, ratings = [[0, 0, 1, 2], [0, 1, 2, 0]], [[5], [3], [4], [2]]
    assert lists_of(data["user", "to", "item"]) == {"edge_index": index, "edge_attr": ratings}
    assert lists_of(data["rev_to"]) == {"edge_index": index[::-1], "edge_attr": ratings}


def test_several_tables_of_nodes_and_edges(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "rates", "itemId,userId,rating\n1,ann,5\n2,ann,3\n")
    saved(tmp_path, "follows", "from,to,time\nbob,ann,1700000001\n")
    saved(tmp_path, "users", "name,age\nbob,40\nann,30\ncy,20\n")
    saved(tmp_path, "items", {"itemId": [2, 1], "genre": ["pop", "jazz"], "label": [0, 1]})
    command = ["convert", "user,rates,item=rates.csv", "graph", "--category=item.genre"]
    command += ["--edges=user,follows,user=follows.csv", "--features=user=users.csv"]
    assert main([*command, "--features=item=items.parquet"]) == 0
    assert "user,rates,item: 2 edges: ann -> 1, ann -> 2" in capsys.readouterr().out
    data = pn.FeatureSlicedData.load("graph")
    assert lists_of(data["user"]) == {"node_id": ["bob", "ann", "cy"], "x": [[40], [30], [20]]}
    assert lists_of(data["item"]) == {"node_id": [2, 1], "x": [[0, 1], [1, 0]], "y": [0, 1]}
    assert lists_of(data["rates"]) == {"edge_index": [[1, 1], [1, 0]], "edge_attr": [[5], [3]]}
    assert lists_of(data["follows"]) == {"edge_index": [[0], [1]], "time": [1700000001]}
    for more, message in [
        (["--features=item=items.parquet", "--labels=users.csv"], "give 'labels' by type"),
        (["--features=item=items.parquet", "--nodes=shop=users.csv"], "type 'shop'"),
        (["--features=items.parquet"], "once for each node type"),
        (["--edges=follows.csv"], "each needs its types"),
    ]:
        assert main(command + more) == 1
        assert message in capsys.readouterr().err
