"""The closed form beside some pairs of draws: each example's way, and that way's errors.

Each output is in units of its own deviation. Tensors are [B, outputs], or have the draws first.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.propagation.check import rounding
from widegauss.propagation.check.base import MIXTURES, mixtures
from widegauss.propagation.check.verdict import CLOSED, CORRECTED, DRAWN, Verdict
from widegauss.propagation.covariance.base import ClosedForm, variances
from widegauss.propagation.covariance.drawn import even_and_odd
from widegauss.propagation.model.model import Model

_LEAST_UNIT = 20  # roundings, so that a difference which rounding explains passes every test
_FALSE_ALARMS = 0.01  # a bound on the chance that draws refute an exact closed form
_MEAN_GAP = 0.02  # in deviations: an error of M that is let stand
# The kurtosis that an output may have: if it is linear, and for each (remainder / linear)².
_LINEAR_KURTOSIS, _REMAINDER_KURTOSIS = 8, 1000
_IMPOSSIBLE_RATIO = 1e4  # by Markov's inequality, luck exceeds a variance so far once in as many
# A variance comes from rare events if fewer pairs than both this number and this fraction give it.
_FEW_EVENTS, _FEW_OF_THE_PAIRS = 100, 0.1
_TAIL_REMAINDER = 100  # times the linear part: such an output would blur any sum that it is in
_RARE_MEAN_GAP = 1 / 3  # relative; draws find the mean of rare events sooner than their variance
# An odd part may miss J eps by this multiple of the remainder, and this fraction of the variance.
_MISS_REMAINDERS, _MISS = 30, 0.1

# A remainder under this fraction of the variance cannot matter, unless it moves M by so many
# deviations. A mean over one example is noisier than that over the batch, so may be this multiple.
_NEARLY_LINEAR, _SHIFT, _IN_ONE_EXAMPLE = 0.03, 0.1, 4


class Gap(NamedTuple):
    """What the draws find beyond a claim, and its standard error."""

    size: Tensor
    error: Tensor

    def where(self, condition: Tensor, other: "Gap") -> "Gap":
        return Gap(self.size.where(condition, other.size), self.error.where(condition, other.error))


def _relative_error(squares: Tensor) -> Tensor:
    """That of their mean, which is at least a Gaussian's. If all are zero, it is 1."""
    n, ratios = len(squares), squares / squares.mean(0)
    return (((ratios.square_().mean(0) - 1).clamp(min=2)) / n).sqrt().nan_to_num(1)


def _critical_value(tests: int, n: int) -> float:
    """The standard errors that no exact claim reaches, widened as Student's t for few pairs."""
    square = 2 * math.log(tests / _FALSE_ALARMS)
    return math.sqrt(square) * (1 + square / (4 * n))


