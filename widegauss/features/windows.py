"""Weights over pixels, which the steps for images share."""

import math

import torch
from torch import Tensor


def positions(count: int) -> Tensor:
    """0, 1, ..., count - 1. Windows are built from these, in float64 on the CPU."""
    return torch.arange(count, dtype=torch.float64, device="cpu")


def offsets(count: int) -> Tensor:
    """The matrix whose entry (i, j) is j - i."""
    return positions(count) - positions(count)[:, None]


def gaussian(offset: Tensor, sigma: float) -> Tensor:
    """The density of N(0, sigma²), and 0 beyond 5 sigma, where it would breed slow subnormals."""
    density = torch.exp(-0.5 * (offset / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
    return density * (offset.abs() <= 5 * sigma)


def like(x: Tensor, matrix: Tensor) -> Tensor:
    """`matrix` in the dtype and on the device of `x`, with no wait for a GPU.

    It does not name that device, since an exported program would keep the name.
    """
    return x.new_empty(matrix.shape).copy_(matrix.to(x.dtype), non_blocking=x.is_cuda)


def separable(x: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """`vertical @ x @ horizontal.T` on the last two axes, in the dtype and on the device of `x`."""
    vertical, horizontal = like(x, vertical), like(x, horizontal)
    # Multiplying from the right makes each side one large product, not one for every image.
    return ((x @ horizontal.T).mT.contiguous() @ vertical.T).mT
