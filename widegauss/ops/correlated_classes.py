"""The class probabilities of correlated logits, on fixed points.

A plain average misses a class that few points favour. With few classes, each gets points that are
tilted toward it. With many, a guess that takes the logits as independent fills in.
"""

import torch
from torch import Tensor

from widegauss._utils.precision import to_float64
from widegauss.formulas.covariance import Covariance
from widegauss.formulas.tiles import Tiling, elements_in_a_tile, summed
from widegauss.ops import softmax
from widegauss.ops.probability import log_correct_probability

TILTED_CLASSES = 256  # tilted points for each class cost classes^3
_TILTED_VARIANCE = 150  # beyond it, the search for a tilt may stop short of its peak
_ENOUGH = 10  # points in a class's favour, for a plain average to be trusted
_HOPELESS = 60  # deviations behind the leader
# The chance to lead is a softmax at a low temperature, here in deviations of the leaders' margin.
# The first adds 0.02% to the variances. The second is for gradients, whose noise falls as it rises.
_COLD, _WARM = 0.01, 0.2


def lead_on_lattice(M: Tensor, Q: Tensor, points: int, use_kernels: bool) -> Tensor:
    """The chance to lead in float64, as each class's chance to be correct."""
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
        logs = log_correct_probability(
            mean, covariance, target, points=points, seed=0, use_kernels=use_kernels
        )
        return (torch.zeros_like(M).scatter(1, target, logs),)

    tiling = Tiling(of_some, [None, None, -1], q, max(1, elements_in_a_tile(M) // Q.numel()))
    return summed(tiling, M, Q, torch.arange(q, device=M.device))[0].softmax(1)


def _guess(M: Tensor, Q: Covariance, link: str, use_kernels: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The guess, the variances that it takes, and the likely classes that those are around."""
    around_all = Q.detach().variance_around(torch.full_like(M, 1 / M.shape[1]))
    likely = softmax.independent_probabilities(M.detach(), around_all, link, use_kernels)
    variance = Q.variance_around(likely)
    return softmax.independent_probabilities(M, variance, link, use_kernels), variance, likely


def _with_rare_classes(plain: Tensor, guess: Tensor, support: Tensor, points: int) -> Tensor:
    """`support` is about how many points make up each average. The `guess` counts as one more.

    The guess may not exceed what the points allow, and it only shares out the mass that they found.
    """
    doubt = 1 / (1 + support)
    shares = doubt * guess.minimum(2 * plain + 1 / points)
    pooled = (doubt * plain).sum(1, keepdim=True) / shares.sum(1, keepdim=True)
    return torch.addcmul((1 - doubt) * plain, shares, pooled)


def _with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    """`value`, scaled to sum to 1. Its log has the gradient of the log of `source`."""
    fixed = source.detach()
    usable = ~(fixed < torch.finfo(fixed.dtype).tiny ** 0.75)  # or its inverse could overflow
    p = value.detach() * (source.where(usable, 1) / fixed.where(usable, 1))
    return p / p.sum(1, keepdim=True)


def softmax_on_points(M: Tensor, Q: Covariance, pairs: int, use_kernels: bool) -> Tensor:
    tilts, points = M.shape[1] <= TILTED_CLASSES, 2 * pairs
    plain, square, tilted = softmax.correlated_averages(M, Q, tilts, pairs, use_kernels)
    found = plain.detach()
    support = points * found.square() / (square + 1e-30)
    if not tilts:
        return _with_rare_classes(plain, _guess(M, Q, "softmax", use_kernels)[0], support, points)
    # A tilt that misses its peak gives too little, as do too few plain points.
    larger = tilted.nan_to_num().clamp(found, 2 * found + _ENOUGH / points)
    careful = torch.lerp(larger, found, support / (support + _ENOUGH))
    converged = Q.detach().variance_around(found).amax(1, keepdim=True) < _TILTED_VARIANCE
    return _with_gradient_of(plain, torch.where(converged, tilted, careful))


def lead_on_points(M: Tensor, Q: Covariance, pairs: int, use_kernels: bool) -> Tensor:
    M = M - M.detach().amax(1, keepdim=True)
    guess, variance, likely = _guess(M, Q, "argmax", use_kernels)
    variance = variance.detach()
    contested = (likely * (1 - likely)).sum(1, keepdim=True).clamp(min=1e-6)
    margin = (likely * variance).sum(1, keepdim=True) / contested
    least = 1e-10 * variance.amax(1, keepdim=True) + 1e-24  # nothing overflows at this temperature

    def at(temperature: float, M: Tensor, Q: Covariance) -> Tensor:
        gain = (temperature**2 * margin + least).rsqrt()
        plain = softmax.correlated_averages(M * gain, Q.scaled(gain), False, pairs, use_kernels)[0]
        return _with_rare_classes(plain, guess, 2 * pairs * plain.detach(), 2 * pairs)

    p = at(_COLD, M.detach(), Q.detach())
    return _with_gradient_of(at(_WARM, M, Q), p) if guess.requires_grad else p
