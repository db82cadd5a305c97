"""The probability of each class, for Gaussian logits."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.precision import to_float64
from widegauss.ops import arguments
from widegauss.ops.arguments import ArgumentChecker
from widegauss.ops.even_normals import SobolNormals
from widegauss.ops.low_rank import LowRank
from widegauss.ops.probability import log_correct_probability
from widegauss.ops.recomputed import recomputed_sum

LATTICE_CLASSES = 64  # an integral for each class costs up to classes^4, so more are sampled
_HOPELESS = 60  # deviations behind the leader
_VALUES = 2**22  # held at once
_ROW_VALUES = 2**18  # of those, for one row


def _drawn(normals: Tensor, M: Tensor, Q: Tensor, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Logits [rows, points, q], the same without Q's noise, and Q's square root.

    The covariance is Q plus the factor's square. Only a diagonal Q has a factor with columns.
    """
    rank = factor.shape[2]
    centre = torch.baddbmm(M[:, None], normals[:, :rank].expand(len(M), -1, -1), factor.mT)
    if Q.dim() == 2:
        root = Q.sqrt()[:, None]
        return torch.addcmul(centre, root, normals[:, rank:]), centre, root
    root, failed = torch.linalg.cholesky_ex(Q)
    root = root * torch.where(failed == 0, 1.0, math.nan)[:, None, None]
    return centre + normals @ root.mT, centre, root


def _softmax(normals: Tensor, M: Tensor, Q: Tensor, factor: Tensor) -> Tensor:
    return _drawn(normals, M, Q, factor)[0].softmax(2).sum(1)


def _leads(normals: Tensor, M: Tensor, Q: Tensor, factor: Tensor) -> Tensor:
    """Given a draw of all else, each logit is Gaussian, and leads with a known chance."""
    logits, centre, root = _drawn(normals, M, Q, factor)
    if Q.dim() == 2:
        precision = 1 / Q[:, None]
    else:
        identity = torch.eye(M.shape[1], dtype=M.dtype, device=M.device)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False)
        precision = inverse.square().sum(1, keepdim=True)
        centre = logits - normals @ inverse / precision
    first, second = logits.topk(2).values.split(1, 2)
    behind = torch.where(logits == first, second, first) - centre
    return (behind * (precision / 2).sqrt()).erfc().sum(1)


def _by_sampling(
    weights: Callable[..., Tensor], M: Tensor, Q: Tensor, factor: Tensor, points: int, step: int
) -> Tensor:
    """The shares of `weights` over all points, for `step` rows and a few points at a time."""
    _, q, rank = factor.shape
    normals = SobolNormals(points, rank + q, M.device)
    count = max(_ROW_VALUES // q, 2 * q if Q.dim() == 3 else 1)  # each piece factors a full Q
    pieces = [slice(first, first + count) for first in range(0, points, count)]

    def term(piece: slice, *gaussian: Tensor) -> Tensor:
        return weights(normals[piece], *gaussian)

    parts = zip(M.split(step), Q.split(step), factor.split(step), strict=True)
    total = torch.cat([recomputed_sum(term, pieces, *part) for part in parts])
    return total / total.sum(1, keepdim=True)


def _on_lattice(M: Tensor, Q: Tensor, points: int) -> Tensor:
    rows, q = M.shape
    parts = []
    for labels in torch.arange(q, device=M.device).split(max(1, _VALUES // Q.numel())):
        mean, covariance = (t[:, None].expand(rows, len(labels), *t.shape[1:]) for t in (M, Q))
        target = labels.expand(rows, -1)
        parts.append(log_correct_probability(mean, covariance, target, points=points, seed=0))
    return torch.cat(parts, 1).softmax(1)


def class_probabilities(
    M: Tensor, Q: Tensor | LowRank, link: str = "argmax", *, points: int | None = None
) -> Tensor:
    """The probability of each class, for logits F ~ N(M, Q).

    Args:
        M: the logits' means, [..., q].
        Q: their covariance [..., q, q], which may be singular, their variances [..., q], or a
            `LowRank`. The last two suit a language model's vocabulary.
        link: "argmax" gives the chance that each logit is the largest, and suits a network that
            was trained for its error. "softmax" gives E[softmax(F)], and suits one that was
            trained by cross-entropy.
        points: how many fixed points the integral takes. The default is 128 for "argmax", and
            1,024 for "softmax" or for more than 64 classes.

    Returns:
        [..., q], differentiable. Each row sums to 1, and each entry is positive, so its log is
        finite. A row with a NaN, or with a Q that is not a covariance, is NaN.
    """
    checks.choice("link", link, ("argmax", "softmax"))
    check = ArgumentChecker("M", M)
    M = check.tensor("M", M)
    shape, labels = M.shape, M.new_zeros(M.shape[:-1], dtype=torch.int64)
    if isinstance(Q, LowRank):
        factor, Q = check.low_rank("Q", Q, shape)
    else:
        factor = M.new_empty(*shape, 0)
    M, Q, _ = arguments.classification(M, Q, labels, 1)
    q, rank, limits = M.shape[1], factor.shape[-1], torch.finfo(M.dtype)
    lattice = link == "argmax" and q <= LATTICE_CLASSES
    default = 128 if lattice else 1024
    points = default if points is None else checks.integer("points", points, 1, 2**24)
    if len(M) == 0:
        return M.reshape(shape)

    M, Q, factor = map(to_float64, (M, Q, arguments.rows_of(factor, 2)))
    if rank >= q or (rank and lattice):
        Q, factor = LowRank(factor, Q).dense(), M.new_empty(*M.shape, 0)
    full = Q.dim() == 3
    variance = (Q.diagonal(0, 1, 2) if full else LowRank(factor, Q).variance).detach()
    trace = variance.sum(1, keepdim=True)
    # A little more variance mends a Q that rounding left indefinite, and shares out a tie.
    jitter = 8 * limits.eps * (trace if full else variance.amax(1, keepdim=True)) + 1e-30
    Q = Q + (torch.diag_embed(jitter.expand_as(M)) if full else jitter)
    M = M - M.detach().amax(1, keepdim=True)
    if link == "argmax":  # further behind, the chance underflows and its gradient may overflow
        M = M.clamp(min=-_HOPELESS * (trace + jitter).sqrt())
    step = max(1, _VALUES // (q * max(points, q if full else 1)))
    if lattice:
        parts = zip(M.split(step), Q.split(step), strict=True)
        p = torch.cat([_on_lattice(*part, points) for part in parts])
    else:
        p = _by_sampling(_softmax if link == "softmax" else _leads, M, Q, factor, points, step)
    return p.to(check.dtype).to(check.device).clamp(min=limits.tiny).reshape(shape)
