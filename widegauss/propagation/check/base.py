"""What a check takes, and what it has to do."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from widegauss.propagation.check.verdict import DRAWN, Verdict
from widegauss.propagation.covariance.base import ClosedForm
from widegauss.propagation.covariance.drawn import Drawn
from widegauss.propagation.covariance.traced import Traced
from widegauss.propagation.model.model import Model

FIRST_PAIRS = 4  # the fewest draws whose outputs the closed form predicts, for a check
MIXTURES = 8  # sums of outputs that stand for what a check cannot compare one by one


def mixtures(plain: Tensor, count: int) -> Tensor:
    """[q, count]: weights for sums of the outputs."""
    steps = torch.arange(plain.shape[1] * count, device=plain.device).to(plain.dtype)
    return steps.square().cos().view(plain.shape[1], count)  # they are spread out, and never repeat


class View(ABC):
    """What a check compares: a projection of the model's outputs, and its closed form."""

    remainder_is_guessed = False  # then it stands only if it is too small to matter
    is_sketch = False  # then one way serves all the examples, and other draws give the answer
    error = 0.0  # the relative one that those leave in the variances

    def __init__(self, model: Model) -> None:
        self.model = model

    def project(self, outputs: Tensor) -> Tensor:
        """From outputs [..., B, q]."""
        return outputs

    @abstractmethod
    def closed_form(self, traced: Traced) -> ClosedForm:
        """Its covariances are those of the projection."""

    def claim(self, closed: ClosedForm) -> ClosedForm:
        """`closed`, with its mean projected too, and with no gradients."""
        mean, linear, remainder = (
            t.detach() for t in (closed.mean, closed.linear, closed.remainder)
        )
        return replace(closed, mean=self.project(mean), linear=linear, remainder=remainder)


class Check(ABC):
    predicted_draws = 0  # along how many draws it needs the closed form's `responses`

    def __init__(self, view: View) -> None:
        self.view, self.model = view, view.model

    @abstractmethod
    def judge(self, closed: ClosedForm, drawn: Drawn) -> Verdict: ...

    @abstractmethod
    def without_closed_form(self, obstacle: str, drawn: Drawn) -> Verdict:
        """Leaves the answer to the draws, or refuses."""

    def confirm(self, M: Tensor, variance: Tensor, verdict: Verdict, drawn: Drawn) -> Verdict:
        """The verdict once a sketch has given each output's moments, [B, q]."""
        return verdict


class NoCheck(Check):
    def judge(self, closed: ClosedForm, drawn: Drawn) -> Verdict:
        return Verdict.unchecked(closed.mean)

    def without_closed_form(self, obstacle: str, drawn: Drawn) -> Verdict:
        if not self.model.can_vary:  # then any draw is exact
            return Verdict.unchecked(self.model.plain, DRAWN)._replace(obstacle=obstacle)
        raise ValueError(
            f'draws is 0, but there is no closed form, since {obstacle}: pass draws="auto"'
        )
