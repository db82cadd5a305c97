"""Whether draws contradict a claim by more than their own error explains."""

import math

from torch import Tensor

_DEVIATIONS = 3.3  # an exact claim fails one test in about 2,000
_FOR_MANY_GROUPS = 6  # a margin on its square, where any one of many groups may fail the test


def _is_off(gaps: Tensor, noise: Tensor, allowed: float, above: bool) -> Tensor:
    """[groups]: whether the mean of `gaps` [groups, n, size] over its n draws is far from zero.

    Its squared length is taken as a multiple of a chi-square, whose degrees of freedom come from
    the draws' correlations, and whose quantile is Wilson and Hilferty's.
    """
    groups, n, size = gaps.shape
    mean = gaps.mean(1)
    centred = gaps - mean[:, None]
    lengths = centred.square().sum(2)
    gram = centred @ centred.mT if n < size else centred.mT @ centred
    between_draws = (gram.square().sum((1, 2)) - lengths.square().sum(1)) / (n * (n - 1))
    freedom = (lengths.mean(1).square() / between_draws).nan_to_num(1).clamp(1, size)
    deviations = math.sqrt(_DEVIATIONS**2 + 2 * math.log(groups) + _FOR_MANY_GROUPS * (groups > 1))
    width = 2 / (9 * freedom)
    quantile = (1 - width + deviations * width.sqrt()) ** 3
    expected = gaps.var(1).maximum(noise).sum(1) / n
    found = (mean.clamp(min=0) if above else mean).square().sum(1)
    return found > expected * quantile + size * allowed**2


def contradicted(gaps: Tensor, noise: Tensor, allowed: float, above: bool = False) -> Tensor:
    """[B]: the examples for which the draws refute that `gaps` [n, B, outputs] have the mean zero.

    Evidence from the whole batch counts against all of its examples, since a fault that is too
    small to show in one is still there.

    Args:
        gaps: each draw's difference from the claim.
        noise: [B, outputs], the least variance of a gap. A few draws may show too little.
        allowed: a root mean square gap that is let stand.
        above: whether only positive gaps count.
    """
    n, rows, outputs = gaps.shape
    in_one_example = _is_off(gaps.transpose(0, 1), noise, allowed, above)
    in_one_output = _is_off(gaps.permute(2, 0, 1), noise.T, allowed, above)
    in_all = _is_off(gaps.reshape(1, n, -1), noise.reshape(1, -1), allowed, above)
    least = noise.mean().view(1, 1) / (rows * outputs)
    on_average = _is_off(gaps.mean((1, 2)).view(1, n, 1), least, allowed, above)
    return in_one_example | in_one_output.any() | in_all | on_average
