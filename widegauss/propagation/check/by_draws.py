"""Pairs of real draws judge the closed form, and go on until each example's errors are small.

How small depends on what a pair costs. The goal is the error that ordinary outputs reach with a
little work. Heavy tails then get much more work, and what is still uncertain after that is refused.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from widegauss.propagation.check.base import FIRST_PAIRS, Check, View
from widegauss.propagation.check.comparison import Comparison
from widegauss.propagation.check.rounding import error_of_a_pass, size_over_noise
from widegauss.propagation.check.verdict import CLOSED, CORRECTED, DRAWN, Verdict
from widegauss.propagation.check.ways import Ways
from widegauss.propagation.covariance.base import ClosedForm
from widegauss.propagation.covariance.drawn import Drawn

_USUAL_WORK, _MOST_WORK = 2**24, 2**28  # as `Sampler` counts it: about 0.05 s and 1 s on one core
_OUTPUT_WORK = 16  # of comparing one output of a pair
_OVERHEAD_SHARE = 1 / 4  # that counts for the goal: a model is still small if vmap cannot run it
_USUAL_PAIRS = 32, 2**14  # the fewest and the most for the usual work
_GROWTH = 2, 8  # the least and the most by which the pairs are multiplied between two looks
_JUMP_PAIRS = 128  # they miss an event two deviations away once in 400 times
_DRAWN_PAIRS, _DRAWN_WORK = 256, 4  # the fewest that give a whole Q, and in usual works
_COSTLY_PAIRS, _MOST_OUTPUTS = 1024, 2**24  # any model may have so many, if they hold no more
_PREDICTED_ELEMENTS = 2**22  # of noise, that may be kept for the closed form to predict its draws
# Relative errors of a variance. With a standard error of a quarter, it may be a third too small.
_LEAST_GOAL, _MOST_ERROR = 0.03, 1 / 4
_CURVED = 0.3  # an output with more is checked on its own, even in a sketch
_MOST_ROUNDING = 4  # of a pass, over the noise. Beyond that, draws show only rounding.


class Budget:
    """The numbers of pairs that a model's cost allows, and the `goal` for a standard error."""

    def __init__(self, drawn: Drawn, pairs: int | None) -> None:
        outputs, sampler = drawn.model.plain.numel(), drawn.sampler
        arithmetic = 2 * sampler.work + _OUTPUT_WORK * outputs
        work, (fewest, most) = arithmetic + 2 * sampler.overhead, _USUAL_PAIRS
        self.usual = min(max(_USUAL_WORK // work, fewest), most)
        self.drawn = min(max(_DRAWN_WORK * self.usual, _DRAWN_PAIRS), most)
        costly = min(_COSTLY_PAIRS, _MOST_OUTPUTS // outputs)
        self.most = max(_MOST_WORK // work, costly, self.drawn)
        goal = 2 * math.sqrt((arithmetic + _OVERHEAD_SHARE * sampler.overhead) / _USUAL_WORK)
        self.goal = min(max(min(goal, 2 / math.sqrt(pairs or 1)), _LEAST_GOAL), _MOST_ERROR)


class DrawCheck(Check):
    """It takes so many `pairs`, or if that is None as many as are needed."""

    def __init__(self, view: View, pairs: int | None) -> None:
        super().__init__(view)
        self.pairs, self.may_jump, model = pairs, True, view.model
        elements = sum(model.means[name].numel() for name in model.noises)
        are_few = _USUAL_PAIRS[0] * elements <= _PREDICTED_ELEMENTS
        self.predicted_draws = min(_USUAL_PAIRS[0] if are_few else FIRST_PAIRS, pairs or 2**31)

    def judge(self, closed: ClosedForm, drawn: Drawn) -> Verdict:
        view, claim, budget = self.view, self.view.claim(closed), Budget(drawn, self.pairs)
        self.may_jump = closed.may_jump
        if not self.may_jump or self.pairs:  # a few pairs can settle a nearly linear model
            first = self._compared(view.project, claim, drawn, self.pairs or FIRST_PAIRS)
            ways = Ways(first, budget.goal / 2, CLOSED, view.is_sketch, has_many=False)
            stands = (ways.of_examples == CLOSED).all() and ways.over(budget.goal) <= 1
            if stands and first.is_nearly_linear():
                return ways.verdict()
        verdict = self._settled(view.project, claim, drawn, max(budget.goal / 2, view.error))
        if view.is_sketch and not verdict.needs_closed_form:
            return self._settled(torch.clone, None, drawn)
        return verdict

    def without_closed_form(self, obstacle: str, drawn: Drawn) -> Verdict:
        if error_of_a_pass(self.model) * size_over_noise(self.model) > _MOST_ROUNDING:
            raise ValueError(
                "this model has no closed form, and its noise is too small for draws to show "
                "beside rounding: use float64, or larger deviations"
            )
        self.may_jump = True
        return self._settled(torch.clone, None, drawn)._replace(obstacle=obstacle)

    def confirm(self, M: Tensor, variance: Tensor, verdict: Verdict, drawn: Drawn) -> Verdict:
        """A fault in a few outputs does not show in their mixtures with all the others."""
        plain, pairs = self.model.plain, drawn.pairs(0)
        # An output that mostly stays still, as a ReLU may, has its variance from rare events.
        remainder = variance * ((pairs == plain).sum((0, 1)) > len(pairs))
        claim = ClosedForm.of_variances(M, variance - remainder, remainder)
        each = self._compared(torch.clone, claim, drawn, 0)
        if not self.may_jump and each.curvature.amax() < _CURVED:
            return verdict
        allowed = each.z * self.view.error
        second = self._settled(torch.clone, claim, drawn, allowed)
        if (second.ways != CLOSED).any():
            return self._settled(torch.clone, None, drawn)
        return second._replace(ways=verdict.ways)

    def _settled(
        self,
        project: Callable[[Tensor], Tensor],
        claim: ClosedForm | None,
        drawn: Drawn,
        allowed: float = 0.0,
    ) -> Verdict:
        budget, is_sketch = Budget(drawn, self.pairs), self.view.is_sketch
        least_way = CORRECTED if self.view.remainder_is_guessed else CLOSED
        n = self.pairs or max(budget.usual, _JUMP_PAIRS * self.may_jump)
        while True:
            comparison = self._compared(project, claim, drawn, n)
            n = comparison.n
            has_many = not is_sketch and (bool(self.pairs) or n >= budget.drawn)
            ways = Ways(comparison, allowed, least_way, is_sketch, has_many)
            verdict = ways.verdict()
            drawn.may_jump = (verdict.ways != CLOSED) & self.may_jump
            is_drawn = bool((verdict.ways == DRAWN).any())
            if self.pairs or (is_sketch and is_drawn and claim is not None):
                return verdict
            excess = ways.over(budget.goal, allowed)
            has_failed = is_drawn or drawn.may_jump.any()  # a sketch then takes its own draws
            needs_many = ways.kept.any() or (has_failed and not is_sketch)
            if n >= budget.most or (excess <= 1 and (n >= budget.drawn or not needs_many)):
                break
            needed = math.ceil(n * min(max(excess**2, _GROWTH[0]), _GROWTH[1]))
            if n < budget.drawn:  # from there on, the draws can replace a doubtful linear part
                n = budget.drawn if needs_many else min(needed, budget.drawn)
            else:
                n = min(needed, budget.most)
        if ways.over(_MOST_ERROR) > 1:
            raise ValueError(
                f"after {n:,} pairs of draws, a variance is still uncertain by a third or more, "
                "since rare events give most of it: lower the noise, or pass a number such as "
                f"draws={n} with report=True, for that many pairs and the errors that they leave"
            )
        return verdict

    def _compared(
        self, project: Callable[[Tensor], Tensor], claim: ClosedForm | None, drawn: Drawn, n: int
    ) -> Comparison:
        pairs, plain = drawn.pairs(n), self.model.plain
        if not (pairs.isfinite() | ~plain.isfinite()).all():
            raise ValueError(
                "the outputs are finite without noise, but NaN or infinite in some draws, so they "
                "have no moments: lower the noise, or pass draws=0 for the closed form alone"
            )
        return Comparison(self.model, project(plain), claim, project(pairs))