class Comparison:
    """`pairs` [n, 2, B, q] about the plain outputs `centre`. With no `claim`, the draws answer."""

    def __init__(
        self, model: Model, centre: Tensor, claim: ClosedForm | None, pairs: Tensor
    ) -> None:
        self.n, self.q, zero = len(pairs), centre.shape[1], torch.zeros_like(centre)
        self.has_no_claim = torch.full_like(zero[:, 0], claim is None, dtype=torch.bool)
        claim = claim or ClosedForm(centre, zero, zero, zero[..., None][..., :0], True, False)
        sizes = claim.mean + variances(claim.linear) + variances(claim.remainder)
        self.has_no_claim |= (centre.isfinite() & ~sizes.isfinite()).any(1)
        valid = centre.isfinite() & ~self.has_no_claim[:, None]
        Qs = claim.linear, claim.remainder
        linear, remainder = (variances(Q).where(valid, 0) for Q in Qs)
        claimed = torch.cat([(claim.mean - centre)[None], claim.responses.movedim(2, 0)])
        values = [*even_and_odd(pairs, centre), claimed.where(valid, 0)]
        least = _LEAST_UNIT * rounding.of_outputs(model, centre, linear.sqrt())
        if claim.linear.dim() == 3 and self.q > 1:  # some sums of outputs test the correlations
            is_dropout = (linear == 0) & (values[0][0] != 0)  # or some such, with no linear part
            is_in_a_tail = (remainder > _TAIL_REMAINDER * linear) & ~is_dropout
            units = (linear + remainder).sqrt().maximum(least)
            units = units.reciprocal().nan_to_num(0, 0) * ~is_in_a_tail
            weights = units[..., None] * mixtures(centre, MIXTURES)
            values = [torch.cat([t, torch.einsum("nbq,bqm->nbm", t, weights)], 2) for t in values]
            mixed = [(Q.nan_to_num(0, 0, 0) @ weights * weights).sum(1).clamp(min=0) for Q in Qs]
            linear, remainder = (
                torch.cat([linear, mixed[0]], 1),
                torch.cat([remainder, mixed[1]], 1),
            )
            least = torch.cat([least, (least[..., None] * weights).norm(dim=1)], 1)
        even, odd, claimed = values
        self._measure(even, odd, claimed, linear, remainder, least)

    def _measure(
        self, even: Tensor, odd: Tensor, claimed: Tensor, L: Tensor, R: Tensor, least: Tensor
    ) -> None:
        """`claimed` has M less the plain outputs, and then J eps for the first draws. L and R are
        the claim's linear part and remainder, and `least` is the least unit."""
        n, shift = self.n, even.mean(0)
        spreads, odds = (even - shift).square_().mul_(n / (n - 1)), odd.square()
        totals = spreads + odds
        least = least.clamp(min=torch.finfo(least.dtype).tiny ** 0.5)
        unit = totals.mean(0).maximum(L + R).sqrt().maximum(least)
        S, odd_part, L, R = (t / unit / unit for t in (spreads.mean(0), odds.mean(0), L, R))
        self.drawn, self.least = (
            S + odd_part,
            (least / unit).square().clamp(min=torch.finfo(unit.dtype).tiny),
        )
        self.spread, self.linear, self.remainder = S, L, R
        self.drawn_error, self.spread_error = _relative_error(totals), _relative_error(spreads)
        self.mean = Gap((shift - claimed[0]) / unit, (S.maximum(R) / n).sqrt())
        self.shift = shift / unit
        self.even = Gap(S - R, self.spread_error * S)
        # In standard errors, how far the remainder is above the claim over the whole batch.
        excess = (spreads / unit / unit).mean((1, 2)) - R.mean()
        has_parts = len(claimed) > 1  # a sketch's variances come whole, and with no J eps
        self.on_average = has_parts * excess.mean() * math.sqrt(n) / excess.std()
        # An outlier does not widen its own tolerance: the claim bounds how long the tails can be.
        kurtosis = _LINEAR_KURTOSIS + _REMAINDER_KURTOSIS * (R / L).nan_to_num(0).square()
        self.most_error = (L + R) * (kurtosis / n).sqrt().clamp(max=_IMPOSSIBLE_RATIO)
        self.odd = Gap(odd_part - L, _relative_error(odds) * odd_part.maximum(L))
        self.total = Gap(self.drawn - L - R, self.drawn_error * self.drawn.maximum(L + R))
        self.miss, k = torch.zeros_like(S), min(n, len(claimed) - 1)
        if k:  # J eps is a control variate, unless later draws show what these have missed
            known, found = claimed[1 : k + 1] / unit, odd[:k] / unit
            self.miss = (found - known).square().mean(0)
            miss = self.miss + (S / 2 if n > k else 0)
            gap = (found.square() - known.square()).mean(0)
            error = ((4 * miss * odd_part.maximum(L) + 2 * miss.square()) / k).sqrt()
            agrees = (gap - self.odd.size).abs() <= self.z * L * math.sqrt(2 / n)
            is_better = (error < self.odd.error) & (agrees | (n == k))
            self.odd = Gap(gap, error).where(is_better, self.odd)
            whole = Gap(gap + S - R, error.hypot(self.spread_error * S.maximum(R)))
            self.total = whole.where(is_better, self.total)

    @property
    def z(self) -> float:
        return _critical_value(self.drawn.numel(), self.n)

    @property
    def curvature(self) -> Tensor:
        """The fraction of each variance that is not linear, by the draws or by the claim."""
        about_M = self.spread * (1 - 1 / self.n) + self.mean.size.square()
        return (about_M + self.miss).maximum(self.remainder)

    def is_nearly_linear(self) -> bool:
        """Whether, in each example, neither the remainder nor an error of M can matter."""
        off = (self.curvature / _NEARLY_LINEAR).maximum((self.mean.size / _SHIFT).square())
        return bool((off.mean() < 1) & (off.mean(1).amax() < _IN_ONE_EXAMPLE))

    def judge(self, allowed: float, least_way: int, one_way: bool, is_enough: bool) -> Verdict:
        """Variances within the fraction `allowed` are let stand. If the pairs are `is_enough` for a
        whole Q, they replace a linear part that looks worse. It also sets `answer`, the gaps
        that are left in those of the answer, and `kept`, the outputs that draws cannot improve."""
        z, mean, R = self.z, self.mean, self.remainder

        def refuted(gap: Gap) -> Tensor:
            return gap.size.abs() > (z * gap.error.minimum(self.most_error)).clamp(min=allowed)

        wrong = refuted(self.total) | (mean.size.abs() > (z * mean.error).clamp(min=_MEAN_GAP))
        has_wrong_slope = self.miss > _MISS_REMAINDERS * R.maximum(self.spread) + _MISS
        # A mostly linear claim has short tails, so even a few draws cannot fall far below it.
        is_far_below = (self.linear / self.drawn).log() > z * self.drawn_error
        has_wrong_slope |= is_far_below & (self.linear > R.maximum(self.drawn + allowed))
        events = self.drawn_error**-2
        is_rare = (self.linear < R) & (events < min(_FEW_EVENTS, _FEW_OF_THE_PAIRS * self.n))
        ratio = self.shift / (self.shift - mean.size)
        leeway = _RARE_MEAN_GAP + z * (self.spread / self.n).sqrt() / self.shift.abs()
        self.kept = is_rare & ~wrong & ~((ratio - 1).abs() > leeway)
        is_wrong = (wrong | has_wrong_slope).any(1)
        # Once it has failed somewhere, the closed form stands only where it looks as good.
        has_failed = is_wrong.any() | (self.on_average > _critical_value(1, self.n))
        is_wrong |= has_failed & (
            self._looks_worse(mean, _MEAN_GAP) | self._looks_worse(self.even, allowed / 2)
        )
        ways = is_wrong.long().clamp(min=least_way)
        is_odd_wrong = ((refuted(self.odd) | has_wrong_slope) & ~self.kept).any(1)
        is_odd_wrong |= self._looks_worse(self.odd, 0) & is_enough
        ways = ways.masked_fill(self.has_no_claim | (is_odd_wrong & (ways == CORRECTED)), DRAWN)
        if one_way:
            ways = ways.amax().expand_as(ways)
            self.kept &= ways[:, None] == CLOSED
        return self._verdict(ways)

    def _looks_worse(self, gap: Gap, allowed: float) -> Tensor:
        """[B]: whether the claim's estimated error is above that of the draws."""
        size, error = (t.masked_fill(self.kept, 0).square().mean(1) for t in gap)
        return size > 2 * error + allowed**2

    def _verdict(self, ways: Tensor) -> Verdict:
        is_closed, is_drawn = (ways[:, None] == CLOSED) | self.kept, ways[:, None] == DRAWN
        S, L, zero = self.spread, self.linear, torch.zeros_like(self.spread)
        corrected = Gap(self.odd.size, self.odd.error.hypot(self.even.error))
        drawn = Gap(zero, self.drawn_error * self.drawn)
        gap = self.total.where(is_closed, drawn.where(is_drawn, corrected))
        # Relative to the larger of the answer and the draws, unless the answer is the draws'.
        unit = torch.where(is_closed, 1.0, self.drawn.where(is_drawn, self.drawn.maximum(L + S)))
        unit = unit.maximum(self.least)
        self.answer = Gap((gap.size / unit).abs(), gap.error / unit)
        means = self.mean.size.hypot(self.mean.error).where(is_closed, (S / unit / self.n).sqrt())
        errors = (t[:, : self.q].amax(1) for t in (means, torch.hypot(*self.answer)))
        kept = self.kept[:, : self.q] & (ways[:, None] != CLOSED)
        return Verdict(ways, self.n, next(errors), next(errors), None, kept if kept.any() else None)
