"""Finite differences check that autograd's Jacobian is the derivative of the model's `forward`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from widegauss._utils.precision import full_precision
from widegauss.propagation import check
from widegauss.propagation.problem import Problem
from widegauss.propagation.run import ClosedForm

# Multiples of the step that suits most models. A smaller one meets fewer kinks, and a larger one
# stands out from rounding. An output has to pass at one of them.
_STEPS = (1, 1 / 16, 16, 1 / 256, 256)
_FLOAT32_STEP = 2**14  # for a float64 model that computes a part in float32, as some norms do
# Shares of an output's deviation.
_ALLOWED, _MOST_ROUNDING, _MOST_FOR_KINKS = 0.01, 0.02, 0.8


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean(0).sqrt()


def checked_by_differences(
    closed: ClosedForm, draw: Callable[[float], Tensor], plain: Tensor, problem: Problem
) -> check.Verdict:
    """`draw` gives the outputs [n, B, q] at a multiple of the changes that `closed` responds to.

    At a kink, such as a tie in a maximum, the slopes on the two sides differ, and autograd may be
    off by as much.
    """
    size_over_noise = float(check.rounding(problem, plain)[1]) or 1.0
    error = 16 * max(torch.finfo(t.dtype).eps for t in check.real_tensors(problem, plain))
    predicted = closed.responses.movedim(2, 0)
    variance = closed.linear if closed.linear.dim() == 2 else closed.linear.diagonal(0, 1, 2)
    sizes, is_open, slopes = check.output_sizes(plain), plain.isfinite(), predicted
    for multiple in (*_STEPS, _FLOAT32_STEP) if error < 1e-12 else _STEPS:
        step = multiple * math.sqrt(error) * size_over_noise
        with full_precision():
            pairs = torch.stack([draw(step), draw(-step)], 1)
        bend, slope = check.even_and_odd((pairs - closed.M) / step)
        unit = variance.sqrt().maximum(_root_mean_square(slope))
        unit = unit.clamp(min=torch.finfo(unit.dtype).tiny)
        kinks = (_root_mean_square(bend) / unit).clamp(max=1).nan_to_num(0)
        kinks = kinks.maximum(kinks.mean(1, keepdim=True)).maximum(kinks.median())
        rounding = error * sizes / step / unit
        if multiple != max(_STEPS):  # the largest is the last hope for an output that hardly moves
            kinks = (kinks - rounding).clamp(min=0)
            rounding = rounding.clamp(max=_MOST_ROUNDING)
        kinks = (3 * kinks).clamp(max=_MOST_FOR_KINKS) * (multiple <= 1)
        passes = _root_mean_square(slope - predicted) / unit <= _ALLOWED + rounding + kinks
        slopes, is_open = slope.where(is_open & passes, slopes), is_open & ~passes
        if not is_open.any():
            ways = torch.full((len(plain),), check.CLOSED, device=plain.device)
            linear = closed._replace(remainder=torch.zeros_like(closed.remainder))
            pairs = closed.M + torch.stack([slopes, -slopes], 1)
            return check.Verdict(ways, check.CLOSED, check.CLOSED, linear, pairs)
    raise ValueError(
        'method is "linear", but finite differences of the model disagree with its gradients, '
        "as they do where it rounds, detaches, has a backward pass of its own or sits on a kink: "
        'pass method="moments"'
    )
