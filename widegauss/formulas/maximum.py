"""The mean and variance of the largest of several independent Gaussians, and windows of them.

The variables lie along the first dimension. Two have a closed form (Clark 1961). For more,
csrc/math/maximum.h explains the integral.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from widegauss.activations import Activation
from widegauss.formulas.linear import nan_if_negative

ABSENT = -1e30  # the mean of a variable that never counts
_RELU = Activation("relu")
_LEFT_REACH, _RIGHT_REACH = 4.0, 5.5  # of a variable's range, in deviations
_FAR = 6.0  # erfc is negligible beyond, and slow where it underflows
# The nodes are even over this many of the leader's deviations, or this share of their range.
_EVEN_DEVIATIONS, _EVEN_SHARE = 8.0, 0.001
# For up to so many variables, Gauss-Legendre's nodes on (0, 1) and their weights. The maximum of
# many is narrow.
_RULES = {
    most: ((np.array(np.polynomial.legendre.leggauss(nodes)) + np.array([[1], [0]])) / 2).tolist()
    for most, nodes in [(4, 20), (16, 24), (128, 48), (math.inf, 96)]
}


class Axis(NamedTuple):
    """How windows lie along one dimension, as in torch's pooling."""

    taps: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def overhang(self) -> int:
        """With `ceil_mode` a window may hang over the end, but not start in the padding."""
        return min(self.padding + self.stride, self.span) - 1 if self.ceil_mode else self.padding

    def windows(self, size: int) -> int:
        return (self.padding + size + self.overhang - self.span) // self.stride + 1

    def stack(self, x: Tensor, fill: float, dim: int) -> Tensor:
        """[taps, ...]: what each tap sees along `dim`, which counts from the end."""
        if self.padding or self.overhang:
            x = functional.pad(x, (*(0, 0) * (-dim - 1), self.padding, self.overhang), value=fill)
        starts, strided = x.shape[dim] - self.span + 1, [slice(None)] * x.dim()
        strided[dim] = slice(None, None, self.stride)
        taps = [x.narrow(dim, tap * self.dilation, starts) for tap in range(self.taps)]
        return torch.stack([tap[tuple(strided)] for tap in taps])


def stacked_windows(mean: Tensor, var: Tensor, axes: list[Axis]) -> tuple[Tensor, Tensor]:
    """Each window's entries, along a new first dimension."""
    means, variances = mean.clamp(min=ABSENT)[None], nan_if_negative(var)[None]
    for dim, axis in enumerate(axes, -len(axes)):
        means = axis.stack(means, ABSENT, dim).flatten(0, 1)
        variances = axis.stack(variances, 0.0, dim).flatten(0, 1)
    return means, variances


def _finished(top: Tensor, spread: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """A NaN shows wherever it lies, and rounding leaves no variance negative."""
    poison = 0 * variance.sum(0)
    return top + poison, spread - spread.detach().clamp(max=0) + poison


def of_two(
    moments: Callable[..., tuple[Tensor, ...]], mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """max(a, b) = a + relu(b - a). With the higher mean as a, nothing cancels."""
    in_order = mean[0] > mean[1]
    high, low = torch.where(in_order, mean, mean.flip(0))
    high_variance, low_variance = torch.where(in_order, variance, variance.flip(0))
    rise, rise_variance, share = moments(low - high, high_variance + low_variance, _RELU)
    return _finished(high + rise, rise_variance + (1 - 2 * share) * high_variance, variance)


def rule(count: int, like: Tensor) -> Tensor:
    """[2, nodes]: the nodes for so many variables, and their weights."""
    values = _RULES[min([most for most in _RULES if count <= most])]
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)


def of_many(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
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
    nodes, weights = rule(operator.index(mean.shape[0]), mean).reshape(2, -1, *[1] * own_mean.dim())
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
    spread = own_variance + 2 * ((x - start) * mass).sum(0) - rise.square()
    return _finished(own_mean + rise, spread, variance)
