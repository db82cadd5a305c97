"""From a comparison to each example's way, and to the errors that this way leaves."""

import math

import torch
from torch import Tensor

from widegauss.propagation.check.comparison import Comparison, Gap, critical_value
from widegauss.propagation.check.verdict import CLOSED, CORRECTED, DRAWN, Verdict

_MEAN_GAP = 0.02  # in deviations: an error of M that is let stand
_MOST_GAP, _GAP_ERRORS = 1 / 3, 3  # of a variance, and in goals: a larger one calls for more draws
# The kurtosis that an output may have: if it is linear, and for each (remainder / linear)².
_LINEAR_KURTOSIS, _REMAINDER_KURTOSIS = 8, 1000
_IMPOSSIBLE_RATIO = 1e4  # by Markov's inequality, luck exceeds a variance so far once in as many
# A variance comes from rare events if fewer pairs than both this number and this fraction give it.
_FEW_EVENTS, _FEW_OF_THE_PAIRS = 100, 0.1
_RARE_MEAN_GAP = 1 / 3  # relative; draws find the mean of rare events sooner than their variance
# An odd part may miss J eps by this multiple of the remainder, and this fraction of the variance.
_MISS_REMAINDERS, _MISS = 30, 0.1


class Ways:
    """A gap of a variance up to the fraction `allowed` is let stand.

    Attributes:
        kept: [B, outputs], those that keep their closed form, since draws cannot improve on it.
        of_examples: [B], each one's way. It is at least `least_way`, and with `one_way` the same.
    """

    def __init__(
        self, found: Comparison, allowed: float, least_way: int, one_way: bool, has_many: bool
    ) -> None:
        """If it `has_many` pairs, they replace a linear part that only looks worse than them."""
        self.found, self.allowed = found, allowed
        is_mean_wrong = found.mean.size.abs() > (found.z * found.mean.error).clamp(min=_MEAN_GAP)
        wrong, has_wrong_slope = self._refuted(found.total) | is_mean_wrong, self._wrong_slopes()
        self.kept = self._in_a_tail() & ~wrong
        is_wrong = (wrong | has_wrong_slope).any(1)
        if is_wrong.any() or found.excess > critical_value(1, found.n):
            # Once it has failed somewhere, the closed form stands only where it looks as good.
            is_wrong |= self._looks_worse(found.mean, _MEAN_GAP)
            is_wrong |= self._looks_worse(found.even, allowed / 2)
        ways = is_wrong.long().clamp(min=least_way)
        is_odd_wrong = ((self._refuted(found.odd) | has_wrong_slope) & ~self.kept).any(1)
        is_odd_wrong |= self._looks_worse(found.odd, 0) & has_many
        ways = ways.masked_fill(found.has_no_claim | (is_odd_wrong & (ways == CORRECTED)), DRAWN)
        if one_way:
            ways = ways.amax().expand_as(ways)
            self.kept &= ways[:, None] == CLOSED
        self.of_examples = ways

    def _refuted(self, gap: Gap) -> Tensor:
        """An outlier does not widen its own tolerance: the claim bounds how long tails can be."""
        L, R = self.found.linear, self.found.remainder
        kurtosis = _LINEAR_KURTOSIS + _REMAINDER_KURTOSIS * (R / L).nan_to_num(0).square()
        most = (L + R) * (kurtosis / self.found.n).sqrt().clamp(max=_IMPOSSIBLE_RATIO)
        return gap.size.abs() > (self.found.z * gap.error.minimum(most)).clamp(min=self.allowed)

    def _wrong_slopes(self) -> Tensor:
        """The odd parts miss J eps, or the draws fall far below a claim that has short tails."""
        found, L, R = self.found, self.found.linear, self.found.remainder
        misses = found.miss > _MISS_REMAINDERS * R.maximum(found.spread) + _MISS
        is_far_below = (L / found.drawn).log() > found.z * found.drawn_error
        return misses | (is_far_below & (R.maximum(found.drawn + self.allowed) < L))

    def _in_a_tail(self) -> Tensor:
        """By the claim and by the draws, rare events give the variance, and the means agree."""
        found = self.found
        are_few = found.drawn_error**-2 < min(_FEW_EVENTS, _FEW_OF_THE_PAIRS * found.n)
        ratio = found.shift / (found.shift - found.mean.size)
        leeway = _RARE_MEAN_GAP + found.z * (found.spread / found.n).sqrt() / found.shift.abs()
        return (found.linear < found.remainder) & are_few & ~((ratio - 1).abs() > leeway)

    def _looks_worse(self, gap: Gap, allowed: float) -> Tensor:
        """[B]: whether the claim's estimated error is above that of the draws."""
        size, error = (t.masked_fill(self.kept, 0).square().mean(1) for t in gap)
        return size > 2 * error + allowed**2

    def _left(self) -> tuple[Tensor, Gap]:
        """The answer's errors in M, and the relative gaps that are left in its variances."""
        found, ways = self.found, self.of_examples[:, None]
        is_closed, is_drawn = (ways == CLOSED) | self.kept, ways == DRAWN
        corrected = Gap(found.odd.size, found.odd.error.hypot(found.even.error))
        drawn = Gap(torch.zeros_like(found.drawn), found.drawn_error * found.drawn)
        gap = found.total.where(is_closed, drawn.where(is_drawn, corrected))
        unit = found.drawn.where(is_drawn, found.drawn.maximum(found.linear + found.spread))
        unit = unit.masked_fill(is_closed, 1).maximum(found.least)
        means = torch.hypot(*found.mean).where(is_closed, (found.spread / unit / found.n).sqrt())
        return means, Gap((gap.size / unit).abs(), gap.error / unit)

    def over(self, goal: float, allowed: float = 0.0) -> float:
        """The worst output's standard error over the `goal`, or its gap over what that explains."""
        _, (gap, error) = self._left()
        most_gap = max(min(_GAP_ERRORS * goal, _MOST_GAP), allowed)
        ratios = (error / goal).maximum(gap / most_gap).masked_fill(self.kept, 0)
        return float(ratios.nan_to_num(math.inf).amax())

    def verdict(self) -> Verdict:
        (means, gaps), q, ways = self._left(), self.found.q, self.of_examples
        mean, variance = (errors[:, :q].amax(1) for errors in (means, torch.hypot(*gaps)))
        kept = self.kept[:, :q] & (ways[:, None] != CLOSED)
        return Verdict(ways, self.found.n, mean, variance, None, kept if kept.any() else None)
