"""The steps that are left to the BLAS, each beside its gradients. They run inside other ops.

A deviation here is a matrix, and may have one row or one column, which saves a product.
"""

import math
from typing import Any

import torch
from torch import Tensor

_HUGE_PAGES = 2**20  # entries, from which the CPU library's own allocation pays


def empty(ops: Any, like: Tensor, *shape: int) -> Tensor:
    if like.is_cpu and math.prod(shape) >= _HUGE_PAGES:
        large: Tensor = ops.allocate.default(shape, like)
        return large
    return like.new_empty(shape)


def product(ops: Any, left: Tensor, right: Tensor) -> Tensor:
    rows, columns = left.shape[0], right.shape[1]
    if rows * columns < _HUGE_PAGES:
        return torch.mm(left, right)
    return torch.mm(left, right, out=empty(ops, left, rows, columns))


def squared(ops: Any, matrix: Tensor) -> Tensor:
    if matrix.numel() < _HUGE_PAGES:
        return matrix * matrix
    return torch.mul(matrix, matrix, out=empty(ops, matrix, *matrix.shape))


def compact(tensor: Tensor) -> Tensor:
    """Undoes `expand`."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]


def summed_like(matrix: Tensor, columns: int) -> Tensor:
    """Its rows' sums if `columns` is 1, for a product with a deviation that they share."""
    return matrix.sum(1, keepdim=True) if columns == 1 else matrix


def _checked(var: Tensor) -> Tensor:
    """NaN for a negative variance."""
    return torch.threshold(var, -torch.finfo(var.dtype).tiny, math.nan)


def linear_moments(
    ops: Any, mean: Tensor, var: Tensor, weight_mean: Tensor, weight_std: Tensor
) -> tuple[Tensor, Tensor]:
    var = _checked(var)
    second = summed_like(torch.addcmul(var, mean, mean), weight_std.shape[1])
    spread = product(ops, var, squared(ops, weight_mean).T)
    if weight_std.shape[0] == 1:
        spread += torch.mm(second, squared(ops, weight_std).T)
    else:
        spread.addmm_(second, squared(ops, weight_std).T)
    return product(ops, mean, weight_mean.T), spread


def linear_moments_backward(
    ops: Any,
    by_centre: Tensor,
    by_spread: Tensor,
    mean: Tensor,
    var: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    needs: int,
) -> list[Tensor]:
    wants_mean, wants_var, wants_weight, wants_std = needs & 1, needs & 2, needs & 4, needs & 8
    by_noise = summed_like(by_spread, weight_std.shape[0])
    gradients = []
    if wants_mean or wants_var:
        by_second = product(ops, by_noise, squared(ops, weight_std))
    if wants_mean:
        gradients.append(product(ops, by_centre, weight_mean).addcmul_(by_second, mean, value=2))
    if wants_var:
        gradients.append(torch.addmm(by_second, by_spread, squared(ops, weight_mean)))
    if wants_weight:
        by_weight = product(ops, by_spread.T, var).mul_(weight_mean)
        gradients.append(by_weight.addmm_(by_centre.T, mean, beta=2))
    if wants_std:
        second = summed_like(torch.addcmul(var, mean, mean), weight_std.shape[1])
        gradients.append(product(ops, (by_noise + by_noise).T, second).mul_(weight_std))
    return gradients


def _row_groups(var: Tensor, weight: Tensor) -> list[slice]:
    """Each group's copies of the weights take about 2^26 entries."""
    size = max(2**26 // max(weight.numel(), 1), 1)
    return [slice(first, first + size) for first in range(0, len(var), size)]


def covariance(ops: Any, var: Tensor, weight: Tensor, diagonal: Tensor) -> Tensor:
    """weight diag(var) weight^T for each row of `var`, with `diagonal` in place of its own."""
    Q = empty(ops, var, len(var), len(weight), len(weight))
    for rows in _row_groups(var, weight):
        below = torch.matmul(var[rows, None] * weight, weight.T).tril_(-1)
        torch.add(below, below.mT, out=Q[rows])
    Q.diagonal(0, 1, 2).copy_(diagonal)
    return Q


def covariance_backward(
    by_Q: Tensor, var: Tensor, weight: Tensor, by_var: Tensor, by_weight: Tensor | None
) -> None:
    """Adds the gradients that come through the entries off the diagonal."""
    for rows in _row_groups(var, weight):
        symmetric = by_Q[rows] + by_Q[rows].mT
        symmetric.diagonal(0, 1, 2).zero_()
        pulled = torch.matmul(symmetric, weight)
        if by_weight is not None:
            by_weight += (pulled * var[rows, None]).sum(0)
        by_var[rows].add_(pulled.mul_(weight).sum(1), alpha=0.5)
