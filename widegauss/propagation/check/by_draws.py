"""Pairs of real draws judge the closed form, and go on until they can correct or replace it."""

import math

import torch
from torch import Tensor

from widegauss.propagation.check.base import FIRST_PAIRS, Check, View
from widegauss.propagation.check.comparison import Claims, Comparison
from widegauss.propagation.check.rounding import error_of_a_pass, size_over_noise
from widegauss.propagation.check.verdict import CLOSED, CORRECTED, DRAWN, Verdict
from widegauss.propagation.covariance.base import ClosedForm
from widegauss.propagation.covariance.drawn import Drawn

STAGES = (FIRST_PAIRS, 32, 128, 256)  # the pairs at which draws="auto" looks
_ENOUGH_FOR = {32: 0.25, 128: 0.5}  # the largest remainder, of a variance, that so many find well
_ENOUGH_TO_CONFIRM = 128  # a closed form that so many pairs do not contradict stands
_MOST_ROUNDING = 4  # of a pass, over the noise. Beyond that, draws show only rounding.


class DrawCheck(Check):
    """It looks after each of the `stages`, which are rising numbers of pairs."""

    def __init__(self, view: View, stages: tuple[int, ...]) -> None:
        super().__init__(view)
        self.stages, self.predicted_draws = stages, min(stages[0], FIRST_PAIRS)
        # These can refute the closed form. A first look at a few pairs can only accept it.
        self.full_stages = (*(n for n in stages[:-1] if n > FIRST_PAIRS), stages[-1])

    def judge(self, closed: ClosedForm, drawn: Drawn) -> Verdict:
        claims, is_sketch = Claims(self.view, closed), self.view.is_sketch
        for n in self.full_stages if closed.may_jump else self.stages:  # a jump may be rare
            pairs = self._pairs(drawn, n)
            comparison = Comparison(claims, pairs)
            if comparison.is_nearly_linear():
                ways = torch.full((len(claims.centre),), CLOSED, device=pairs.device)
                break
            if n not in self.full_stages:
                continue
            ways = comparison.ways()
            if self.view.remainder_is_guessed:
                ways = ways.clamp(min=CORRECTED)
            worst = int(ways.amax())
            if is_sketch:
                ways = torch.full_like(ways, worst)
            if self._is_settled(worst, n, comparison):
                break
        return Verdict.of(ways, pairs, claims.closed)

    def _is_settled(self, worst: int, n: int, comparison: Comparison) -> bool:
        if worst == DRAWN:
            return self.view.is_sketch  # or else these pairs are the answer, and more are better
        if worst == CLOSED and n >= _ENOUGH_TO_CONFIRM:
            return True
        return bool(comparison.remainder_fraction() <= _ENOUGH_FOR.get(n, math.inf))

    def without_closed_form(self, obstacle: str, drawn: Drawn) -> Verdict:
        if error_of_a_pass(self.model) * size_over_noise(self.model) > _MOST_ROUNDING:
            raise ValueError(
                "this model has no closed form, and its noise is too small for draws to show "
                "beside rounding: use float64, or larger deviations"
            )
        pairs = self._pairs(drawn, self.full_stages[0 if self.view.is_sketch else -1])
        ways = torch.full((pairs.shape[2],), DRAWN, device=pairs.device)
        return Verdict.of(ways, pairs, None)._replace(obstacle=obstacle)

    def _pairs(self, drawn: Drawn, count: int) -> Tensor:
        pairs, plain = self.view.project(drawn.pairs(count)), self.view.project(self.model.plain)
        if not (pairs.isfinite() | ~plain.isfinite()).all():
            raise ValueError(
                "the outputs are finite without noise, but NaN or infinite in some draws, so they "
                "have no moments: lower the noise, or pass draws=0 for the closed form alone"
            )
        return pairs
