"""What an estimate of Q is made of: samples, and products of Q with a basis.

Each method yields pieces, as `gradients.Pieces` do. Samples and bases are [B, q, columns].
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from widegauss.propagation.covariance import tangents
from widegauss.propagation.covariance.batching import Goal, Run
from widegauss.propagation.model.draws import Draws
from widegauss.propagation.model.model import Problem

_COLUMNS, _COLUMNS_WITH_A_GRAPH = 64, 8  # for one way up
Piece = tuple[Any, list[Tensor]]


def _in_steps(count: int, step: int) -> Iterator[slice]:
    return (slice(first, first + step) for first in range(0, count, step))


class Sampler(NamedTuple):
    """For the model with no noise on the weights `fixed`."""

    draws_of: Callable[..., Draws]
    plain: Tensor
    fixed: frozenset[str] = frozenset()
    is_real: bool = True  # whether samples come from the model, or else from its closed form

    def _run(
        self, problem: Problem, find: Callable[..., list[Tensor]], count: int, differentiable: bool
    ) -> Iterator[tuple[slice, list[Tensor]]]:
        goal = Goal(find, count, tangents.FEWEST_COLUMNS, has_tangents=True)
        return Run(problem, self.plain, goal, differentiable).parts()

    def products(
        self, with_remainder: bool, problem: Problem, differentiable: bool, basis: Tensor
    ) -> Iterator[Piece]:
        """The closed form's Q, or its linear part, times `basis`."""
        problem, columns = problem.without(self.fixed), basis.shape[2]
        for places in _in_steps(columns, _COLUMNS_WITH_A_GRAPH if differentiable else columns):
            some = basis[..., places]
            find = partial(tangents.products, some, with_remainder, problem.no_changes())
            for rows, product in self._run(problem, find, some.shape[2], differentiable):
                yield (rows, slice(None), places), product

    def samples(
        self, numbers: range, problem: Problem, differentiable: bool, M: Tensor
    ) -> Iterator[Piece]:
        """The outputs less their mean, in the draws with these `numbers`."""
        problem, valid = problem.without(self.fixed), self.plain.isfinite()[..., None]
        draws = self.draws_of(problem, differentiable=differentiable)
        step = 1 if self.is_real else _COLUMNS_WITH_A_GRAPH if differentiable else _COLUMNS
        parts: Iterable[tuple[slice, list[Tensor]]]
        with problem.progress("propagate: draws", len(numbers)) as advance:
            for places in _in_steps(len(numbers), step):
                some = numbers[places]
                if self.is_real:
                    parts = [(slice(None), [(draws.single(some[0]) - M)[..., None]])]
                else:
                    quiet = replace(problem, shows_progress=False)
                    find = partial(tangents.samples, draws, some)
                    parts = self._run(quiet, find, len(some), differentiable)
                for rows, (samples,) in parts:
                    yield (rows, slice(None), places), [samples.where(valid[rows], 0)]
                advance(len(some))

    def sums(
        self,
        function: Callable[..., Tensor],
        numbers: range,
        problem: Problem,
        differentiable: bool,
        M: Tensor,
        *further: Tensor,
    ) -> Iterator[Piece]:
        """A `function` that sums over `samples`, and also takes their rows of `further` tensors."""
        for (rows, *_), (samples,) in self.samples(numbers, problem, differentiable, M):
            yield rows, [function(samples, *(tensor[rows] for tensor in further))]
