"""What a run records about its graph, and whether another graph fits it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch

from ..data.attributes import describe
from .models import check_graph
from .outputs import Decoding
from .problem import Problem
from .running import say

_LIKE = "Convert it with --like RUN, or give its tables to predict"


def record_inputs(data: Any, problem: Problem, encoding: dict[str, Any] | None) -> dict[str, Any]:
    """The checkpoint's extra `inputs`."""
    decoding, has_features = problem.decoding, "x" in data
    return {
        "features": data.x.size(1) if has_features else None,
        "nodes": None if has_features else _nodes_of(data),
        "weighted": "edge_weight" in data,
        "outputs": problem.outputs,
        "class_names": None if decoding.class_names is None else list(decoding.class_names),
        "mean": None if decoding.mean is None else decoding.mean.tolist(),
        "scale": None if decoding.scale is None else decoding.scale.tolist(),
        "encoding": encoding,
    }


def _nodes_of(data: Any) -> str:
    return f"{data.num_nodes} {describe(data.get('node_id'))}"


def inputs_of(run: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint without `inputs` still tells the widths, by its settings and its last bias."""
    if "inputs" in run:
        return run["inputs"]
    features = re.search(r"(\d+) features", run["settings"]["the graph"])
    biases = [shape for key, shape in run["shapes"].items() if key.endswith("bias")]
    return {"features": features and int(features[1]), "outputs": biases[-1][0]}


def _has_same_size(run: dict[str, Any], data: Any) -> bool:
    size = f"{data.num_nodes:,} nodes, {data.edge_index.size(1):,} edges,"
    return run["settings"]["the graph"].startswith(size)


def check_fit(name: str, data: Any, encoding: Any, run: dict[str, Any]) -> list[str]:
    """Refuses a graph that the run cannot score, and returns the doubts that remain."""
    check_graph(data)
    inputs, width = inputs_of(run), data.x.size(1) if "x" in data else None
    if width != inputs["features"]:
        raise ValueError(
            f"{name} has {width or 'no'} features, and the run was trained on "
            f"{inputs['features'] or 'none'}" + f". {_LIKE}" * bool(inputs.get("encoding"))
        )
    if width is None:
        is_same = (
            _nodes_of(data) == inputs["nodes"] if "nodes" in inputs else _has_same_size(run, data)
        )
        if not is_same:
            raise ValueError(
                "The run had no features, so it learned a vector for each of its own nodes, and "
                f"{name} has other nodes or another order. To score new nodes, train with features"
            )
    doubts = _compare_encodings(name, inputs.get("encoding"), encoding)
    if run["settings"]["--model"] == "gcn" and inputs.get("weighted") != ("edge_weight" in data):
        if inputs.get("weighted"):
            raise ValueError(f"The run was trained with edge weights, and {name} has none")
        if "weighted" in inputs:
            doubts.append("the run was trained without edge weights, so these are not used")
            del data.edge_weight
    if inputs.get("encoding") is None and encoding is not None and not _has_same_size(run, data):
        doubts.append(
            "the run does not record its columns. The features must be in the same order as then, "
            "and the graph converted with the same flags"
        )
    return doubts


def _compare_encodings(name: str, ours: Any, theirs: Any) -> list[str]:
    if ours is None:
        return []
    if theirs is None:
        return [f"{name} does not record its columns, so they must be encoded as the run's were"]
    if what := _difference(ours, theirs):
        raise ValueError(f"The features of {name} do not fit the run: {what}. {_LIKE}")
    if ours["undirected"] != theirs["undirected"]:
        return [f"only one of {name} and the run's graph was converted with --undirected"]
    return []


def _difference(ours: Any, theirs: Any) -> str | None:
    """How the features of two encodings differ."""
    old, new = (encoding and encoding["nodes"][""]["x"] for encoding in (ours, theirs))
    if old is None or new is None:
        return None
    are_named = all(x["numbers"] and isinstance(x["numbers"][0], str) for x in (old, new))
    uses_means = new["deviation"] is not None or new["fill"] == "mean"
    differences = {
        "other columns, or another order": are_named and old["numbers"] != new["numbers"],
        "other categories": old["categories"] != new["categories"],
        "another scaling": old["deviation"] != new["deviation"],
        "other means": uses_means and old["mean"] != new["mean"],
        "gaps that were filled in another way": new["fill"] not in (None, old["fill"]),
    }
    return next((what for what, differs in differences.items() if differs), None)


def check_resumed(folder: Path, saved: dict[str, Any] | None, inputs: dict[str, Any]) -> None:
    """Weights that were trained on two encodings would fit neither."""
    if saved is None:
        return
    what = _difference(saved["encoding"], inputs["encoding"])
    for key, other in [("class_names", "other class names"), ("nodes", "other nodes")]:
        what = other if saved[key] != inputs[key] else what
    if what is not None:
        raise ValueError(
            f"The graph is not the one that {folder} was trained on: it has {what}. Pass "
            "--overwrite, or give --out another folder"
        )


def decoding_of(run: dict[str, Any], data: Any, folder: Path) -> Decoding:
    """For a checkpoint without `inputs`, the labels that it was trained on supply the rest."""
    task, inputs = run["settings"]["--task"], inputs_of(run)
    if "inputs" in run:
        mean, scale = (
            None if inputs[x] is None else torch.tensor(inputs[x]) for x in ("mean", "scale")
        )
        return Decoding(task, inputs["class_names"], mean, scale)
    if _has_same_size(run, data) and "y" in data:
        problem = Problem(data, task)
        if problem.fingerprint == run["settings"]["the labels and splits"]:
            return problem.decoding
    advice = "Repeat its train command with --resume once, which adds them"
    if task == "regression":
        raise ValueError(f"{folder} does not record the mean and scale of its labels. {advice}")
    if task == "classes":
        say(f"Warning: {folder} does not record any class names, so classes are numbers. {advice}")
    return Decoding(task)
