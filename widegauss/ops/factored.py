"""A full Q with many classes: LAPACK or cuSOLVER factorises it, and the kernel only walks."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from widegauss.reference.probability import margins, negligible_share

LIBRARY_CLASSES = 128  # from here on, the libraries are faster than the kernel's own factorisation
_ENTRIES = 2**22  # of Q, in each group of rows


def _factorise(M: Tensor, Q: Tensor, target: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The margins' means and Cholesky factor, and whether each row has such a factor."""
    means, covariance = margins(M.double(), Q.double(), target)
    factor, failure = torch.linalg.cholesky_ex(covariance)
    pivots, variances = (t.diagonal(dim1=1, dim2=2) for t in (factor, covariance))
    regular = (pivots.square() > negligible_share(M.dtype) * variances).all(1) & (failure == 0)
    labelled = (target >= 0) & (target < M.shape[1])
    valid = labelled & means.isfinite().all(1) & (Q.diagonal(dim1=1, dim2=2) >= 0).all(1)
    return (means.to(M.dtype), factor.to(M.dtype)), regular & valid


def walk_with_library_factors(
    ops: Any,
    M: Tensor,
    Q: Tensor,
    target: Tensor,
    seed: Tensor,
    steps: Tensor,
    points: int,
    log_correct: bool,
    slopes: bool,
) -> list[Tensor]:
    """What `ops.error_probability` gives. That op still takes the singular and the invalid rows.

    It is shown NaN for the others, and passes over them at once, so the host never waits to learn
    which rows are which.
    """
    group = max(1, _ENTRIES // M.shape[1] ** 2)
    lattice = (seed, steps, points, log_correct, slopes)
    results = [M.new_empty(len(M))]
    if slopes:
        results += [M.new_empty(M.shape), Q.new_empty(Q.shape)]
    regular = M.new_empty(len(M), dtype=torch.bool)
    for first in range(0, len(M), group):
        rows = slice(first, first + group)
        factorise = functools.partial(_factorise, target=target[rows])
        factored, pull_back, regular[rows] = torch.func.vjp(
            factorise, M[rows], Q[rows], has_aux=True
        )
        found = ops.factored_error_probability.default(*factored, *lattice, first)
        results[0][rows] = found[0]
        if slopes:
            results[1][rows], results[2][rows] = pull_back(tuple(found[1:]))
    left_over = torch.where(regular[:, None], math.nan, M)
    others = ops.error_probability.default(left_over, Q, target, *lattice)
    for ours, theirs in zip(results, others, strict=True):
        torch.where(regular.view(-1, *[1] * (ours.dim() - 1)), ours, theirs, out=ours)
    return results
