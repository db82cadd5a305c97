"""Q of many outputs as a factor and a diagonal, at a cost that is the same for any q.

The check runs on a few mixtures of the outputs. Noise in the last layer has its closed form. For
the noise below it, the closed form gives Nyström's factor, and draws give the variance that the
factor leaves.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss.ops.low_rank import LowRank
from widegauss.propagation import check, tangents
from widegauss.propagation.backward import Descent, fits_on
from widegauss.propagation.call import Call
from widegauss.propagation.draws import Draws
from widegauss.propagation.gram import Gram
from widegauss.propagation.graph import NoClosedForm
from widegauss.propagation.last_layer import last_taps
from widegauss.propagation.nystrom import Nystrom, basis_of, unexplained, with_variances
from widegauss.propagation.problem import Problem, Tensors
from widegauss.propagation.run import ClosedForm, Goal, Run

_COPIES = 16  # of the factor, that a call holds at once
_SAMPLES_AT_ONCE, _WITH_A_GRAPH = 64, 8  # of the closed form, for one way up
Piece = tuple[Any, list[Tensor]]


class _Mixtures:
    """The view that the check gets. Its rounding is like that of the outputs."""

    def __init__(self, plain: Tensor) -> None:
        self.plain, self.valid = plain, plain.isfinite()
        self.weights = check.mixtures(plain, check.MIXTURES) / math.sqrt(plain.shape[1])
        sizes = plain.abs().where(self.valid, torch.nan)
        self.centre = sizes.nanmedian(1, keepdim=True).values

    def __call__(self, outputs: Tensor) -> Tensor:
        return (outputs - self.plain).where(self.valid, 0) @ self.weights + self.centre

    def start(self, rows: slice) -> Tensor:
        return self.weights.T[:, None] * self.valid[rows]


class _LastLayer(NamedTuple):
    """The last taps, whose variances need no draws."""

    taps: int = 0
    names: frozenset[str] = frozenset()  # of their noisy parameters
    is_all: bool = False  # whether there is no other noise
    is_independent: bool = True


def _last_layer(descent: Descent, changes: Tensors, most: float) -> tuple[_LastLayer, Tensor]:
    """At `most` so many taps, and their variances.

    Unless they are all, they are the ones that draws can leave out, by keeping some weights fixed.
    """
    taps, found = descent.graph.taps, last_taps(descent, changes)
    is_all, variance = 0 < len(found) == len(taps), torch.zeros_like(descent.M)
    last = _LastLayer(is_all=is_all)
    for tap in found:
        names = {use.weight.parameter.name for use in taps[tap.number].uses}
        if last.taps == most or not (is_all or (names and names <= changes.keys())):
            break
        variance = variance + tap.linear + tap.remainder
        is_independent = last.is_independent and tap.is_independent
        last = _LastLayer(last.taps + 1, last.names | names, is_all, is_independent)
    return last, variance


def _mean_and_last_layer(descent: Descent, changes: Tensors, taps: int) -> list[Tensor]:
    return [descent.M, _last_layer(descent, changes, taps)[1]] if taps else [descent.M]


class _Sampler(NamedTuple):
    """Samples [B, q, n] of the outputs less their mean, with no noise on the weights `fixed`."""

    draws_of: Callable[..., Draws]
    plain: Tensor
    fixed: frozenset[str]
    are_real: bool  # or else they are the closed form's

    def _chunks(
        self, numbers: range, problem: Problem, differentiable: bool, M: Tensor
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Some rows, some places among the `numbers`, and the samples there."""
        problem, valid = problem.without(self.fixed), self.plain.isfinite()[..., None]
        draws = self.draws_of(problem, differentiable=differentiable)
        parts: Iterable[tuple[slice, list[Tensor]]]
        step = 1 if self.are_real else _WITH_A_GRAPH if differentiable else _SAMPLES_AT_ONCE
        with problem.progress("propagate: draws", len(numbers)) as advance:
            for first in range(0, len(numbers), step):
                places = slice(first, first + step)
                if self.are_real:
                    parts = [(slice(None), [(draws.single(numbers[first]) - M)[..., None]])]
                else:
                    find = partial(tangents.samples, draws, numbers[places])
                    goal = Goal(find, len(numbers[places]), tangents.FEWEST_COLUMNS)
                    quiet = replace(problem, shows_progress=False)
                    parts = Run(quiet, self.plain, goal, differentiable).parts()
                for rows, (samples,) in parts:
                    yield rows, places, samples.where(valid[rows], 0)
                advance(len(numbers[places]))

    def each(self, numbers: range, *arguments: Any) -> Iterator[Piece]:
        for rows, places, samples in self._chunks(numbers, *arguments):
            yield (rows, slice(None), places), [samples]

    def sum_of_unexplained(
        self, numbers: range, problem: Problem, differentiable: bool, M: Tensor, *nystrom: Tensor
    ) -> Iterator[Piece]:
        """The squares of what a factor leaves. `nystrom` has that factor and its dual."""
        for rows, _, samples in self._chunks(numbers, problem, differentiable, M):
            yield rows, [unexplained(samples, *(t[rows] for t in nystrom)).square().sum(2)]


