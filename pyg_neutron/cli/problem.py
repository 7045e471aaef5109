"""What `train` learns: a graph, its labels and splits, the loss and the metric."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import FeatureSlicedData
from ..data.generators import communities
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..io.encodings import recorded_encoding
from ..kernels.digest import digest
from ..tensor import NodeTensor
from .metrics import average_precision, balanced_accuracy, roc_auc
from .models import check_graph
from .outputs import Decoding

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


def encoding_of_graph(name: str, root: str | None) -> dict[str, Any] | None:
    return recorded_encoding(name) if source_of(name, root) is None else None


def check_labels(data: Any) -> None:
    check_graph(data)
    if not isinstance(y := data.y, NodeTensor) or y.dim() > 2 or not y.numel():
        raise ValueError("The graph has no label 'y' for each node. Convert it with its labels")


def _whole(x: Tensor) -> Tensor:
    return x.full() if isinstance(x, NodeTensor) else x


class Problem:
    """Prediction for nodes. A node whose label is NaN, or a negative class, is in no split."""

    def __init__(
        self, data: Any, task: str, class_weights: str = "none", encoding: Any = None
    ) -> None:
        check_labels(data)
        y = data.y.reshape(len(data.y), -1)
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
        # `convert` writes -1 for a missing whole number, and its `encoding` says if it has.
        may_have_gaps = self.task == "regression" and low == -1 and not y.is_floating_point()
        if may_have_gaps and encoding is not None and encoding["nodes"][""]["has_unlabelled"]:
            known = y != -1
        self.is_in_doubt = may_have_gaps and encoding is None
        self.masks, self.is_random = _splits(data, _whole(known.all(1)))
        y = filled[:, 0].long() if self.task == "classes" else filled.float()
        self.targets = {name: y[mask] for name, mask in self.masks.items()}
        self.outputs = int(high) + 1 if self.task == "classes" else y.size(1)
        self.metrics = [METRICS[self.task]]
        self.decoding = Decoding(self.task, getattr(data, "class_names", None))
        train = self.targets["train"]
        if train.min() == train.max():
            raise ValueError(
                f"Every training node has the label {train.max().item()}. Classes count from 0, "
                "and a negative one means that there is no label"
            )
        if self.task == "regression":
            mean = self.decoding.mean = train.mean(0)
            self.decoding.scale = (train - mean).square().mean(0).sqrt().clamp(min=1e-12)
        self.fingerprint = digest(_whole(y), *self.masks.values())

        self.pair: tuple[int, int] | None = None  # Of two classes, the negative and the positive.
        if self.task == "classes":
            self.sizes = {
                k: _whole(x).bincount(minlength=self.outputs) for k, x in self.targets.items()
            }
            self._find_pair()
        self.weights = self._balanced_weights() if class_weights == "balanced" else None
        is_balanced = self.weights is not None and self.task == "classes"
        self.metrics += ["balanced_accuracy"] * is_balanced
        self.judge = "balanced_accuracy" if is_balanced else self.metrics[0]  # It picks the epoch.

    def _find_pair(self) -> None:
        """Of two numbers the higher is the positive class, and of two names the rarer."""
        present = torch.stack(list(self.sizes.values())).sum(0).nonzero()[:, 0].tolist()
        if len(present) == 2:
            low, high = present
            is_rarer = self.sizes["train"][low] < self.sizes["train"][high]
            self.pair = (high, low) if self.decoding.class_names and is_rarer else (low, high)
            self.metrics += ["roc_auc", "average_precision"]

    def _balanced_weights(self) -> Tensor:
        """Each class counts as much as any other, or in each column the ones as the zeros."""
        if self.task == "regression":
            raise ValueError("--class-weights is for classes, and these labels are quantities")
        train = self.targets["train"]
        if self.task == "multilabel":
            ones = train.sum(0)
            return torch.where((ones > 0) & (ones < len(train)), (len(train) - ones) / ones, 1)
        sizes = self.sizes["train"]
        return len(train) / ((sizes > 0).sum() * sizes.clamp(min=1))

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
        if self.task == "classes":
            return F.cross_entropy(out, y, self.weights)
        if self.task == "multilabel":
            return F.binary_cross_entropy_with_logits(out, y, pos_weight=self.weights)
        assert self.decoding.mean is not None
        return F.mse_loss(out, (y - self.decoding.mean) / self.decoding.scale)

    @property
    def columns(self) -> list[str]:
        return [f"{split}_{metric}" for metric in self.metrics for split in self.masks]

    def scores(self, out: Tensor) -> dict[str, float]:
        """A value for each of `columns`."""
        found: dict[str, float] = {}
        for split, mask in self.masks.items():
            scores = self._scores(out[mask], self.targets[split])
            found |= {f"{split}_{k}": x for k, x in zip(self.metrics, scores, strict=True)}
        return {column: found[column] for column in self.columns}

    def _scores(self, out: Tensor, y: Tensor) -> Iterator[float]:
        if self.task == "regression":
            yield F.mse_loss(self.decoding.values(out), y).sqrt().item()
        elif self.task == "multilabel":
            yield roc_auc(_whole(out), _whole(y))
        else:
            predicted = out.argmax(1)
            yield int((predicted == y).sum()) / len(y)
            if self.pair is not None:
                negative, positive = self.pair
                odds = _whole(out[:, positive] - out[:, negative])
                is_positive = _whole(y == positive)
                yield roc_auc(odds[:, None], is_positive[:, None])
                yield average_precision(odds, is_positive)
            if self.weights is not None:
                yield balanced_accuracy(_whole(predicted), _whole(y))

    def is_better(self, score: float, other: float) -> bool:
        return score < other if self.task == "regression" else score > other

    def remarks(self, best: dict[str, float]) -> Iterator[str]:
        """What a reader needs, to judge the metrics of the best epoch."""
        if self.task != "classes":
            return
        names, train = self.decoding.class_names or range(self.outputs), self.sizes["train"]
        if self.pair is not None:
            yield (
                f"Average precision is for the class {names[self.pair[1]]!r}. By chance it would "
                f"be about {train[self.pair[1]] / train.sum():.4f}"
            )
        commonest = int(train.argmax())
        for split in sorted(self.sizes.keys() - {"train"}) or ["train"]:
            sizes = self.sizes[split] if self.weights is None else (self.sizes[split] > 0).long()
            trivial = int(sizes[commonest]) / int(sizes.sum())
            if best.get(f"{split}_{self.judge}", 2) <= trivial + 1e-9:
                is_skewed = self.weights is None and train.max() > 3 * train[train > 0].min()
                yield (
                    f"Warning: the model is no better than the commonest class. Answering "
                    f"{names[commonest]!r} for every node has a {split}_{self.judge} of "
                    f"{trivial:.4f}" + (". Try --class-weights balanced" if is_skewed else "")
                )
                return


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
