"""The probability of each class, for Gaussian logits."""

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.precision import no_autocast
from widegauss.ops import arguments, correlated_classes
from widegauss.ops.arguments import ArgumentChecker
from widegauss.ops.low_rank import LowRank
from widegauss.ops.softmax import independent_probabilities

LATTICE_CLASSES = 64  # an integral for each class costs up to classes^4, so more are sampled


def _of_correlated(
    M: Tensor, Q: Tensor | LowRank, link: str, points: int | None, use_kernels: bool
) -> Tensor:
    q = M.shape[1]
    few = correlated_classes.TILTED_CLASSES if link == "softmax" else LATTICE_CLASSES
    if isinstance(Q, LowRank) and q <= max(few, Q.factor.shape[2]):
        Q = Q.dense()
    covariance = arguments.covariance(Q)
    if q == 2:
        pair = arguments.as_independent_pair(covariance.matrix)
        return independent_probabilities(M, pair, link, use_kernels)
    if link == "softmax":
        pairs = ((points or 1024) + 1) // 2
        return correlated_classes.softmax_on_points(M, covariance, pairs, use_kernels)
    if q <= few:
        return correlated_classes.lead_on_lattice(M, covariance.matrix, points or 128, use_kernels)
    pairs = ((points or 8192) + 1) // 2
    return correlated_classes.lead_on_points(M, covariance, pairs, use_kernels)


def class_probabilities(
    M: Tensor,
    Q: Tensor | LowRank,
    link: str = "argmax",
    *,
    points: int | None = None,
    use_kernels: bool = True,
) -> Tensor:
    """The probability of each class, for logits F ~ N(M, Q).

    Variances, or two classes, take one integral. Other covariances take fixed points.

    Args:
        M: the logits' means, [..., q]. A class may be masked by -inf.
        Q: their covariance [..., q, q], which may be singular, their variances [..., q], or a
            `LowRank`. The last two suit a language model's vocabulary.
        link: "argmax" gives the chance that each logit is the largest, and suits a network that
            was trained for its error. "softmax" gives E[softmax(F)], and suits one that was
            trained by cross-entropy.
        points: how many fixed points. The default is 1,024 for "softmax". For "argmax" it is 128,
            and above 64 classes 8,192.
        use_kernels: False runs the reference implementation.

    Returns:
        [..., q], differentiable. Each row sums to 1, and each entry is positive, so its log is
        finite. A row with a NaN, or with a Q that is not a covariance, is NaN.
    """
    checks.choice("link", link, ("argmax", "softmax"))
    if points is not None:
        checks.integer("points", points, 1, 2**24)
    check, shape = ArgumentChecker("M", M), M.shape
    M, Q = arguments.logits(check, M, Q)
    if isinstance(Q, Tensor) and Q.dim() == 2:
        return independent_probabilities(M, Q, link, use_kernels).reshape(shape)
    if len(M) == 0:
        return M.reshape(shape)
    with no_autocast(M):
        p = _of_correlated(M, Q, link, points, use_kernels)
    p = p.to(check.dtype).to(check.device)
    return p.clamp(min=torch.finfo(p.dtype).tiny).reshape(shape)
