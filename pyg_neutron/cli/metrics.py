"""Metrics of rankings and of classes, on whole tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def roc_auc(scores: Tensor, labels: Tensor) -> float:
    """The mean over the columns that have both answers, as in OGB. A tie counts half."""
    areas = []
    for score, positive in zip(scores.t(), labels.t().bool(), strict=True):
        above, below = score[positive], score[~positive].sort().values
        if len(above) and len(below):
            wins = sum(int(torch.searchsorted(below, above, right=r).sum()) for r in (False, True))
            areas.append(wins / (2 * len(above) * len(below)))
    return sum(areas) / len(areas) if areas else math.nan


def average_precision(scores: Tensor, positive: Tensor) -> float:
    """The mean, over the positives, of the precision among all that score at least as high."""
    everyone, positives = scores.sort().values, scores[positive].sort().values
    hits = len(positives) - torch.searchsorted(positives, positives)
    chosen = len(everyone) - torch.searchsorted(everyone, positives)
    return (hits.double() / chosen).mean().item()


def balanced_accuracy(predicted: Tensor, labels: Tensor) -> float:
    """The mean of the accuracies within each class that occurs."""
    sizes = labels.bincount()
    hits = labels[predicted == labels].bincount(minlength=len(sizes))
    return (hits.double() / sizes)[sizes > 0].mean().item()
