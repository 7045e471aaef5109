"""What `train` learns: a graph, its labels and splits, the loss and the metric."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import HeteroData

from ..data import FeatureSlicedData
from ..data.generators import communities
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..kernels.digest import digest
from ..tensor import NodeTensor

METRICS = {"classes": "accuracy", "multilabel": "roc_auc", "regression": "rmse"}
SPLITS = {"train": ["train"], "val": ["val", "valid"], "test": ["test"]}
MAX_CLASSES = 1 << 16


def source_of(name: str, root: str | None) -> Callable[[], Any] | None:
    """What reads the graph, or `None` for a converted one."""
    if generated := re.fullmatch(r"generated(?::([1-9]\d{2,6}))?", name):
        return partial(communities, int(generated[1] or 5000))
    if root is not None:
        from ..io.importers import open_dataset

        return partial(open_dataset, name, root)
    if not Path(name).is_dir():
        raise ValueError(
            f"There is no folder '{name}'. Give one that 'pyg-neutron convert' wrote, a dataset's "
            "name with --root FOLDER, or generated[:NODES] with 100 to 9999999 nodes"
        )
    return None


def open_graph(name: str, root: str | None, **options: Any) -> Any:
    """Each rank maps a converted graph for itself. Anything else is read by rank 0."""
    group = Group.join()
    with Agreement(group, "train") as agreement:
        read = source_of(name, root)
        agreement.require({"whether the graph is a converted one": read is None})
        source = read() if read and group.rank == 0 else None
    if read is None:
        return FeatureSlicedData.load(name, **options)
    return FeatureSlicedData.from_data(source, src=0, **options)


def _whole(x: Tensor) -> Tensor:
    return x.full() if isinstance(x, NodeTensor) else x


class Problem:
    """Prediction for nodes. A node whose label is NaN, or a negative class, is in no split."""

    def __init__(self, data: Any, task: str) -> None:
        if isinstance(data, HeteroData):
            raise ValueError("This graph has node types, which need a script: see examples/rgcn.py")
        if "edge_index" not in data:
            raise ValueError("The graph has no 'edge_index'. Convert it with its edges")
        if not isinstance(y := data.y, NodeTensor) or y.dim() > 2 or not y.numel():
            raise ValueError("The graph has no label 'y' for each node. Convert it with its labels")
        y = y.reshape(len(y), -1)
        filled = y.nan_to_num(0.0) if y.is_floating_point() else y.long()
        low, high = filled.min().item(), filled.max().item()
        is_whole = bool((filled == filled.long()).all())
        fits = {
            "classes": is_whole and y.size(1) == 1 and high < MAX_CLASSES,
            "multilabel": is_whole and low >= 0 and high <= 1,
            "regression": True,
        }
        self.task = next(name for name in fits if fits[name]) if task == "auto" else task
        if not fits[self.task]:
            raise ValueError(
                f"--task {task} does not fit labels of shape {list(y.shape)} from {low} to {high}. "
                "Leave it out"
            )
        known = y >= 0 if self.task == "classes" else y == y
        self.masks, self.is_random = _splits(data, _whole(known.all(1)))
        y = filled[:, 0].long() if self.task == "classes" else filled.float()
        self.targets = {name: y[mask] for name, mask in self.masks.items()}
        self.outputs = int(high) + 1 if self.task == "classes" else y.size(1)
        self.metric, self.names = METRICS[self.task], getattr(data, "class_names", None)
        train = self.targets["train"]
        if train.min() == train.max():
            raise ValueError(
                f"Every training node has the label {train.max().item()}. Classes count from 0, "
                "and a negative one means that there is no label"
            )
        if self.task == "regression":  # The model learns standardised values.
            self.mean = train.mean(0)
            self.scale = (train - self.mean).square().mean(0).sqrt().clamp(min=1e-12)
        self.fingerprint = digest(_whole(y), *self.masks.values())

    def on_field(self, data: Any, nodes: Tensor, hops: int) -> tuple[Any, Problem]:
        """The receptive field of a mask, and this problem there, for the splits that it covers."""
        needed = copy.copy(data)
        for name in set(data.keys()) - {"x", "edge_index", "edge_weight"}:
            del needed[name]
        field, positions = needed.receptive_field(nodes, hops)
        problem = copy.copy(self)
        problem.masks = {
            name: mask.new_zeros(field.num_nodes).index_put_((positions,), mask[nodes])
            for name, mask in self.masks.items()
            if not (mask & ~nodes).any()
        }
        return field, problem

    def loss(self, out: Tensor) -> Tensor:
        out, y = out[self.masks["train"]], self.targets["train"]
        if self.task == "regression":
            return F.mse_loss(out, (y - self.mean) / self.scale)
        by_class = self.task == "classes"
        return F.cross_entropy(out, y) if by_class else F.binary_cross_entropy_with_logits(out, y)

    def score(self, out: Tensor, split: str) -> float:
        out, y = out[self.masks[split]], self.targets[split]
        if self.task == "classes":
            return int((out.argmax(1) == y).sum()) / len(y)
        if self.task == "regression":
            return F.mse_loss(out * self.scale + self.mean, y).sqrt().item()
        return roc_auc(_whole(out), _whole(y))

    def is_better(self, score: float, other: float) -> bool:
        return score < other if self.task == "regression" else score > other

    def predictions(self, out: Tensor) -> dict[str, Any]:
        if self.task == "regression":
            return {"prediction": out * self.scale + self.mean}
        if self.task == "multilabel":
            return {"probability": out.sigmoid()}
        found: Any = out.argmax(1)
        if self.names is not None:
            names = list(self.names)
            found = [names[at] for at in _whole(found).tolist()]
        return {"prediction": found, "probability": out.softmax(1).amax(1)}


def _splits(data: Any, known: Tensor) -> tuple[dict[str, Tensor], bool]:
    """Masks of the splits that have labelled nodes, and whether they were drawn here."""
    masks = {}
    for split, names in SPLITS.items():
        keys = [f"{name}_{end}" for name in names for end in ("mask", "idx", "index")]
        if (key := next((key for key in keys if key in data), None)) is None:
            continue
        nodes = _whole(data[key]).to(known.device)
        nodes = nodes[:, 0] if nodes.dim() == 2 else nodes  # The first of several splits.
        if key.endswith("mask"):
            masks[split] = nodes.bool()
        else:
            masks[split] = torch.zeros_like(known).index_fill_(0, nodes.long(), True)
    if is_random := not masks:
        order = known.nonzero()[:, 0]
        order = order[torch.randperm(len(order), generator=torch.Generator().manual_seed(0))]
        parts = order.tensor_split([len(order) * 6 // 10, len(order) * 8 // 10])
        for split, nodes in zip(SPLITS, parts, strict=True):
            masks[split] = torch.zeros_like(known).index_fill_(0, nodes, True)
    masks = {split: mask & known for split, mask in masks.items() if (mask & known).any()}
    if "train" not in masks:
        raise ValueError("No training node has a label. Check the graph's labels and splits")
    return masks, is_random


def roc_auc(scores: Tensor, labels: Tensor) -> float:
    """The mean over the columns that have both answers, as in OGB. A tie counts half."""
    areas = []
    for score, positive in zip(scores.t(), labels.t().bool(), strict=True):
        above, below = score[positive], score[~positive].sort().values
        if len(above) and len(below):
            wins = sum(int(torch.searchsorted(below, above, right=r).sum()) for r in (False, True))
            areas.append(wins / (2 * len(above) * len(below)))
    return sum(areas) / len(areas) if areas else float("nan")
