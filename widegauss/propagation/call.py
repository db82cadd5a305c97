"""One call of `propagate`: the closed form, the draws that check it, and their gradients."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.propagation.check import by_draws as check
from widegauss.propagation.check.by_differences import checked_by_differences
from widegauss.propagation.covariance.batching import ClosedForm, Goal, Run
from widegauss.propagation.covariance.gradients import Pieces, summed, with_gradients
from widegauss.propagation.model.draws import Draws, plain_outputs
from widegauss.propagation.model.model import Problem, Tensors, flat
from widegauss.propagation.trace.graph import NoClosedForm

View = Callable[[Tensor], Tensor]  # from outputs [..., B, q] to what the check compares


class Call:
    """`pairs` is None where the check decides how many to draw."""

    def __init__(self, problem: Problem, pairs: int | None, seed: int, with_graph: bool) -> None:
        self.problem, self.detached = problem, problem.detached()
        plain, is_random = plain_outputs(self.detached)
        self.shape, self.plain = plain.shape, flat(plain.detach())
        self.with_graph, self.holds_a_gradient = with_graph, plain.requires_grad
        self.draws_of = partial(Draws, seed=seed, is_random=is_random)
        self.draws = self.draws_of(self.detached)
        self.pairs = pairs if (problem.noises or is_random) and plain.numel() else 0
        self.changes: Tensors = {}  # those of the first pairs
        self.drawn: list[Tensor] = []  # each pair so far
        self.may_jump = False
        self.obstacle: str | None = None

    def give_up(self, error: NoClosedForm) -> None:
        """Leaves the answer to the draws, if they may give it."""
        if self.problem.is_linear:
            raise ValueError(
                f'method is "linear", but the model cannot be linearised, since {error}: '
                'pass method="moments"'
            ) from error
        if self.pairs == 0:
            raise ValueError(
                f'draws is 0, but there is no closed form, since {error}: pass draws="auto"'
            ) from error
        self.obstacle = str(error)

    def closed_form(self, goal: Callable[[Tensors], Goal]) -> list[Tensor] | None:
        """`goal` takes the changes of the first pairs. The result is None if there is none."""
        count = check.FIRST_PAIRS if self.pairs is None or self.problem.is_linear else self.pairs
        self.changes = self.draws.stacked(range(min(count, check.FIRST_PAIRS) * (self.pairs != 0)))
        try:
            if self.draws.is_random and not self.problem.dropout:
                raise NoClosedForm("the model draws random numbers")
            run = Run(self.detached, self.plain, goal(self.changes), differentiable=False)
            found = run.whole()
        except NoClosedForm as error:
            self.give_up(error)
            return None
        self.may_jump = run.may_jump
        if self.problem.is_linear and run.is_direct and not self.may_jump and self.pairs is None:
            self.pairs = 0  # autograd had no part in it, so there is nothing to check
        if self.problem.is_linear and self.may_jump and self.pairs == 0:
            self.pairs = None  # autograd may be wrong here, so it is checked even unasked
            return self.closed_form(goal)
        return found

    def draw_pairs(self, numbers: range) -> Tensor:
        """[len(numbers), 2, B, q]"""
        missing = range(len(self.drawn), numbers.stop)
        with self.problem.progress("propagate: pairs of draws", len(missing)) as advance:
            for pair in self.draws.pairs(missing, self.changes):
                self.drawn.append(pair.detach())
                advance(1)
        return torch.stack(self.drawn[numbers.start : numbers.stop])

    def verdict(self, closed: ClosedForm | None, view: View, **policy: bool) -> check.Verdict:
        """On a closed form of the `view` of the outputs. See `check.Policy`."""
        plain, problem = view(self.plain), self.detached
        if closed is not None and problem.is_linear and self.pairs != 0:
            arguments = self.draws, self.changes, self.plain, view, self.may_jump
            return checked_by_differences(closed, *arguments)

        def draw(numbers: range) -> Tensor:
            self.check_room(numbers.stop)
            return view(self.draw_pairs(numbers))

        return check.judge(
            closed, draw, check.Policy(self.pairs, self.may_jump, **policy), plain, problem
        )

    def check_room(self, pairs: int) -> None:
        what = f"{pairs:,} pairs of {self.plain.numel():,} outputs (pass fewer examples)"
        checks.fits_in_memory(what, 12 * pairs * self.plain.nbytes, self.plain.device)

    def attached(self, pieces: Pieces, results: Sequence[Tensor], *further: Tensor) -> list[Tensor]:
        """`results`, with gradients if they are wanted. `pieces` finds them again.

        The graph keeps `pieces`, which therefore should not refer to the call or its draws.
        """
        if not self.with_graph:
            return list(results)
        if self.holds_a_gradient:  # of a tensor that `outputs` holds, say, so the graph must stay
            problem = self.problem.with_tensors(self.problem.tensors)
            return summed(pieces(problem, True, *further), *results)
        return with_gradients(self.problem, self.plain, pieces, results, *further)

    def found(self, pieces: Pieces, like: Tensor, *further: Tensor) -> Tensor:
        """The sum of `pieces`, `attached`."""
        total = summed(pieces(self.detached, False, *(t.detach() for t in further)), like)[0]
        return self.attached(pieces, [total.detach()], *further)[0]

    def attached_run(self, goal: Goal, results: Sequence[Tensor]) -> list[Tensor]:
        """For the first `results` of a run."""
        return self.attached(partial(_parts, self.plain, goal), results)

    def attached_pairs(self, count: int) -> Tensor:
        pieces = partial(_pairs, self.draws_of, count)
        return self.attached(pieces, [self.draw_pairs(range(count))])[0]


def _parts(
    plain: Tensor, goal: Goal, problem: Problem, differentiable: bool
) -> Iterator[tuple[slice, list[Tensor]]]:
    return Run(problem, plain, goal, differentiable).parts()


def _pairs(
    draws_of: Callable[..., Draws], count: int, problem: Problem, differentiable: bool
) -> Iterator[tuple[int, list[Tensor]]]:
    pairs = draws_of(problem, differentiable=differentiable).pairs(range(count))
    with problem.progress("propagate: gradients of draws", count) as advance:
        for number, pair in enumerate(pairs):
            yield number, [pair]
            advance(1)
