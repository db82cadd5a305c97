"""Q of many outputs as a factor and a diagonal, at a cost that is the same for any q.

The check runs on a few mixtures of the outputs. Noise in the last layer has its closed form. For
the noise below it, products with the closed form give Nyström's factor, and samples give the
variance that the factor leaves. Samples and factors are [B, q, columns].
"""

import math

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.ops.low_rank import LowRank
from widegauss.propagation.check import rounding
from widegauss.propagation.check.base import MIXTURES, mixtures
from widegauss.propagation.check.verdict import Verdict
from widegauss.propagation.covariance.base import Covariance
from widegauss.propagation.covariance.drawn import Drawn
from widegauss.propagation.covariance.traced import Sketch, Traced
from widegauss.propagation.forms import Answer, Form
from widegauss.propagation.model.model import Model
from widegauss.propagation.nystrom import Nystrom, basis_of, unexplained_squares, with_variances

_COPIES = 16  # of the factor, that a call holds at once
# A sample of the closed form takes a normal for each unit of a dense layer, and a real draw one for
# each weight. So real draws serve only up to these many bytes of noise, or times a backward pass's.
_CHEAP_DRAW_BYTES, _CHEAP_DRAW_PASSES = 2**21, 20
_MOST_ROUNDING = 0.22  # of a deviation, which adds 5% to a variance
_WORST_ERRORS = 2  # any one variance may have this multiple of the error that they have on average


def _moments(samples: Tensor, basis: Tensor) -> Tensor:
    """Side by side: the samples' sum, that of their squares, and of their outer products times
    `basis`."""
    sums = samples.sum(2, keepdim=True), samples.square().sum(2, keepdim=True)
    return torch.cat([*sums, samples @ (samples.mT @ basis)], 2)


