"""What the arguments call for: a form of Q, and a check."""

import math
from dataclasses import dataclass
from typing import Self

from widegauss._utils import checks
from widegauss.propagation.check.base import Check, NoCheck
from widegauss.propagation.check.by_differences import DifferenceCheck
from widegauss.propagation.check.by_draws import DrawCheck
from widegauss.propagation.estimate import Estimate
from widegauss.propagation.forms import Blocks, Diagonal, Factored, Form, Joint
from widegauss.propagation.model.model import Model

# The relative error that draws may leave in the variances of an estimate.
_LOW_RANK_ERROR, _DIAGONAL_ERROR = 0.045, 0.025
# With more outputs than this, that error takes fewer passes than the closed form of each variance.
_MOST_EXACT_VARIANCES = 1024


def check_options(covariance: str, method: str, joint: bool, rank: int, draws: int | str) -> None:
    checks.choice("covariance", covariance, ("full", "diagonal", "low_rank"))
    if not isinstance(joint, bool):
        raise TypeError(f"joint is {joint!r}, but must be a bool")
    if joint and covariance != "full":
        raise ValueError(f'joint is True, so covariance must be "full", but it is {covariance!r}')
    if isinstance(draws, str):
        checks.choice("draws", draws, ["auto"])
    elif checks.size("draws", draws, "draws", least=0) == 1:
        raise ValueError('draws is 1, but must be "auto", 0, or at least 2 pairs')
    checks.size("rank", rank, "classes")
    checks.choice("method", method, ("moments", "linear"))


def _form(model: Model, covariance: str, joint: bool, rank: int, draws: int | str) -> Form:
    if joint:
        return Joint(model)
    if covariance == "full":
        if len(model.shape) != 2:
            raise ValueError(
                f"the outputs are a tensor of shape {tuple(model.shape)}, but a full Q needs "
                "[examples, q]: pass `outputs`, a function from the model's result to that, or "
                'covariance="diagonal" or "low_rank"'
            )
        return Blocks(model)
    is_low_rank = covariance == "low_rank"
    q = model.plain.shape[1] if model.plain.numel() else 0
    if q <= 2 * rank:  # an estimate takes a pass each way for each column, so would save none
        return Factored(model, rank) if is_low_rank else Diagonal(model)
    if not is_low_rank and (q <= _MOST_EXACT_VARIANCES or draws != "auto"):
        return Diagonal(model)
    if draws in ("auto", 0):
        error = _LOW_RANK_ERROR if is_low_rank else _DIAGONAL_ERROR
        return Estimate(model, rank, is_low_rank, least_samples=rank, error=error)
    samples = max(rank, int(draws))  # the mean square of so many normals has this error
    return Estimate(model, rank, is_low_rank, least_samples=samples, error=math.sqrt(2 / samples))


def _check(form: Form, draws: int | str) -> Check:
    if form.model.is_linear and form.model.can_vary:
        return DifferenceCheck(form, is_asked_for=draws != 0, may_be_skipped=draws == "auto")
    if draws == 0:
        return NoCheck(form)
    return DrawCheck(form, None if draws == "auto" else int(draws))


@dataclass(frozen=True)
class Plan:
    form: Form
    check: Check

    @classmethod
    def of(cls, model: Model, covariance: str, joint: bool, rank: int, draws: int | str) -> Self:
        """For options that `check_options` has passed."""
        draws = draws if model.can_vary else 0
        form = _form(model, covariance, joint, int(rank), draws)
        is_exact = model.is_linear and bool(model.layer_inputs) and draws == "auto"
        return cls(form, _check(form, 0 if is_exact else draws))
