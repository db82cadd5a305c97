"""Q of many outputs as a factor and a diagonal, at a cost that is the same for any q.

The check runs on a few mixtures of the outputs, and one way then serves the whole batch. Noise in
the last layer has its closed form. For the noise below it, the closed form gives Nyström's factor,
and samples give the variance that the factor leaves.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.ops.low_rank import LowRank
from widegauss.propagation.call import Call
from widegauss.propagation.check import by_draws as check
from widegauss.propagation.covariance.batching import ClosedForm, Goal
from widegauss.propagation.covariance.gram import Gram
from widegauss.propagation.covariance.last_layer import last_taps
from widegauss.propagation.model.model import Tensors
from widegauss.propagation.nystrom import Nystrom, basis_of, unexplained, with_variances
from widegauss.propagation.sampler import Sampler
from widegauss.propagation.trace.backward import Descent
from widegauss.propagation.trace.graph import NoClosedForm

_COPIES = 16  # of the factor, that a call holds at once
# In bytes of noise. Beyond that, a sample of the closed form may be far cheaper than a real draw,
# since a dense layer's takes a normal for each unit, and not for each weight.
_CHEAP_DRAW = 2**21


class _Mixtures:
    """The view that the check gets. Its rounding is like that of the outputs."""

    def __init__(self, plain: Tensor) -> None:
        self.plain, self.valid = plain, plain.isfinite()
        self.weights = check.mixtures(plain, check.MIXTURES) / math.sqrt(plain.shape[1])
        self.centre = plain.abs().where(self.valid, torch.nan).nanmedian(1, keepdim=True).values

    def __call__(self, outputs: Tensor) -> Tensor:
        return (outputs - self.plain).where(self.valid, 0) @ self.weights + self.centre

    def start(self, rows: slice) -> Tensor:
        return self.weights.T[:, None] * self.valid[rows]


class _LastLayer(NamedTuple):
    """The last taps, whose variances need no samples."""

    taps: int = 0
    names: frozenset[str] = frozenset()  # of their noisy parameters
    is_all: bool = False  # whether there is no other noise
    is_independent: bool = True


def _last_layer(descent: Descent, no_changes: Tensors, most: float) -> tuple[_LastLayer, Tensor]:
    """At `most` so many taps, and their variances.

    Unless they are all, they are those that draws can leave out, by keeping some weights fixed.
    """
    taps, found = descent.graph.taps, last_taps(descent, no_changes) if most else []
    is_all, variance = 0 < len(found) == len(taps), torch.zeros_like(descent.M)
    last = _LastLayer(is_all=is_all)
    for tap in found:
        names = {use.weight.parameter.name for use in taps[tap.number].uses}
        if last.taps == most or not (is_all or (names and names <= no_changes.keys())):
            break
        variance = variance + tap.linear + tap.remainder
        is_independent = last.is_independent and tap.is_independent
        last = _LastLayer(last.taps + 1, last.names | names, is_all, is_independent)
    return last, variance


def _mean_and_variances(no_changes: Tensors, taps: int, descent: Descent) -> list[Tensor]:
    return [descent.M, _last_layer(descent, no_changes, taps)[1]]


def _unexplained_squares(samples: Tensor, factor: Tensor, dual: Tensor) -> Tensor:
    return unexplained(samples, factor, dual).square().sum(2)


def _moments(samples: Tensor, basis: Tensor) -> Tensor:
    """Side by side: the samples' sum, that of their squares, and of their outer products times
    `basis`."""
    sums = samples.sum(2, keepdim=True), samples.square().sum(2, keepdim=True)
    return torch.cat([*sums, samples @ (samples.mT @ basis)], 2)


class Estimate:
    """Samples go on until the variances have about the relative `error`, unless the call has a
    number of pairs. Without `needs_factor`, only the variances count."""

    def __init__(self, call: Call, rank: int, error: float, needs_factor: bool) -> None:
        self.call, self.rank, self.error, self.needs_factor = call, rank, error, needs_factor
        self.view, self.no_changes = _Mixtures(call.plain), call.problem.no_changes()
        self.last_layers: set[_LastLayer] = set()  # as each part of the batch shows it
        self.sampler = Sampler(call.draws_of, call.plain)
        self.gradient_bytes = 0  # of one pass down
        self.samples = 0  # how many gave the variances

    def _first_look(self, changes: Tensors, descent: Descent) -> list[Tensor]:
        """M, the last layer's variances, and for a check the closed form of the mixtures."""
        last, variance = _last_layer(descent, self.no_changes, math.inf)
        self.last_layers.add(last)
        self.gradient_bytes += sum(descent.graph.sizes)
        if self.call.pairs == 0:
            return [descent.M, variance]
        descent.reserve(check.MIXTURES)
        start, changes = self.view.start(descent.rows), descent.cut(changes)
        sums = descent.run(partial(Gram, descent.graph, start, changes, diagonal=True))
        return [descent.M, variance, *sums]

    def _goal(self, changes: Tensors) -> Goal:
        return Goal(partial(self._first_look, changes), check.MIXTURES, check.MIXTURES)

    def answer(self) -> tuple[Tensor, LowRank, check.Verdict]:
        call = self.call
        found = call.closed_form(self._goal) or []
        mixtures = ClosedForm(self.view(found[0]), *found[2:]) if found[2:] else None
        verdict = call.verdict(mixtures, self.view, pairs_answer=False)
        verdict = verdict._replace(ways=torch.full_like(verdict.ways, verdict.worst))
        try:
            if verdict.worst == check.CLOSED:
                return *self._by_closed_form(found[0], found[1], mixtures), verdict
            if verdict.worst == check.CORRECTED:
                return *self._corrected(), verdict
        except NoClosedForm as error:  # the tangents ask more of autograd than the check did
            call.give_up(error)
            verdict = call.verdict(None, self.view, pairs_answer=False)
        return *self._by_draws(), verdict

    def _by_closed_form(
        self, M: Tensor, known: Tensor, mixtures: ClosedForm | None
    ) -> tuple[Tensor, LowRank]:
        call = self.call
        last = self.last_layers.pop() if len(self.last_layers) == 1 else _LastLayer()
        is_diagonal = last.is_independent or not self.needs_factor
        if not last.taps or not (is_diagonal or last.is_all):
            last, known = _LastLayer(), torch.zeros_like(M)
        goal = Goal(partial(_mean_and_variances, self.no_changes, last.taps), 1, 0)
        M, known = call.attached_run(goal, [M, known])
        if (last.is_all and is_diagonal) or not (call.problem.noises or call.problem.dropout):
            factor = M.new_zeros(*M.shape, self.rank * self.needs_factor)
            return M, LowRank(factor, known.clamp(min=torch.finfo(M.dtype).tiny))
        self._check_room()
        fixed = frozenset() if last.is_all else last.names
        drawn = sum(call.problem.means[name].nbytes for name in call.problem.noises.keys() - fixed)
        is_real = (
            mixtures is not None
            and not call.problem.is_linear
            and drawn < max(_CHEAP_DRAW, 20 * self.gradient_bytes)
            and check.draws_can_show(mixtures, self.view(call.plain), call.detached)
        )
        sampler = self.sampler._replace(fixed=fixed, is_real=is_real)
        numbers = range(max(self.rank, call.pairs or 0))
        samples = call.found(
            partial(sampler.samples, numbers), M.new_empty(*M.shape, len(numbers)), M
        )
        basis, mixing = basis_of(samples[..., : self.rank])
        product = call.found(partial(sampler.products, True), basis, basis)
        nystrom = Nystrom(basis, product, samples.square().sum(1).mean(1))
        if not last.is_all:
            known = self._variances(sampler, M, nystrom, samples, mixing, known)
        return M, with_variances(nystrom.factor, known)

    def _pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """M, and as samples the even parts less M and the odd parts, of at least `rank` pairs."""
        self._check_room()
        count = max(self.rank, len(self.call.drawn), 2)
        even, odd = check.even_and_odd(self.call.attached_pairs(count))
        M, valid = even.mean(0), self.view.valid
        even = (even - M).where(valid, 0) * math.sqrt(count / (count - 1))
        return M, even.permute(1, 2, 0), odd.where(valid, 0).permute(1, 2, 0)

    def _corrected(self) -> tuple[Tensor, LowRank]:
        """The closed form gives the linear part, and the even parts give the remainder."""
        M, even, odd = self._pairs()
        size, even = (even.square() + odd.square()).sum(1).mean(1), even / even.shape[2] ** 0.5
        basis, mixing = basis_of((odd if self.call.problem.noises else even)[..., : self.rank])
        product = self.call.found(partial(self.sampler.products, False), basis, basis)
        linear = Nystrom(basis, product, size)
        known = even.square().sum(2)
        in_both = _unexplained_squares(even, linear.factor, linear.dual)
        variance = self._variances(self.sampler, M, linear, odd, mixing, known, in_both)
        whole = Nystrom(basis, product + even @ (even.mT @ basis), size)
        return M, with_variances(whole.factor, variance)

    def _by_draws(self) -> tuple[Tensor, LowRank]:
        """Plain sampling, in which a pair counts as one draw."""
        M, even, odd = self._pairs()
        basis, _ = basis_of((even + odd)[..., : self.rank if self.needs_factor else 1])
        sums = _moments(torch.cat([even + odd, even - odd], 2), basis) / 2
        if further := self._further(even.shape[2], 1.0):
            pieces = partial(self.sampler.sums, _moments, further)
            sums = sums + self.call.found(pieces, sums, M, basis)
        shift, squares, product = (sums / self.samples).tensor_split([1, 2], 2)
        variance = (squares - shift.square())[..., 0]
        whole = Nystrom(basis, product - shift @ (shift.mT @ basis), variance.sum(1))
        return M + shift[..., 0], with_variances(whole.factor, self._nan_kept(variance))

    def _further(self, count: int, share_squared: float) -> range:
        """The numbers of the draws to add to `count`, where they find this share of a variance."""
        wanted = 0 if self.call.pairs else math.ceil(2 * share_squared / self.error**2)
        self.samples = max(count, wanted)
        return range(count, self.samples)

    def _check_room(self) -> None:
        plain = self.call.plain
        what = (
            f"a Q of rank {self.rank} for {len(plain):,} x {plain.shape[1]:,} outputs (pass fewer "
            "examples at a time, or a lower `rank`)"
        )
        checks.fits_in_memory(what, _COPIES * self.rank * plain.nbytes, plain.device)

    def _nan_kept(self, variance: Tensor) -> Tensor:
        return variance.masked_fill(self.call.plain.isnan(), torch.nan)

    def _variances(
        self,
        sampler: Sampler,
        M: Tensor,
        nystrom: Nystrom,
        samples: Tensor,
        mixing: Tensor,
        known: Tensor,
        in_both: Tensor | float = 0.0,
    ) -> Tensor:
        """The `known` variances, the factor's, and what it leaves of `samples` and of further ones.

        `in_both` is a part of `known` that it also leaves of those further ones.
        """
        factor, dual, count = nystrom.factor, nystrom.dual, samples.shape[2]
        left, lost = nystrom.left_out(samples[..., : self.rank], mixing)
        others = _unexplained_squares(samples[..., self.rank :], factor, dual)
        squares, explained = left.square().sum(2) + others, known + factor.square().sum(2)
        total = squares - lost.square().sum(2)
        share = ((squares / count + in_both) / (explained + total / count)).detach()
        share = share.nan_to_num(0, 0, 0).clamp(0, 1)
        worst = (share.square().sum(1) / share.count_nonzero(1).clamp(min=1)).amax()
        if further := self._further(count, float(worst)):
            pieces = partial(sampler.sums, _unexplained_squares, further)
            total = total + self.call.found(pieces, M, M, factor, dual) - len(further) * in_both
        return self._nan_kept(explained + total / self.samples)
