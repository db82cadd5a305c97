"""The mean and variance of the largest of several independent Gaussians.

The variables lie along the first dimension. Two have a closed form (Clark 1961). For more, take a
leader A, with distribution function F, and let R(x) be the chance that any other exceeds x:

    E[max - E A] = ∫ F R dx        E[(max - E A)²] = Var A + ∫ 2 (x - E A) F R dx

The leader is the variable whose range begins furthest right. Every other one then lies left of
there, or has its rise within a few of its own deviations of there. So Gauss-Legendre nodes whose
distances from that point grow geometrically resolve large and small deviations at once.
"""

import math
import operator

import numpy as np
import torch
from torch import Tensor

from widegauss.activations import Activation
from widegauss.ops.moments.layer import LayerMoments

ABSENT = -1e30  # the mean of a variable that never counts
_RELU = Activation("relu")
_LEFT_REACH, _RIGHT_REACH = 4.0, 5.5  # of a variable's range, in deviations
_FAR = 5.0  # erfc is negligible beyond, and slow where it underflows
# The nodes are even over this many of the leader's deviations, or this share of their range.
_EVEN_DEVIATIONS, _EVEN_SHARE = 8.0, 0.001
# For up to so many variables, Gauss-Legendre's nodes and weights. The maximum of many is narrow.
_RULES = {
    most: np.array(np.polynomial.legendre.leggauss(nodes)).tolist()
    for most, nodes in [(4, 20), (16, 24), (128, 48), (math.inf, 96)]
}


def not_negative(variance: Tensor) -> Tensor:
    """Mends rounding. Unlike `clamp`, it passes the gradient on at 0."""
    return torch.where(variance < 0, 0.0, variance)


def _of_two(moments: LayerMoments, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """max(a, b) = a + relu(b - a). With the higher mean as a, nothing cancels."""
    in_order = mean[0] > mean[1]
    high, low = torch.where(in_order, mean, mean.flip(0))
    high_variance, low_variance = torch.where(in_order, variance, variance.flip(0))
    rise, rise_variance, share = moments(low - high, high_variance + low_variance, _RELU)
    return high + rise, rise_variance + (1 - 2 * share) * high_variance


def _rule(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes on (0, 1) and their weights, each [nodes, 1, ...]."""
    rule = _RULES[min([most for most in _RULES if count <= most])]
    values = torch.tensor(rule, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)
    nodes, weights = values.reshape(2, -1, *[1] * like.dim())
    return (nodes + 1) / 2, weights / 2


def _of_many(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    noisy = variance != 0
    safe_sigma = torch.where(noisy, variance, 1.0).sqrt()
    sigma = torch.where(noisy, safe_sigma, 0.0)
    leader = (mean - _LEFT_REACH * sigma).argmax(0, keepdim=True)
    places = torch.arange(mean.shape[0] - 1, device=mean.device).reshape(
        -1, *[1] * (mean.dim() - 1)
    )
    others = places + (places >= leader)
    own_mean, own_variance, own_sigma = (t.gather(0, leader)[0] for t in (mean, variance, sigma))

    # From here on, x is measured from the start of the leader's range.
    start = _LEFT_REACH * own_sigma
    centres = mean.gather(0, others) - own_mean + start
    length = (centres + _RIGHT_REACH * sigma.gather(0, others)).amax(0)
    contested = ~(length <= 0)  # or NaN
    length = torch.where(contested, length, 1.0)
    unit = _EVEN_DEVIATIONS * own_sigma + _EVEN_SHARE * length
    span = (length / unit).log1p()
    nodes, weights = _rule(operator.index(mean.shape[0]), own_mean)
    x = unit * (span * nodes).expm1()
    dx = (x + unit) * (span * weights * contested)

    def tail(centre: Tensor, inverse_sigma: Tensor) -> Tensor:
        """The chance of lying above each x."""
        steepness = inverse_sigma / math.sqrt(2)
        return 0.5 * torch.addcmul(-centre * steepness, x, steepness).clamp(max=_FAR).erfc()

    # A variable with no noise, or that is far behind, lies left of every node.
    counts = noisy & (mean + 2 * _RIGHT_REACH * sigma > own_mean - start)
    counts = counts.gather(0, others)
    centres, inverses = torch.where(counts, centres, -40.0), 1 / safe_sigma
    others_inverses = torch.where(counts, inverses.gather(0, others), 1.0)
    rest = -(-tail(centres[:, None], others_inverses[:, None])).log1p().sum(0).expm1()
    own_tail = tail(torch.where(own_sigma > 0, start, -40.0), inverses.gather(0, leader))
    mass = (1 - own_tail) * rest * dx
    rise = mass.sum(0)
    return own_mean + rise, own_variance + 2 * ((x - start) * mass).sum(0) - rise.square()


def of_independent(moments: LayerMoments, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """For `mean` and `variance` of shape [n, ...]."""
    if mean.shape[0] == 1:
        return mean[0], variance[0]
    two = mean.shape[0] == 2
    top, spread = _of_two(moments, mean, variance) if two else _of_many(mean, variance)
    poison = 0 * variance.sum(0)  # a NaN shows, wherever it lies
    return top + poison, not_negative(spread) + poison
