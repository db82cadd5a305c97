"""The closed form beside some pairs of draws, and the tests of the one against the other."""

import torch
from torch import Tensor

from widegauss.propagation.check.base import MIXTURES, View, mixtures
from widegauss.propagation.check.rounding import error_of_a_pass, output_sizes, size_over_noise
from widegauss.propagation.check.significance import contradicted
from widegauss.propagation.check.verdict import CLOSED, CORRECTED, DRAWN
from widegauss.propagation.covariance.base import ClosedForm, variances
from widegauss.propagation.covariance.drawn import even_and_odd

# Errors that the draws let stand: of M in deviations, and of a variance as a fraction of it.
_MEAN_ERROR, _VARIANCE_ERROR = 0.05, 0.05
_NEARLY_LINEAR = 0.03  # a remainder under this fraction of the variance cannot matter
_SHIFT = 0.1  # unless it moves M by this many deviations
# The multiples of those two that pass in a mean over fewer entries, which is noisier.
_IN_ONE_ROW_OR_COLUMN, _IN_ONE_ENTRY = 4, 16
# An odd part may miss J eps by a multiple of the curvature, and a fraction of the variance. Single
# draws have long tails, so it takes two of them, and they may miss by more than the mean may.
_DRAW_CURVATURES, _DRAW_MISS = 30, 0.02
_MEAN_CURVATURES, _MEAN_MISS = 6, 0.01
_ODD_REMAINDER = 0.1  # a correction leaves out what the odd parts hold beyond J eps, up to this
_FEWEST_EVENTS = 5  # a variance that comes from rare events is not refuted by draws that met fewer
_IMPOSSIBLE_RATIO = 1e4  # by Markov's inequality, luck exceeds a variance so far once in as many


class Claims:
    """What the closed form says of each output, and of some mixtures of them, as [B, outputs]."""

    def __init__(self, view: View, closed: ClosedForm) -> None:
        self.closed = closed = view.claim(closed)
        self.centre = plain = view.project(view.model.plain)
        self.valid = plain.isfinite()
        is_finite = (
            closed.mean + variances(closed.linear) + variances(closed.remainder)
        ).isfinite()
        self.is_broken = (self.valid & ~is_finite).any(1)
        self.valid &= ~self.is_broken[:, None]
        has_covariances = closed.linear.dim() == 3 and plain.shape[1] > 1
        self.mixtures = mixtures(plain, MIXTURES if has_covariances else 0)
        self.shift = self._extended(closed.mean - plain)
        self.responses = self._extended(closed.responses.movedim(2, 0))
        self.linear, self.remainder = map(self._variances, (closed.linear, closed.remainder))
        self.variance = self.linear + self.remainder
        sizes = output_sizes(plain).where(self.valid, 0)
        scale = torch.cat([sizes, sizes @ self.mixtures.abs()], 1)
        scale = scale + self.linear.sqrt() * size_over_noise(view.model)
        self.rounding = (error_of_a_pass(view.model) * scale).square()

    def _extended(self, outputs: Tensor) -> Tensor:
        outputs = outputs.where(self.valid, 0)
        return torch.cat([outputs, outputs @ self.mixtures], -1)

    def _variances(self, Q: Tensor) -> Tensor:
        if Q.dim() == 2:
            return Q.where(self.valid, 0)
        Q = Q.where(self.valid[:, None] & self.valid[..., None], 0)
        mixed = (Q @ self.mixtures * self.mixtures).sum(1).clamp(min=0)
        return torch.cat([variances(Q), mixed], 1)

    def observed(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """The even parts less M, and the odd parts."""
        even, odd = even_and_odd(pairs - self.centre)
        return self._extended(even) - self.shift, self._extended(odd)

    def stand_out_from_rounding(self) -> bool:
        """Whether real draws can show the noise."""
        return not (self.rounding.sum(1) > _VARIANCE_ERROR * self.variance.sum(1)).any()


class Comparison:
    """The claims beside the draws, with each output in units of its deviation."""

    def __init__(self, claims: Claims, pairs: Tensor) -> None:
        n, (even, odd) = len(pairs), claims.observed(pairs)
        spread = (even - even.mean(0)).square() * n / (n - 1)
        drawn = odd.square().mean(0) + spread.mean(0)
        # With this floor, a difference that rounding explains passes every test.
        unit = claims.variance.maximum(drawn).maximum(claims.rounding / _MEAN_ERROR**2)
        unit = unit.clamp(min=torch.finfo(unit.dtype).tiny)
        self.even, self.spread, self.odd = even / unit.sqrt(), spread / unit, odd.square() / unit
        self.linear, self.remainder = claims.linear / unit, claims.remainder / unit
        misses = (odd[: len(claims.responses)] - claims.responses).square() / unit
        self.miss = misses.mean(0)
        self.needs_draws = claims.is_broken | self._has_wrong_jacobian(misses)
        # For each output. Under 1, the closed form cannot be far off.
        curved = (self.even.square().mean(0) + self.miss).maximum(self.remainder)
        self.nonlinearity = (curved / _NEARLY_LINEAR).maximum((self.even.mean(0) / _SHIFT).square())

    def _has_wrong_jacobian(self, misses: Tensor) -> Tensor:
        """[B]: whether odd parts miss J eps by far more than the model's curvature explains."""
        curvature = self.remainder.maximum(self.spread.mean(0))
        twice = misses.topk(2, 0).values[1] > _DRAW_CURVATURES * curvature + _DRAW_MISS
        overall = self.miss.mean() > _MEAN_CURVATURES * curvature.mean() + _MEAN_MISS
        return twice.any(1) | overall

    def is_nearly_linear(self) -> Tensor:
        """Whether the remainder is small by both accounts, and J and M are right."""
        off = self.nonlinearity
        worst = off.mean(0).amax().maximum(off.mean(1).amax())
        is_small = (off.mean() < 1) & (worst < _IN_ONE_ROW_OR_COLUMN) & (off.amax() < _IN_ONE_ENTRY)
        return is_small & ~self.needs_draws.any()

    def remainder_fraction(self) -> Tensor:
        return (self.spread.mean(0) + self.miss).mean()

    def ways(self) -> Tensor:
        total, variance = self.odd + self.spread, self.linear + self.remainder
        events = total.sum(0).square() / total.square().sum(0)
        seen = (events > _FEWEST_EVENTS) | (self.linear >= self.remainder)
        seen |= total.mean(0) > variance

        def differs(samples: Tensor, claim: Tensor, above: bool = False) -> Tensor:
            gaps, noise = (samples - claim) * seen, 2 * claim.square() * seen
            return contradicted(gaps, noise, _VARIANCE_ERROR, above)

        wrong = (
            contradicted(self.even * seen, self.remainder * seen, _MEAN_ERROR)
            | differs(total, variance)
            | differs(self.spread, self.remainder, above=True)
            | (total.mean(0) > _IMPOSSIBLE_RATIO * variance + _VARIANCE_ERROR).any(1)
        )
        wrong &= self.nonlinearity.amax(1) >= 1
        is_odd_wrong = differs(self.odd, self.linear) | (self.miss.mean() > _ODD_REMAINDER)
        drawn = self.needs_draws | (wrong & is_odd_wrong)
        return torch.where(drawn, DRAWN, torch.where(wrong, CORRECTED, CLOSED))
