"""The public function: the closed form, then the draws that check it, then the answer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.precision import no_autocast
from widegauss.ops.arguments import is_diagonal
from widegauss.propagation import check
from widegauss.propagation.draws import Draws, checked_seed, plain_outputs
from widegauss.propagation.gradients import with_gradients
from widegauss.propagation.graph import NoClosedForm
from widegauss.propagation.problem import InputStd, Outputs, Problem, Tensors, WeightStd
from widegauss.propagation.report import combined, report_of
from widegauss.propagation.run import ClosedForm, Run


def _checked_draws(draws: int | str) -> int | None:
    """None for "auto"."""
    if isinstance(draws, str):
        checks.choice("draws", draws, ["auto"])
        return None
    if checks.size("draws", draws, "draws", least=0) == 1:
        raise ValueError('draws is 1, but must be "auto", 0, or at least 2 pairs')
    return int(draws)


class _Call:
    """One call of `propagate`. `pairs` is None where the check decides how many to draw."""

    def __init__(self, problem: Problem, diagonal: bool, pairs: int | None, seed: int) -> None:
        self.problem, self.diagonal = problem, diagonal
        self.detached = problem.with_tensors([tensor.detach() for tensor in problem.tensors])
        plain, is_random = plain_outputs(self.detached)
        self.plain, self.holds_a_gradient = plain.detach(), plain.requires_grad
        self.draws = Draws(self.detached, seed, is_random)
        self.pairs = pairs if (problem.stds or is_random) and plain.numel() else 0
        self.changes: Tensors = {}
        if self.pairs != 0:
            count = min(self.pairs or check.FIRST_PAIRS, check.FIRST_PAIRS)
            first = [self.draws.changes(number) for number in range(count)]
            self.changes = {n: torch.stack([each.pop(n) for each in first]) for n in problem.stds}
        self.may_jump = False
        self.obstacle: str | None = None

    def _run(self, problem: Problem, differentiable: bool) -> Run:
        return Run(problem, self.plain, self.changes, self.diagonal, differentiable)

    def _closed_form(self) -> ClosedForm | None:
        try:
            if self.draws.is_random and not self.problem.dropout:
                raise NoClosedForm("the model draws random numbers")
            run = self._run(self.detached, differentiable=False)
            closed = ClosedForm(*(tensor.detach() for tensor in run.whole()))
        except NoClosedForm as error:
            if self.pairs == 0:
                raise ValueError(
                    f'draws is 0, but there is no closed form, since {error}: pass draws="auto"'
                ) from error
            self.obstacle = str(error)
            return None
        self.may_jump = run.may_jump
        return closed

    def _draw(self, numbers: range) -> Tensor:
        return torch.stack([pair.detach() for pair in self.draws.pairs(numbers, self.changes)])

    def _closed_form_with_gradients(self, closed: ClosedForm) -> ClosedForm:
        if self.holds_a_gradient:  # of a tensor that `outputs` holds, say, so the graph must stay
            return self._run(self._attached(), differentiable=True).whole()

        def pieces(problem: Problem) -> Iterator[tuple[slice, tuple[Tensor, ...]]]:
            for rows, part in self._run(problem, differentiable=True).parts():
                yield rows, part[:3]
                del part

        M, linear, remainder = with_gradients(self.problem, pieces, *closed[:3])
        return ClosedForm(M, linear, remainder, closed.responses)

    def _pairs_with_gradients(self, pairs: Tensor) -> Tensor:
        seed, is_random, numbers = self.draws.seed, self.draws.is_random, range(len(pairs))

        def again(problem: Problem) -> Iterator[Tensor]:
            return Draws(problem, seed, is_random, differentiable=True).pairs(numbers)

        def pieces(problem: Problem) -> Iterator[tuple[int, list[Tensor]]]:
            return enumerate([pair] for pair in again(problem))

        if self.holds_a_gradient:
            return torch.stack(list(again(self._attached())))
        return with_gradients(self.problem, pieces, pairs)[0]

    def _attached(self) -> Problem:
        return self.problem.with_tensors(self.problem.tensors)

    def answer(self, differentiable: bool) -> tuple[Tensor, Tensor, check.Verdict]:
        closed = self._closed_form()
        verdict = check.judge(
            closed, self._draw, self.pairs, self.may_jump, self.plain, self.detached
        )
        pairs = verdict.pairs if verdict.worst != check.CLOSED else None
        closed = closed if verdict.best != check.DRAWN else None
        # The results' graph must not keep the draws alive. Empty ones still mark Q's linear part.
        self.changes = {
            name: each.new_empty(0, *each.shape[1:]) for name, each in self.changes.items()
        }
        del self.detached
        if differentiable and closed is not None:
            closed = self._closed_form_with_gradients(closed)
        if differentiable and pairs is not None:
            pairs = self._pairs_with_gradients(pairs)
        del self.draws
        return *combined(closed, pairs, verdict.ways, self.diagonal), verdict


def propagate(
    model: nn.Module,
    x: Any,
    weight_std: WeightStd = None,
    input_std: InputStd = None,
    dropout: bool = False,
    outputs: Outputs = None,
    covariance: str = "full",
    *,
    draws: int | str = "auto",
    seed: int | None = 0,
    report: bool = False,
) -> tuple[Any, ...]:
    """The mean and covariance of a model's outputs, under independent Gaussian noise.

    It runs the model's own `forward` for a closed form, which averages each activation over its
    input's noise. Pairs of real draws then check that, and correct or replace it where it is off.
    So this is an approximation, and no certificate rests on it.

    Args:
        model: a module, usually in evaluation mode. Only copies of it run.
        x: a tensor, an object that holds tensors, a tuple of arguments or a dictionary of keywords.
        weight_std: the deviation of the parameters about their values. One number for all, or a
            dictionary from names in `model.named_parameters()` to numbers, or to tensors that
            broadcast to them. A parameter that is not named has no noise.
        input_std: a number, or a tensor that broadcasts to `x`. If `x` has several floating-point
            tensors, tuples or dictionaries of those, nested like `x`, with None or no entry for an
            exact one. An object's attributes go by their names.
        dropout: whether the model's dropout counts as noise, in evaluation mode too.
        outputs: a function from the model's result to a tensor [B, q]. By default that is the
            result itself, its `logits`, or its first item. The time is linear in q.
        covariance: "full" or "diagonal".
        draws: "auto" takes 4 to 256 pairs, as the check needs. A number takes that many, and 0
            gives the closed form, unchecked.
        seed: fixes the draws. None takes fresh ones, by a seed from torch's global generator.
        report: whether to return a `propagation.Report` as well.

    Returns:
        M [B, q], and Q [B, q, q] or its diagonal [B, q], in float32 for a 16-bit model. Both are
        differentiable, once, in the input, the parameters and the deviations.
    """
    diagonal, pairs = is_diagonal(covariance), _checked_draws(draws)
    differentiable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        problem = Problem.checked(model, x, weight_std, input_std, dropout, outputs)
        with no_autocast(problem.tensors[0]):
            call = _Call(problem, diagonal, pairs, checked_seed(seed))
            M, Q, verdict = call.answer(differentiable)
    return (M, Q, report_of(verdict, call.obstacle)) if report else (M, Q)
