"""Finite differences check that autograd's Jacobian is the derivative of the model's `forward`.

One step in the model's own precision clears most outputs. The rest may have met rounding or a kink,
so they are tried again in float64, where a step can be small enough to tell.
"""

import math

import torch
from torch import Tensor

from widegauss.propagation.check import rounding
from widegauss.propagation.check.base import FIRST_PAIRS, Check, View, mixtures
from widegauss.propagation.check.verdict import Verdict
from widegauss.propagation.covariance.base import ClosedForm, variances
from widegauss.propagation.covariance.drawn import Drawn
from widegauss.propagation.covariance.traced import Traced
from widegauss.propagation.model.model import Model, Tensors
from widegauss.propagation.model.modes import GaussianDropout
from widegauss.propagation.model.sampler import one_draw

# Of an output's deviation: the miss that is let stand, and the most that rounding may add to that.
_ALLOWED, _MOST_ROUNDING = 0.01, 0.02
_OTHER_STEPS = (16, 1 / 16, 256)  # multiples of the first, for a model that cannot run in float64
# In float64, relative to the noisy tensors: how far along a draw the slope is taken, which leaves
# ties behind, and the step there. A kink inside one step is not inside the next.
_PLACES_AND_STEPS = ((1e-3, 1e-8), (2e-3, 1e-9), (1e-5, 1e-7))
_LEAST_SLOPE = 1e-100  # its inverse square is still finite


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean(0).sqrt()


def _outputs(model: Model, directions: Tensors, number: int, scale: Tensor | float) -> Tensor:
    is_wide = model.in_float64  # only there are the masks a part of the check
    mode = GaussianDropout(scale if is_wide else 0.0) if is_wide or model.is_random else None
    return model.perturbed(model.generators(number), one_draw(directions, number), scale, mode)


def _slopes(model: Model, directions: Tensors, place: float, step: float) -> Tensor:
    """[draws, B, q]"""
    ends = [
        [_outputs(model, directions, number, place + sign * step).detach() for sign in (1, -1)]
        for number in range(FIRST_PAIRS)
    ]
    return torch.stack([plus - minus for plus, minus in ends]) / (2 * step)


def _agrees_in_float64(model: Model, doubted: Tensor, size: float) -> bool:
    """One backward pass takes all `doubted` outputs at once, each in units of its own slope."""
    rows = doubted.any(1).nonzero()[:, 0].tolist()
    if len(rows) < len(doubted) and model.stands_alone(rows):
        model, doubted = model.part(rows), doubted[rows]
    wide = [t.double() if t.is_floating_point() else t for t in model.tensors]
    model = model.with_tensors(wide, in_float64=True)
    directions = model.noise(range(FIRST_PAIRS))
    signs = mixtures(doubted.double().view(1, -1), 1).sign().view(doubted.shape)

    def agrees(place: float, step: float) -> bool:
        slopes = _slopes(model, directions, place, step).where(doubted, 0)
        for number, slope in enumerate(slopes):
            scale = slopes.new_tensor(place, requires_grad=True)
            outputs = _outputs(model, directions, number, scale)
            error = rounding.ROUNDINGS * torch.finfo(slope.dtype).eps
            rounded = error * rounding.output_sizes(outputs.detach()) / step
            unit = _root_mean_square(slopes).maximum(rounded / _ALLOWED).clamp(min=_LEAST_SLOPE)
            weights = signs * doubted / unit
            if outputs.requires_grad:
                outputs.backward(weights, inputs=[scale])
            found = 0.0 if scale.grad is None else scale.grad
            if not (found - (weights * slope).sum()).abs() <= _ALLOWED + (weights * rounded).norm():
                return False
        return True

    return any(agrees(size * place, size * step) for place, step in _PLACES_AND_STEPS)


class DifferenceCheck(Check):
    """For the linearised model. If it `may_be_skipped`, it is where autograd had no part."""

    def __init__(self, view: View, is_asked_for: bool, may_be_skipped: bool) -> None:
        super().__init__(view)
        self.is_asked_for, self.may_be_skipped = is_asked_for, may_be_skipped
        self.predicted_draws = FIRST_PAIRS if is_asked_for else 0

    def judge(self, closed: ClosedForm, drawn: Drawn) -> Verdict:
        if self.is_asked_for:
            if self.may_be_skipped and closed.is_direct and not closed.may_jump:
                return Verdict.unchecked(closed.mean)
            return self._compared(closed, drawn.directions)
        if not closed.may_jump:
            return Verdict.unchecked(closed.mean)
        directions = self.model.noise(range(FIRST_PAIRS))  # autograd may be wrong: check unasked
        return self._compared(self.view.closed_form(Traced(self.model, directions)), directions)

    def without_closed_form(self, obstacle: str, drawn: Drawn) -> Verdict:
        raise ValueError(
            f'method is "linear", but the model cannot be linearised, since {obstacle}: '
            'pass method="moments"'
        )

    def _compared(self, closed: ClosedForm, directions: Tensors) -> Verdict:
        model, project, claim = self.model, self.view.project, self.view.claim(closed)
        plain, seen, predicted = model.plain, project(model.plain), claim.responses.movedim(2, 0)
        size = float(rounding.size_over_noise(model)) or 1.0
        error = rounding.error_of_a_pass(model)

        def misses(multiple: float) -> tuple[Tensor, Tensor]:
            """Which outputs a step contradicts, and its slopes."""
            step = multiple * math.sqrt(error) * size
            slopes = (project(plain + step * _slopes(model, directions, 0, step)) - seen) / step
            unit = variances(claim.linear).sqrt().maximum(_root_mean_square(slopes))
            rounded = (error * rounding.output_sizes(seen) / step).minimum(_MOST_ROUNDING * unit)
            fits = _root_mean_square(slopes - predicted) <= _ALLOWED * unit + rounded
            return seen.isfinite() & ~fits, slopes

        missed, slopes = misses(1)
        is_mixed = self.view.is_sketch
        doubted = missed.any(1, keepdim=True) if is_mixed else missed.view_as(plain)
        may_hide_a_fault = claim.may_jump and (is_mixed or model.function.dropout)
        doubted = (doubted | may_hide_a_fault) & plain.isfinite()
        try:
            is_right = not doubted.any() or _agrees_in_float64(model, doubted, size)
        except Exception:  # the model or the device has no float64, or no room for it
            left = missed
            for multiple in _OTHER_STEPS:
                left = left & misses(multiple)[0] if left.any() else left
            is_right = not left.any()
        if not is_right:
            raise ValueError(
                'method is "linear", but finite differences of the model disagree with its '
                "gradients, as they do where it rounds, detaches or has a backward pass of its "
                'own: pass method="moments" for the moments of the real noisy model'
            )
        gaps = (slopes.square() - predicted.square()).mean(0).where(seen.isfinite() & ~missed, 0)
        errors = (gaps / variances(claim.linear)).abs().nan_to_num(0, 0).amax(1)
        return Verdict.unchecked(seen)._replace(
            pairs=FIRST_PAIRS, mean_error=torch.zeros_like(errors), variance_error=errors
        )
