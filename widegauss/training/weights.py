"""Weights of classes and of rows. They steer training, and never enter a bound."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.data.tensors import as_tensor


def _checked(name: str, values: Any, count: int, of: str) -> Tensor:
    weights = as_tensor(name, values).to("cpu", torch.float64)
    if weights.shape != (count,):
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}, but must have one weight for each of the "
            f"{count} {of}"
        )
    if not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError(f"{name} holds a weight that is negative, NaN or infinite")
    return weights


def of_rows(sample_weight: Any, rows: int, kept: Tensor | None = None) -> Tensor | None:
    """One weight for each of `rows`, of which it returns those of the rows `kept`."""
    if sample_weight is None:
        return None
    weights = _checked("sample_weight", sample_weight, rows, "rows")
    return weights if kept is None else weights[kept]


def of_classes(class_weight: Any, labels: Tensor, classes: int) -> Tensor:
    """From "balanced", a weight for each class, or a mapping from some classes to their weights."""
    if isinstance(class_weight, str):
        checks.choice("class_weight", class_weight, ["balanced"])
        return 1 / torch.bincount(labels, minlength=classes).clamp(min=1).double()
    if isinstance(class_weight, Mapping):
        for label in class_weight:
            checks.integer("a class in class_weight", label, 0, classes - 1)
        class_weight = [float(class_weight.get(label, 1)) for label in range(classes)]
    return _checked("class_weight", class_weight, classes, "classes")


def scaled(weights: Tensor, in_use: Tensor) -> Tensor:
    """So that the weights `in_use` have a mean of 1, and the risk keeps its size beside the KL."""
    if not in_use.any():
        raise ValueError("every row has a weight of zero, so there is nothing to train on")
    return weights / in_use.mean()