class Estimate(Form):
    """A `LowRank`, or without `needs_factor` only its variances. It takes `least_samples`, and then
    more until the variances have about the relative `error`."""

    is_sketch = True

    def __init__(
        self, model: Model, rank: int, needs_factor: bool, least_samples: int, error: float
    ) -> None:
        super().__init__(model)
        self.rank, self.needs_factor = rank, needs_factor
        self.least_samples, self.error = least_samples, error
        plain, self.valid = model.plain, model.plain.isfinite()
        self.weights = mixtures(plain, MIXTURES) / math.sqrt(plain.shape[1])
        self.centre = rounding.typical(plain)

    def project(self, outputs: Tensor) -> Tensor:
        """About `centre`, the mixtures are rounded as the outputs are."""
        return (outputs - self.model.plain).where(self.valid, 0) @ self.weights + self.centre

    def closed_form(self, traced: Traced) -> Sketch:
        return traced.sketch(self.weights, self.needs_factor)

    def from_closed_form(self, closed: Sketch, traced: Traced, verdict: Verdict) -> Answer:
        last, M, known = closed.last_layer, closed.mean, closed.last_variance
        is_diagonal = last.is_all and (last.is_independent or not self.needs_factor)
        if is_diagonal or not (self.model.noises or self.model.function.dropout):
            factor = M.new_zeros(*M.shape, self.rank * self.needs_factor)
            return self._answer(M, LowRank(factor, known.clamp(min=torch.finfo(M.dtype).tiny)), 0)
        self._check_room()
        rest = traced if last.is_all else Traced(self.model.without(last.names))
        noise_bytes = sum(rest.model.means[name].nbytes for name in rest.model.noises)
        draws_are_real = (
            verdict.pairs > 0
            and not self.model.is_linear
            and noise_bytes < max(_CHEAP_DRAW_BYTES, _CHEAP_DRAW_PASSES * closed.gradient_bytes)
            and self._draws_show_the_noise(closed)
        )
        sampled: Covariance = Drawn(rest.model) if draws_are_real else rest
        samples = sampled.sample(range(self.least_samples), M)
        basis, mixing = basis_of(samples[..., : self.rank])
        nystrom = Nystrom(basis, rest.matmul(basis), samples.square().sum(1).mean(1))
        if last.is_all:
            return self._answer(M, with_variances(nystrom.factor, known), 0)
        variance, count = self._variances(sampled, M, nystrom, samples, mixing, known)
        return self._answer(M, with_variances(nystrom.factor, variance), count)

    def _draws_show_the_noise(self, closed: Sketch) -> bool:
        """They do not if it is near rounding, or for a ReLU that is off, and seldom comes on."""
        deviations = (closed.linear + closed.remainder).detach().sqrt()
        rounded = rounding.of_outputs(self.model, self.centre, deviations)
        is_faint = rounded.norm(dim=1) > _MOST_ROUNDING * deviations.norm(dim=1)
        return not (is_faint.any() or ((self.model.plain == 0) & (closed.mean != 0)).any())

    def corrected(self, closed: Sketch, traced: Traced, drawn: Drawn, verdict: Verdict) -> Answer:
        """The closed form gives the linear part, and the even parts give the remainder."""
        M, even, odd = self._even_and_odd(drawn)
        size, even = (even.square() + odd.square()).sum(1).mean(1), even / even.shape[2] ** 0.5
        basis, mixing = basis_of((odd if self.model.noises else even)[..., : self.rank])
        product = traced.matmul(basis, with_remainder=False)
        linear = Nystrom(basis, product, size)
        known = even.square().sum(2)
        in_both = unexplained_squares(even, linear.factor, linear.dual)
        variance, count = self._variances(drawn, M, linear, odd, mixing, known, in_both)
        whole = Nystrom(basis, product + even @ (even.mT @ basis), size)
        return self._answer(M, with_variances(whole.factor, variance), count)

    def from_draws(self, drawn: Drawn) -> Answer:
        """Plain sampling, in which a pair counts as one draw."""
        M, even, odd = self._even_and_odd(drawn)
        basis, _ = basis_of((even + odd)[..., : self.rank if self.needs_factor else 1])
        sums = _moments(torch.cat([even + odd, even - odd], 2), basis) / 2
        further = self._further(even.shape[2], 1.0)
        if further:
            sums = sums + drawn.sum_over_samples(_moments, further, sums, M, basis)
        shift, squares, product = (sums / further.stop).tensor_split([1, 2], 2)
        variance = (squares - shift.square())[..., 0]
        whole = Nystrom(basis, product - shift @ (shift.mT @ basis), variance.sum(1))
        Q = with_variances(whole.factor, variance.masked_fill(self.model.plain.isnan(), torch.nan))
        return self._answer(M + shift[..., 0], Q, further.stop)

    def _answer(self, M: Tensor, Q: LowRank, samples: int) -> Answer:
        shape = self.model.shape
        Q = LowRank(Q.factor.reshape(*shape, Q.factor.shape[2]), Q.diagonal.reshape(shape))
        return Answer(M, Q if self.needs_factor else Q.variance, samples)

    def _even_and_odd(self, drawn: Drawn) -> tuple[Tensor, Tensor, Tensor]:
        self._check_room()
        M, even, odd = drawn.even_and_odd(least_pairs=self.rank)
        valid, n = self.valid[..., None], even.shape[2]
        return M, even.where(valid, 0) * math.sqrt(n / (n - 1)), odd.where(valid, 0)

    def _further(self, count: int, fraction_squared: float) -> range:
        """The numbers of the draws to add to `count`, if they find this fraction of a variance.

        The mean square of n normals has the relative variance 2 / n.
        """
        return range(count, max(count, round(2 * fraction_squared / self.error**2)))

    def _check_room(self) -> None:
        plain = self.model.plain
        what = (
            f"a Q of rank {self.rank} for {len(plain):,} x {plain.shape[1]:,} outputs (pass fewer "
            "examples at a time, or a lower `rank`)"
        )
        checks.fits_in_memory(what, _COPIES * self.rank * plain.nbytes, plain.device)

    def _variances(
        self,
        sampled: Covariance,
        M: Tensor,
        nystrom: Nystrom,
        samples: Tensor,
        mixing: Tensor,
        known: Tensor,
        in_both: Tensor | float = 0.0,
    ) -> tuple[Tensor, int]:
        """The `known` variances, the factor's, and what it leaves of `samples` and of further ones;
        and how many samples that took. `in_both` is a part of `known` that it also leaves of those.
        """
        factor, dual, count = nystrom.factor, nystrom.dual, samples.shape[2]
        left, lost = nystrom.left_out(samples[..., : self.rank], mixing)
        others = unexplained_squares(samples[..., self.rank :], factor, dual)
        squares, explained = left.square().sum(2) + others, known + factor.square().sum(2)
        total = squares - lost.square().sum(2)
        fraction = ((squares / count + in_both) / (explained + total / count)).detach()
        fraction = fraction.nan_to_num(0, 0, 0).clamp(0, 1)
        worst = (fraction.square().sum(1) / fraction.count_nonzero(1).clamp(min=1)).amax()
        further = self._further(count, float(worst.maximum((fraction.amax() / _WORST_ERRORS) ** 2)))
        if further:
            more = sampled.sum_over_samples(unexplained_squares, further, total, M, factor, dual)
            total = total + more - len(further) * in_both
        variance = explained + total / further.stop
        return variance.masked_fill(self.model.plain.isnan(), torch.nan), further.stop