def _products(
    sampler: _Sampler, with_remainder: bool, problem: Problem, differentiable: bool, basis: Tensor
) -> Iterator[Piece]:
    problem, columns = problem.without(sampler.fixed), basis.shape[2]
    step = _WITH_A_GRAPH if differentiable else columns
    for first in range(0, columns, step):
        places = slice(first, first + step)
        find = partial(tangents.products, basis[..., places], with_remainder, problem.no_changes())
        goal = Goal(find, basis[..., places].shape[2], tangents.FEWEST_COLUMNS)
        for rows, product in Run(problem, sampler.plain, goal, differentiable).parts():
            yield (rows, slice(None), places), product


class Estimate:
    """Draws go on until the variances have about the relative `error`, unless the call has a
    number of pairs. Without `needs_factor`, only the variances count."""

    def __init__(self, call: Call, rank: int, error: float, needs_factor: bool) -> None:
        self.call, self.rank, self.error, self.needs_factor = call, rank, error, needs_factor
        self.view, self.last_layers = _Mixtures(call.plain), set[_LastLayer]()
        self.samples = 0  # how many gave the variances

    def _first_look(self, descent: Descent, changes: Tensors) -> list[Tensor]:
        """M, the last layer's variances, and any closed form of the mixtures."""
        changes = descent.cut(changes)
        last, variance = _last_layer(descent, self.call.problem.no_changes(), math.inf)
        self.last_layers.add(last)
        if self.call.pairs == 0:
            return [descent.M, variance]
        descent.reserve(check.MIXTURES)
        gram = partial(Gram, descent.graph, self.view.start(descent.rows), changes, diagonal=True)
        return [descent.M, variance, *descent.run(gram)]

    def _goal(self, changes: Tensors) -> Goal:
        return Goal(partial(self._first_look, changes=changes), check.MIXTURES, check.MIXTURES)

    def answer(self) -> tuple[Tensor, LowRank, check.Verdict]:
        call = self.call
        found = call.closed_form(self._goal)
        closed = ClosedForm(self.view(found[0]), *found[2:]) if found and found[2:] else None
        verdict = call.verdict(closed, self.view)
        try:
            if found and verdict.worst == check.CLOSED:
                return *self._by_closed_form(found[0], found[1], closed), verdict
            return *self._by_pairs(verdict.worst), verdict._replace(ways=_all(verdict.ways))
        except NoClosedForm as error:  # the tangents need more of autograd than the check did
            call.give_up(error)
            verdict = call.verdict(None, self.view)
            return *self._by_pairs(check.DRAWN), verdict

    def _by_closed_form(
        self, M: Tensor, known: Tensor, mixtures: ClosedForm | None
    ) -> tuple[Tensor, LowRank]:
        call = self.call
        last = next(iter(self.last_layers)) if len(self.last_layers) == 1 else _LastLayer()
        is_diagonal = last.is_independent or not self.needs_factor
        last = last if is_diagonal or last.is_all else _LastLayer()
        find = partial(_mean_and_last_layer, changes=call.problem.no_changes(), taps=last.taps)
        M, known = call.attached_run(
            Goal(find, 1, 0), [M, known if last.taps else torch.zeros_like(M)]
        )
        if (last.is_all and is_diagonal) or not (call.problem.noises or call.problem.dropout):
            return M, with_variances(M.new_zeros(*M.shape, self.rank * self.needs_factor), known)
        are_real = not call.problem.is_linear and mixtures is not None
        if mixtures is not None and are_real:
            are_real = check.draws_can_show(mixtures, self.view(call.plain), call.detached)
        fixed = frozenset() if last.is_all else last.names
        sampler = _Sampler(call.draws_of, call.plain, fixed, are_real)
        numbers = range(max(self.rank, len(call.drawn)))
        self._check_room(len(numbers))
        like = M.new_empty(*M.shape, len(numbers))
        samples = call.found(partial(sampler.each, numbers), like, M)
        basis, mixing = basis_of(samples[..., : self.rank])
        product = call.found(partial(_products, sampler, True), basis, basis)
        nystrom = Nystrom(basis, product, samples.square().sum(1).mean(1))
        if last.is_all:
            return M, with_variances(nystrom.factor, known)
        variance = self._variances(sampler, M, nystrom, samples, mixing, known, None)
        return M, with_variances(nystrom.factor, variance)

    def _by_pairs(self, way: int) -> tuple[Tensor, LowRank]:
        """The even parts give the remainder. The odd parts are samples of the linear part."""
        call, count = self.call, max(self.rank, len(self.call.drawn))
        self._check_room(count)
        even, odd = check.even_and_odd(call.attached_pairs(count))
        M, valid = even.mean(0), self.view.valid
        even, odd = (t.where(valid, 0).permute(1, 2, 0) for t in (even - M, odd))
        even, size = even / math.sqrt(count - 1), (even.square() + odd.square()).sum(1).mean(1)
        sampler = _Sampler(call.draws_of, call.plain, frozenset(), are_real=True)
        basis, mixing = basis_of((odd if call.problem.noises else even)[..., : self.rank])
        if way == check.CORRECTED:
            product = linear = call.found(partial(_products, sampler, False), basis, basis)
        else:
            product, linear = odd @ (odd.mT @ basis) / count, torch.zeros_like(basis)
        nystrom = Nystrom(basis, linear, size)
        variance = self._variances(sampler, M, nystrom, odd, mixing, even.square().sum(2), even)
        whole = Nystrom(basis, product + even @ (even.mT @ basis), size)
        return M, with_variances(whole.factor, variance)

    def _variances(
        self,
        sampler: _Sampler,
        M: Tensor,
        nystrom: Nystrom,
        samples: Tensor,
        mixing: Tensor,
        known: Tensor,
        even: Tensor | None,
    ) -> Tensor:
        """The `known` variances, the factor's, and those that it leaves of `samples` and of any
        further ones. Those also hold a remainder of the covariance `even @ even.mT`."""
        factor, dual, count = nystrom.factor, nystrom.dual, samples.shape[2]
        left, lost = nystrom.left_out(samples[..., : self.rank], mixing)
        others = unexplained(samples[..., self.rank :], factor, dual)
        squares = left.square().sum(2) + others.square().sum(2)
        explained, total = known + factor.square().sum(2), squares - lost.square().sum(2)
        twice = 0.0 if even is None else unexplained(even, factor, dual).square().sum(2)
        self.samples = count
        if not self.call.pairs:
            share = ((squares / count + twice) / (explained + total / count)).detach()
            worst = share.nan_to_num(0, 0, 0).clamp(0, 1).square().mean(1).amax()
            self.samples = max(count, math.ceil(2 * float(worst) / self.error**2))
        if further := range(count, self.samples):
            pieces = partial(sampler.sum_of_unexplained, further)
            total = total + self.call.found(pieces, M, M, factor, dual) - len(further) * twice
        return (explained + total / self.samples).masked_fill(self.call.plain.isnan(), torch.nan)

    def _check_room(self, samples: int) -> None:
        plain = self.call.plain
        what = (
            f"a Q of rank {self.rank} for {len(plain):,} x {plain.shape[1]:,} outputs (pass fewer "
            "examples at a time, or a lower `rank`)"
        )
        fits_on(plain.device, what, (_COPIES * self.rank + 2 * samples) * plain.nbytes)


def _all(ways: Tensor) -> Tensor:
    """One way serves the whole batch."""
    return ways.amax().expand_as(ways)
