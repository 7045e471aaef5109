"""The predictions and embeddings that `train` and `predict` write."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .models import Network
from .running import say


@dataclass
class Decoding:
    """What a model's outputs mean. Regression learns labels less `mean`, divided by `scale`."""

    task: str
    class_names: Sequence[str] | None = None
    mean: Tensor | None = None
    scale: Tensor | None = None

    def values(self, out: Tensor) -> Tensor:
        assert self.mean is not None and self.scale is not None
        return out * self.scale.to(out.device) + self.mean.to(out.device)

    def columns(self, out: Tensor, each_class: bool) -> dict[str, Any]:
        if self.task == "regression":
            return {"prediction": self.values(out)}
        if self.task == "multilabel":
            return {"probability": out.sigmoid()}
        found: Any = out.argmax(1)
        names: list[Any] = list(self.class_names or range(out.size(1)))
        if self.class_names is not None:
            found = [names[at] for at in found.tolist()]
        columns = {"prediction": found, "probability": out.softmax(1).amax(1)}
        if each_class:
            shares = out.softmax(1)
            columns |= {f"probability_{names[at]}": shares[:, at] for at in range(out.size(1))}
        return columns


def add_output_arguments(group: Any, about: str = ".csv or .parquet") -> None:
    add = group.add_argument
    add("--predictions", type=Path, metavar="FILE", help=about)
    add("--probabilities", action="store_true", help="add each class's to the predictions")
    add("--embeddings", type=Path, metavar="FILE", help="the last hidden layer before its ReLU")


def outputs_of(args: argparse.Namespace) -> list[Path]:
    return [path for path in (args.predictions, args.embeddings) if path is not None]


def check_names(paths: list[Path]) -> None:
    for path in paths:
        if path.suffix.lower() not in (".csv", ".parquet"):
            raise ValueError(f"'{path}' must end in .csv or .parquet")
        if sum(other.resolve() == path.resolve() for other in paths) > 1:
            raise ValueError(f"Two outputs would go to '{path}'. Choose another name for one")


def check_writable(paths: list[Path]) -> None:
    for path in paths:
        above = next(parent for parent in path.resolve().parents if parent.exists())
        if path.is_dir() or not above.is_dir() or not os.access(above, os.W_OK):
            raise PermissionError(f"Cannot write '{path}'. Choose another path")


def check_embeddings(args: argparse.Namespace) -> None:
    if args.embeddings and (args.layers == 1 or args.decoupled):
        raise ValueError(
            "--embeddings needs a hidden layer that sees the graph. Use 2 layers or more, "
            "without --decoupled"
        )


@torch.no_grad()
def write_outputs(
    args: argparse.Namespace, network: Network, data: Any, decoding: Decoding
) -> None:
    network.module.eval()
    if args.predictions:
        data.write_table(args.predictions, **decoding.columns(network(data), args.probabilities))
        say(f"Wrote {args.predictions}")
    if args.embeddings:
        data.write_table(args.embeddings, embedding=network.hidden(data))
        say(f"Wrote {args.embeddings}")
