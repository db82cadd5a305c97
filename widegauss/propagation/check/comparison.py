"""The gaps between the closed form and some pairs of draws, with their standard errors.

Each output is in units of its own deviation. Tensors are [B, outputs], or have the draws first.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.propagation.check import rounding
from widegauss.propagation.check.base import MIXTURES, mixtures
from widegauss.propagation.covariance.base import ClosedForm, variances
from widegauss.propagation.covariance.drawn import even_and_odd
from widegauss.propagation.model.model import Model

_LEAST_UNIT = 20  # roundings, so that a difference which rounding explains passes every test
_FALSE_ALARMS = 0.01  # a bound on the chance that draws refute an exact closed form
_TAIL_REMAINDER = 100  # times the linear part: such an output would blur any sum that it is in
_ODD_SHARE = 0.5  # of the even parts' variance, that later odd parts may have beyond J eps
# A remainder under this fraction of the variance cannot matter, unless it moves M by so many
# deviations. A mean over one example is noisier than that over the batch, so may be this multiple.
_NEARLY_LINEAR, _SHIFT, _IN_ONE_EXAMPLE = 0.03, 0.06, 6


class Gap(NamedTuple):
    """What the draws find beyond a claim, and its standard error."""

    size: Tensor
    error: Tensor

    def where(self, condition: Tensor, other: "Gap") -> "Gap":
        return Gap(self.size.where(condition, other.size), self.error.where(condition, other.error))


class _Columns(NamedTuple):
    """For the outputs, and perhaps for some sums of them."""

    even: Tensor
    odd: Tensor
    claimed: Tensor  # M less the plain outputs, and then J eps for the first draws
    linear: Tensor
    remainder: Tensor
    least_unit: Tensor


def _with_mixtures(own: _Columns, claim: ClosedForm) -> _Columns:
    """The variances of sums test the correlations."""
    has_only_a_remainder = (own.linear == 0) & (own.even[0] != 0)  # as under dropout
    is_in_a_tail = (own.remainder > _TAIL_REMAINDER * own.linear) & ~has_only_a_remainder
    units = (own.linear + own.remainder).sqrt().maximum(own.least_unit)
    scales = units.reciprocal().nan_to_num(0, 0) * ~is_in_a_tail
    weights = scales[..., None] * mixtures(units, MIXTURES)
    sums = [torch.einsum("nbq,bqm->nbm", t, weights) for t in (own.even, own.odd, own.claimed)]
    for Q in claim.linear, claim.remainder:
        sums.append((Q.nan_to_num(0, 0, 0) @ weights * weights).sum(1).clamp(min=0))
    sums.append((own.least_unit[..., None] * weights).norm(dim=1))
    return _Columns(*(torch.cat(both, -1) for both in zip(own, sums, strict=True)))


def _relative_error(squares: Tensor) -> Tensor:
    """That of their mean, which is at least a Gaussian's. If all are zero, it is 1."""
    n, ratios = len(squares), squares / squares.mean(0)
    return (((ratios.square_().mean(0) - 1).clamp(min=2)) / n).sqrt().nan_to_num(1)


def critical_value(tests: int, n: int) -> float:
    """The standard errors that no exact claim reaches, widened as Student's t for few pairs."""
    square = 2 * math.log(tests / _FALSE_ALARMS)
    return math.sqrt(square) * (1 + square / (4 * n))


