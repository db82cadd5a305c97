"""The probability of each class, for Gaussian logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.precision import no_autocast, to_float64
from widegauss.formulas import independent
from widegauss.formulas.covariance import Covariance
from widegauss.formulas.tiles import Tiling, elements_in_a_tile, summed
from widegauss.ops import arguments, softmax
from widegauss.ops.arguments import ArgumentChecker
from widegauss.ops.low_rank import LowRank
from widegauss.ops.probability import log_correct_probability

LATTICE_CLASSES = 64  # an integral for each class costs up to classes^4, so more are sampled
TILTED_CLASSES = 256  # tilted points for each class cost classes^3
_TILTED_VARIANCE = 150  # beyond it, their exponentials would leave float32's range
_HOPELESS = 60  # deviations behind the leader
# The chance to lead is a softmax at a low temperature, here in deviations of the leaders' margin.
# The first adds 0.02% to the variances. The second is for gradients, whose noise falls as it rises.
_COLD, _WARM = 0.01, 0.2


@dataclass(frozen=True)
class _Ops:
    """The kernels, or their twins in plain torch."""

    independent: Callable[..., Tensor]
    correlated: Callable[..., tuple[Tensor, Tensor, Tensor]]
    log_correct: Callable[..., Tensor]

    def integral(self, M: Tensor, D: Tensor, link: str) -> Tensor:
        return self.independent(M, D, link == "softmax", M.dtype == torch.float64)


_KERNELS = _Ops(
    softmax.independent_probabilities, softmax.correlated_softmax, log_correct_probability
)
_PLAIN = _Ops(
    independent.independent_probabilities,
    softmax.plain_correlated_softmax,
    partial(log_correct_probability, use_kernels=False),
)


def _on_lattice(ops: _Ops, M: Tensor, Q: Tensor, points: int) -> Tensor:
    """The chance to lead, as each class's chance to be correct."""
    eps, (rows, q) = torch.finfo(M.dtype).eps, M.shape
    M, Q = to_float64(M), to_float64(Q)
    trace = Q.diagonal(0, 1, 2).detach().sum(1, keepdim=True)
    # A little more variance mends a Q that rounding left indefinite, and shares out a tie.
    jitter = 8 * eps * trace + 1e-30
    Q = Q + torch.diag_embed(jitter.expand_as(M))
    # Further behind, the chance underflows and its gradient may overflow.
    M = (M - M.detach().amax(1, keepdim=True)).clamp(min=-_HOPELESS * (trace + jitter).sqrt())

    def of_some(M: Tensor, Q: Tensor, labels: Tensor) -> tuple[Tensor]:
        mean, covariance = (t[:, None].expand(rows, len(labels), *t.shape[1:]) for t in (M, Q))
        target = labels.expand(rows, -1)
        logs = ops.log_correct(mean, covariance, target, points=points, seed=0)
        return (torch.zeros_like(M).scatter(1, target, logs),)

    tiling = Tiling(of_some, [None, None, -1], q, max(1, elements_in_a_tile(M) // Q.numel()))
    return summed(tiling, M, Q, torch.arange(q, device=M.device))[0].softmax(1)


def _with_rare_classes(plain: Tensor, square: Tensor, guess: Tensor, points: int) -> Tensor:
    """Where few points make up a class's average, the `guess` counts as one more such point."""
    mean = plain.detach()
    effective_points = points * mean * (mean / square.clamp(min=torch.finfo(mean.dtype).tiny))
    return plain.lerp(guess, 1 / (1 + effective_points.clamp(0, points)))


def _with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    """`value`, whose log has the gradient of the log of `source`."""
    fixed = source.detach()
    usable = fixed > torch.finfo(fixed.dtype).tiny ** 0.75  # so that its inverse has room to grow
    return value.detach() * (source.where(usable, 1) / fixed.where(usable, 1))


def _on_points(ops: _Ops, M: Tensor, Q: Covariance, link: str, points: int) -> Tensor:
    pairs, fixed = (points + 1) // 2, M.detach()
    M = M - fixed.amax(1, keepdim=True)
    # The logits are guessed to be independent, with their variances around the likely classes.
    around_all = Q.variance_around(torch.full_like(fixed, 1 / M.shape[1])).detach()
    likely = ops.integral(fixed, around_all, link)
    variance = Q.variance_around(likely)
    margin = (likely * variance).sum(1, keepdim=True) / (likely * (1 - likely)).sum(1, keepdim=True).clamp(min=1e-6)
    guess = ops.integral(M, variance, link)
    if link == "softmax":
        tilts = M.shape[1] <= TILTED_CLASSES
        plain, square, tilted = ops.correlated(M, *Q, tilts, pairs)
        p = _with_rare_classes(plain, square, guess, 2 * pairs)
        if not tilts:
            return p
        in_range = variance.amax(1, keepdim=True) < _TILTED_VARIANCE
        return torch.where(in_range, _with_gradient_of(plain, tilted), p)

    def at(temperature: float, M: Tensor, Q: Covariance) -> Tensor:
        gain = (temperature**2 * margin.detach() + 1e-24).rsqrt()
        matrix = Q.matrix * (gain.square() if Q.is_full else gain)[..., None]
        plain, square, _ = ops.correlated(M * gain, matrix, Q.diagonal * gain.square(), False, pairs)
        return _with_rare_classes(plain, square, guess, 2 * pairs)

    p = at(_COLD, M.detach(), Covariance(*(each.detach() for each in Q)))
    return _with_gradient_of(at(_WARM, M, Q), p) if guess.requires_grad else p


def _of_correlated(
    ops: _Ops, M: Tensor, Q: Tensor | LowRank, link: str, points: int | None
) -> Tensor:
    q = M.shape[1]
    most = TILTED_CLASSES if link == "softmax" else LATTICE_CLASSES
    if isinstance(Q, LowRank) and q <= max(most, Q.factor.shape[2]):
        Q = Q.dense()
    if isinstance(Q, LowRank) or q > 2 and (link == "softmax" or q > most):
        points = points or (1024 if link == "softmax" else 4096)
        p = _on_points(ops, M, arguments.covariance(Q), link, points)
        return p / p.sum(1, keepdim=True)
    if q == 2:
        return ops.integral(M, arguments.as_independent_pair(Q), link)
    return _on_lattice(ops, M, Q, points or 128)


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
            and above 64 classes 4,096.
        use_kernels: False runs the reference implementation.

    Returns:
        [..., q], differentiable. Each row sums to 1, and each entry is positive, so its log is
        finite. A row with a NaN, or with a Q that is not a covariance, is NaN.
    """
    checks.choice("link", link, ("argmax", "softmax"))
    if points is not None:
        checks.integer("points", points, 1, 2**24)
    check, ops = ArgumentChecker("M", M), _KERNELS if use_kernels else _PLAIN
    shape = M.shape
    M, Q = arguments.logits(check, M, Q)
    if isinstance(Q, Tensor) and Q.dim() == 2:
        return ops.integral(M, Q, link).reshape(shape)
    if len(M) == 0:
        return M.reshape(shape)
    with no_autocast(M):
        p = _of_correlated(ops, M, Q, link, points)
    p = p.to(check.dtype).to(check.device)
    return p.clamp(min=torch.finfo(p.dtype).tiny).reshape(shape)
