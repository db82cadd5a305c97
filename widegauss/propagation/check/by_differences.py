"""Finite differences check that autograd's Jacobian is the derivative of the model's `forward`.

One step in the model's own precision clears most outputs. The rest may have met rounding or a kink,
so they are tried again in float64, where a step can be small enough to tell.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from widegauss._utils.precision import full_precision
from widegauss.propagation.check import by_draws as check
from widegauss.propagation.covariance.batching import ClosedForm
from widegauss.propagation.model.draws import Draws, plain_outputs
from widegauss.propagation.model.model import Problem, Tensors, flat
from widegauss.propagation.model.modes import GaussianDropout
from widegauss.propagation.noise.forms import SHARED
from widegauss.propagation.trace.layout import agree

_ALLOWED, _MOST_ROUNDING = 0.01, 0.02  # shares of an output's deviation
_OTHER_STEPS = (16, 1 / 16, 256)  # multiples of the first, for a model that cannot run in float64
# In float64, relative to the noisy tensors: how far along a draw the slope is taken, which leaves
# ties behind, and the step there. A kink inside one step is not inside the next.
_PLACES_AND_STEPS = ((1e-3, 1e-8), (2e-3, 1e-9), (1e-5, 1e-7))


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean(0).sqrt()


def _outputs(draws: Draws, changes: Tensors, number: int, scale: Tensor | float) -> Tensor:
    one = {name: stacked[number] for name, stacked in changes.items()}
    is_wide = draws.problem.in_float64  # only there are the masks a part of the check
    mode = GaussianDropout(scale if is_wide else 0.0) if is_wide or draws.is_random else None
    return draws.outputs(number, one, scale, mode)


def _slopes(draws: Draws, changes: Tensors, place: float, step: float) -> Tensor:
    """[draws, B, q]"""
    with full_precision():
        ends = [
            [_outputs(draws, changes, number, place + sign * step).detach() for sign in (1, -1)]
            for number in range(len(changes[SHARED]))
        ]
    return torch.stack([plus - minus for plus, minus in ends]) / (2 * step)


def _with_doubts(problem: Problem, plain: Tensor, doubted: Tensor) -> tuple[Problem, Tensor]:
    """Both, for only the examples in doubt if those stand alone."""
    rows = doubted.any(1).nonzero()[:, 0].tolist()
    if len(rows) < len(plain) == problem.rows:
        with suppress(Exception):  # the model's own: some argument is made for the whole batch
            if agree(flat(plain_outputs(part := problem.part(rows))[0]), plain[rows]):
                return part, doubted[rows]
    return problem, doubted


def _agrees_in_float64(draws: Draws, plain: Tensor, doubted: Tensor, size: float) -> bool:
    """One backward pass takes all `doubted` outputs at once, each in units of its own slope."""
    problem, doubted = _with_doubts(draws.problem, plain, doubted)
    wide = [t.double() if t.is_floating_point() else t for t in problem.tensors]
    draws = Draws(replace(problem.with_tensors(wide), in_float64=True), draws.seed, draws.is_random)
    changes = draws.stacked(range(check.FIRST_PAIRS))
    signs = check.mixtures(doubted.double().view(1, -1), 1).sign().view(doubted.shape)

    def agrees(place: float, step: float) -> bool:
        slopes = _slopes(draws, changes, place, step).where(doubted, 0)
        for number, slope in enumerate(slopes):
            scale = slopes.new_tensor(place, requires_grad=True)
            outputs = _outputs(draws, changes, number, scale)
            rounding = (
                16 * torch.finfo(slope.dtype).eps * check.output_sizes(outputs.detach()) / step
            )
            unit = _root_mean_square(slopes).maximum(rounding / _ALLOWED).clamp(min=1e-100)
            weights = signs * doubted / unit
            allowed = _ALLOWED + (weights * rounding).norm()
            if outputs.requires_grad:
                outputs.backward(weights, inputs=[scale])
            found = 0.0 if scale.grad is None else scale.grad
            if not (found - (weights * slope).sum()).abs() <= allowed:
                return False
        return True

    return any(agrees(size * place, size * step) for place, step in _PLACES_AND_STEPS)


def checked_by_differences(
    closed: ClosedForm,
    draws: Draws,
    changes: Tensors,
    plain: Tensor,
    view: Callable[[Tensor], Tensor],
    may_jump: bool,
) -> check.Verdict:
    """`closed` is that of the `view` of the outputs, and has its responses to the `changes`."""
    problem, seen = draws.problem, view(plain)
    size = float(check.rounding(problem, seen)[1]) or 1.0
    error = check.error_of_a_pass(problem, plain)
    predicted = closed.responses.movedim(2, 0)
    variance = closed.linear if closed.linear.dim() == 2 else closed.linear.diagonal(0, 1, 2)

    def misses(multiple: float) -> tuple[Tensor, Tensor]:
        """Which outputs a step contradicts, and its slopes."""
        step = multiple * math.sqrt(error) * size
        slopes = (view(plain + step * _slopes(draws, changes, 0, step)) - seen) / step
        unit = variance.sqrt().maximum(_root_mean_square(slopes))
        rounding = (error * check.output_sizes(seen) / step).minimum(_MOST_ROUNDING * unit)
        fits = _root_mean_square(slopes - predicted) <= _ALLOWED * unit + rounding
        return seen.isfinite() & ~fits, slopes

    missed, slopes = misses(1)
    is_mixed = seen.numel() != plain.numel()
    doubted = missed.any(1, keepdim=True) if is_mixed else missed.view_as(plain)
    is_unseen = may_jump and (is_mixed or problem.dropout)  # a fault may not show in `missed`
    doubted = (doubted | is_unseen) & plain.isfinite()
    try:
        is_right = not doubted.any() or _agrees_in_float64(draws, plain, doubted, size)
    except Exception:  # the model or the device has no float64, or no room for it
        left = missed
        for multiple in _OTHER_STEPS:
            left = left & misses(multiple)[0] if left.any() else left
        is_right = not left.any()
    if not is_right:
        raise ValueError(
            'method is "linear", but finite differences of the model disagree with its gradients, '
            "as they do where it rounds, detaches or has a backward pass of its own: pass "
            'method="moments" for the moments of the real noisy model'
        )
    slopes = predicted.where(missed, slopes)
    linear = closed._replace(remainder=torch.zeros_like(closed.remainder))
    ways = torch.full((len(seen),), check.CLOSED, device=seen.device)
    pairs = closed.M + torch.stack([slopes, -slopes], 1)
    return check.Verdict(ways, check.CLOSED, check.CLOSED, linear, pairs)
