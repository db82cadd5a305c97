"""A full Q with many classes: LAPACK or cuSOLVER factorises it, and the kernel only walks."""

import math
from typing import Any

import torch
from torch import Tensor

from widegauss.formulas.diagonal import MASKED_MEAN
from widegauss.formulas.orthant import class_order, margins_of_last, negligible_share, permuted

# From this many classes on. The CPU's figure is measured; on a GPU, one lane would factorise.
LIBRARY_CLASSES = {"cpu": 400, "cuda": 128}
_GROUP_ENTRIES = {"cpu": 2**20, "cuda": 2**25}  # of Q, in each group of rows


def _factorise(M: Tensor, Q: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The margins' means and Cholesky factor in float64, and whether each row has such a factor."""
    means, covariance = margins_of_last(*(t.double() for t in permuted(M, Q, order)))
    factor, failure = torch.linalg.cholesky_ex(covariance)
    pivots, variances = factor.diagonal(0, 1, 2), covariance.diagonal(0, 1, 2)
    regular = (pivots.square() > negligible_share(Q.dtype) * variances).all(1) & (failure == 0)
    valid = means.isfinite().all(1) & (Q.diagonal(0, 1, 2) >= 0).all(1)
    return means, factor, regular & valid


def _with_the_label(grad_margins: Tensor, dim: int) -> Tensor:
    """A margin is the label's output minus a rival's, and the label comes last."""
    return torch.cat([-grad_margins, grad_margins.sum(dim, keepdim=True)], dim)


def _pull_back(
    grad_means: Tensor, grad_factor: Tensor, factor: Tensor, order: Tensor
) -> tuple[Tensor, Tensor]:
    """The slopes by M and Q."""
    inner = (factor.mT @ grad_factor.double()).tril_()
    inner = 0.5 * (inner + inner.tril(-1).mT)
    inner = torch.linalg.solve_triangular(factor.mT, inner, upper=True)
    grad_covariance = torch.linalg.solve_triangular(factor, inner, upper=False, left=False)
    grad_Q = _with_the_label(_with_the_label(grad_covariance, 1), 2).to(grad_factor.dtype)
    return permuted(_with_the_label(grad_means, 1), grad_Q, order.argsort(dim=1))


def walk_with_library_factors(
    kernels: Any,
    M: Tensor,
    Q: Tensor,
    target: Tensor,
    seed: Tensor,
    steps: Tensor,
    points: int,
    log_correct: bool,
    slopes: bool,
) -> list[Tensor]:
    """What `kernels.error_probability` gives. It still takes the singular and the invalid rows.

    It is shown NaN for the others, and passes over them at once, so the host never waits to learn
    which rows are which.
    """
    group = max(1, _GROUP_ENTRIES[M.device.type] // M.shape[1] ** 2)
    lattice = (seed, steps, points, log_correct, slopes)
    results = [M.new_empty(len(M))]
    if slopes:
        results += [M.new_empty(M.shape), Q.new_empty(Q.shape)]
    regular = (target >= 0) & (target < M.shape[1])
    for first in range(0, len(M), group):
        rows = slice(first, first + group)
        mean = M[rows].double().clamp(min=MASKED_MEAN)
        order = class_order(mean, Q[rows].double(), target[rows])
        means, factor, has_factor = _factorise(mean, Q[rows], order)
        regular[rows] &= has_factor
        found = kernels.factored_error_probability.default(
            means.to(M.dtype), factor.to(M.dtype), *lattice, first
        )
        results[0][rows] = found[0]
        if slopes:
            results[1][rows], results[2][rows] = _pull_back(found[1], found[2], factor, order)
    left_over = torch.where(regular[:, None], math.nan, M)
    others = kernels.error_probability.default(left_over, Q, target, *lattice)
    for ours, theirs in zip(results, others, strict=True):
        torch.where(regular.view(-1, *[1] * (ours.dim() - 1)), ours, theirs, out=ours)
    return results