class Comparison:
    """For `pairs` [n, 2, B, q] about the plain outputs `centre`, and a `claim` if there is one.

    Attributes:
        linear, remainder: the claim's two parts of each variance.
        drawn, spread: the draws' variance, and the even parts' share of it.
        drawn_error: the relative standard error of `drawn`.
        shift: the draws' mean less the plain outputs.
        mean, odd, even, total: the gaps in M, in the two parts, and in their sum.
        miss: the mean square by which the first odd parts miss J eps.
        excess: in standard errors, how far the whole batch's remainder is above the claim.
        least: the variance under which rounding may explain a gap.
    """

    def __init__(
        self, model: Model, centre: Tensor, claim: ClosedForm | None, pairs: Tensor
    ) -> None:
        self.n, self.q, zero = len(pairs), centre.shape[1], torch.zeros_like(centre)
        self.has_no_claim = torch.full_like(zero[:, 0], claim is None, dtype=torch.bool)
        claim = claim or ClosedForm.of_variances(centre, zero, zero)
        parts = variances(claim.linear), variances(claim.remainder)
        self.has_no_claim |= (centre.isfinite() & ~sum(parts, claim.mean).isfinite()).any(1)
        valid = centre.isfinite() & ~self.has_no_claim[:, None]
        claimed = torch.cat([(claim.mean - centre)[None], claim.responses.movedim(2, 0)])
        claimed, linear, remainder = (t.where(valid, 0) for t in (claimed, *parts))
        least = _LEAST_UNIT * rounding.of_outputs(model, centre, linear.sqrt())
        columns = _Columns(*even_and_odd(pairs, centre), claimed, linear, remainder, least)
        has_correlations = claim.linear.dim() == 3 and self.q > 1
        self._measure(_with_mixtures(columns, claim) if has_correlations else columns)

    def _measure(self, columns: _Columns) -> None:
        (even, odd, claimed, L, R, least), n = columns, self.n
        self.z, tiny = critical_value(L.numel(), n), torch.finfo(L.dtype).tiny
        shift, least = even.mean(0), least.clamp(min=tiny**0.5)
        spreads, odds = (even - shift).square_().mul_(n / (n - 1)), odd.square()
        totals = spreads + odds
        unit = totals.mean(0).maximum(L + R).sqrt().maximum(least)
        S, odd_part, L, R = (t / unit / unit for t in (spreads.mean(0), odds.mean(0), L, R))
        self.linear, self.remainder, self.drawn, self.spread = L, R, S + odd_part, S
        self.shift, self.least = shift / unit, (least / unit).square().clamp(min=tiny)
        self.drawn_error, spread_error = _relative_error(totals), _relative_error(spreads)
        self.mean = Gap((shift - claimed[0]) / unit, (S.maximum(R) / n).sqrt())
        self.odd = Gap(odd_part - L, _relative_error(odds) * odd_part.maximum(L))
        self.even = Gap(S - R, spread_error * S)
        self.total = Gap(self.drawn - L - R, self.drawn_error * self.drawn.maximum(L + R))
        self.miss, self.excess = torch.zeros_like(S), S.new_zeros(())
        if k := min(n, len(claimed) - 1):  # or else the claim's variances come whole
            each = (spreads / unit / unit).mean((1, 2)) - R.mean()
            self.excess = each.mean() * math.sqrt(n) / each.std()
            self._control(odd[:k] / unit, claimed[1 : k + 1] / unit, spread_error * S.maximum(R))

    def _control(self, odd: Tensor, known: Tensor, even_error: Tensor) -> None:
        """Uses J eps as a control variate, unless later draws show what these have missed."""
        n, k, L = self.n, len(odd), self.linear
        self.miss = (odd - known).square().mean(0)
        miss = self.miss + _ODD_SHARE * self.spread * (n > k)
        gap = (odd.square() - known.square()).mean(0)
        error = ((4 * miss * (self.drawn - self.spread).maximum(L) + 2 * miss.square()) / k).sqrt()
        agrees = (gap - self.odd.size).abs() <= self.z * L * math.sqrt(2 / n)
        is_better = (error < self.odd.error) & (agrees | (n == k))
        self.odd = Gap(gap, error).where(is_better, self.odd)
        self.total = Gap(gap + self.even.size, error.hypot(even_error)).where(is_better, self.total)

    @property
    def curvature(self) -> Tensor:
        """The fraction of each variance that is not linear, by the draws or by the claim."""
        about_M = self.spread * (1 - 1 / self.n) + self.mean.size.square()
        return (about_M + self.miss).maximum(self.remainder)

    def is_nearly_linear(self) -> bool:
        """Whether, in each example, neither the remainder nor an error of M can matter."""
        moved = (self.mean.size.square() - self.spread / self.n).mean(1)  # less its sampling error
        off = torch.stack([self.curvature.mean(1) / _NEARLY_LINEAR, moved / _SHIFT**2])
        return bool((off.mean(1).amax() < 1) & (off.amax() < _IN_ONE_EXAMPLE))
