"""Which rows of logits have a result."""

import math

import torch
from torch import Tensor

from widegauss._utils.precision import float64_device, to_float64


def checked_rows(M: Tensor, spreads: list[Tensor], wanted: Tensor, valid: Tensor) -> list[Tensor]:
    """M and the `spreads` in float64, with zeros in each row that is not `wanted` or not `valid`.

    A row is invalid too if an entry is NaN or +inf, or if every mean is -inf. Last comes a term
    [rows] that makes the invalid rows among the wanted ones NaN, and their gradients.
    """
    device = float64_device(M.device)
    valid, wanted = valid & M.amax(1).isfinite(), wanted.to(device)
    for spread in spreads:
        valid = valid & spread.isfinite().flatten(1).all(1)
    valid = valid.to(device)

    def only(rows: Tensor, tensor: Tensor) -> Tensor:
        return torch.where(rows.view(-1, *[1] * (tensor.dim() - 1)), to_float64(tensor), 0.0)

    tensors, bad = (M, *spreads), wanted & ~valid
    total = torch.stack([only(bad, tensor).flatten(1).sum(1) for tensor in tensors]).sum(0)
    poison = total * torch.where(bad, math.nan, 0.0)
    return [*(only(wanted & valid, tensor) for tensor in tensors), poison]


def checked_labels(target: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, ...]:
    """The labels [rows, 1] brought into range, which rows count, and which were in range."""
    label = target.clamp(0, classes - 1)
    return label[:, None].to(float64_device(target.device)), target != ignore_index, label == target
