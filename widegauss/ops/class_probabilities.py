"""The probability of each class, for Gaussian logits."""

import math

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.precision import to_float64
from widegauss.ops import arguments
from widegauss.ops.arguments import ArgumentChecker
from widegauss.ops.even_normals import sobol_normals
from widegauss.ops.probability import log_correct_probability

LATTICE_CLASSES = 64  # an integral for each class costs up to classes^4, so more are sampled
_HOPELESS = 60  # deviations behind the leader
_VALUES = 2**22  # held at once


def _drawn(M: Tensor, Q: Tensor, points: int) -> tuple[Tensor, Tensor, Tensor]:
    """Logits [rows, points, q], the normals that gave them, and Q's square root."""
    normals = M.new_tensor(sobol_normals(points, M.shape[1]))
    if Q.dim() == 2:
        return M[:, None] + Q.sqrt()[:, None] * normals, normals, Q.sqrt()
    root, failed = torch.linalg.cholesky_ex(Q)
    root = root * torch.where(failed == 0, 1.0, math.nan)[:, None, None]
    return M[:, None] + normals @ root.mT, normals, root


def _log_softmax(M: Tensor, Q: Tensor, points: int) -> Tensor:
    return _drawn(M, Q, points)[0].log_softmax(2).logsumexp(1)


def _log_leads_by_sampling(M: Tensor, Q: Tensor, points: int) -> Tensor:
    """Given a draw of the other logits, each one is Gaussian, and leads with a known chance."""
    logits, normals, root = _drawn(M, Q, points)
    if Q.dim() == 2:
        centre, precision = M[:, None], 1 / Q[:, None]
    else:
        identity = torch.eye(M.shape[1], dtype=M.dtype, device=M.device)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False)
        precision = inverse.square().sum(1, keepdim=True)
        centre = logits - normals @ inverse / precision
    first, second = logits.topk(2).values.split(1, 2)
    lead = (centre - torch.where(logits == first, second, first)) * precision.sqrt()
    return torch.special.log_ndtr(lead.clamp(min=-_HOPELESS)).logsumexp(1)


def _log_leads(M: Tensor, Q: Tensor, points: int) -> Tensor:
    rows, q = M.shape
    parts = []
    for labels in torch.arange(q, device=M.device).split(max(1, _VALUES // Q.numel())):
        mean, covariance = (t[:, None].expand(rows, len(labels), *t.shape[1:]) for t in (M, Q))
        target = labels.expand(rows, -1)
        parts.append(log_correct_probability(mean, covariance, target, points=points, seed=0))
    return torch.cat(parts, 1)


def class_probabilities(
    M: Tensor, Q: Tensor, link: str = "argmax", *, points: int | None = None
) -> Tensor:
    """The probability of each class, for logits F ~ N(M, Q).

    Args:
        M: the logits' means, [..., q].
        Q: their covariance [..., q, q], which may be singular, or their variances [..., q].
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
    M = ArgumentChecker("M", M).tensor("M", M)
    shape, labels = M.shape, M.new_zeros(M.shape[:-1], dtype=torch.int64)
    M, Q, _ = arguments.classification(M, Q, labels, 1)
    q, full, limits = M.shape[1], Q.dim() == 3, torch.finfo(M.dtype)
    if link == "softmax":
        log_weights, default = _log_softmax, 1024
    elif q > LATTICE_CLASSES:
        log_weights, default = _log_leads_by_sampling, 1024
    else:
        log_weights, default = _log_leads, 128
    points = default if points is None else checks.integer("points", points, 1, 2**24)
    if len(M) == 0:
        return M.reshape(shape)

    dtype, device, M, Q = M.dtype, M.device, to_float64(M), to_float64(Q)
    trace = (Q.diagonal(0, 1, 2) if full else Q).detach().sum(1, keepdim=True)
    # A little more variance mends a Q that rounding left indefinite, and shares out a tie.
    jitter = 8 * limits.eps * trace + 1e-30
    Q = Q + (torch.diag_embed(jitter.expand_as(M)) if full else jitter)
    M = M - M.detach().amax(1, keepdim=True)
    if link == "argmax":  # further behind, the chance underflows and its gradient may overflow
        M = M.clamp(min=-_HOPELESS * (trace + jitter).sqrt())
    step = max(1, _VALUES // (q * max(points, q if full else 1)))
    parts = zip(M.split(step), Q.split(step), strict=True)
    p = torch.cat([log_weights(*part, points) for part in parts]).softmax(1)
    return p.to(dtype).to(device).clamp(min=limits.tiny).reshape(shape)
