"""Carries out a plan: the closed form, its check, and the answer that the verdict calls for."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from widegauss.propagation.check.verdict import CLOSED, WAY_NAMES, Verdict
from widegauss.propagation.covariance.drawn import Drawn
from widegauss.propagation.covariance.traced import Traced
from widegauss.propagation.forms import Answer
from widegauss.propagation.model.model import flat
from widegauss.propagation.plan import Plan
from widegauss.propagation.trace.graph import NoClosedForm


def answer(plan: Plan) -> tuple[Answer, Verdict]:
    form, check, model = plan.form, plan.check, plan.form.model
    directions = model.noise(range(check.predicted_draws)) if check.predicted_draws else {}
    traced, drawn, obstacle = Traced(model, directions), Drawn(model, directions), None
    try:
        closed = form.closed_form(traced)
        verdict = check.judge(closed, drawn)
        if verdict.needs_closed_form:
            if (verdict.ways == CLOSED).all():
                found = form.from_closed_form(closed, traced, verdict)
            else:
                found = form.corrected(closed, traced, drawn, verdict)
            if form.is_sketch:
                variance = found.Q if isinstance(found.Q, Tensor) else found.Q.variance
                verdict = check.confirm(found.M.detach(), flat(variance.detach()), verdict, drawn)
            if verdict.needs_closed_form:
                return found, verdict
    except NoClosedForm as error:  # an estimate asks more of autograd, so may meet this late
        obstacle = str(error)
    if obstacle is not None:  # by now the error has let go of the trace
        verdict = check.without_closed_form(obstacle, drawn)
    return form.from_draws(drawn), verdict


@dataclass(frozen=True)
class Report:
    """How `propagate` came to its answer.

    Attributes:
        ways: for each example, "closed form", "corrected" or "draws".
        pairs: how many pairs of draws were made.
        mean_error: [B], the estimated error of M in each example's worst output, in its deviations.
        variance_error: [B], the estimated relative error of each example's worst variance.
        obstacle: why the model has no closed form, or None if it has one.
        samples: how many draws estimated the variances of many outputs, or else 0.

    Without draws, both errors are NaN.
    """

    ways: tuple[str, ...]
    pairs: int
    mean_error: Tensor
    variance_error: Tensor
    obstacle: str | None
    samples: int = 0

    @classmethod
    def of(cls, verdict: Verdict, rows: int, samples: int) -> Self:
        """A joint verdict holds for each of the `rows`."""
        ways = tuple(WAY_NAMES[way] for way in verdict.ways.expand(rows).tolist())
        errors = verdict.mean_error.expand(rows), verdict.variance_error.expand(rows)
        return cls(ways, verdict.pairs, *errors, verdict.obstacle, samples)
