"""The inverse of the binary KL divergence, which turns a budget into a bound."""

import math
from typing import Any, overload

import torch
from torch import Tensor

from widegauss import checks
from widegauss.arguments import widened

_TINY = 1e-300
_NEWTON_STEPS = 7


def _upper_root(p: Tensor, budget: Tensor) -> Tensor:
    """Solves kl(p || u) = budget for w = log((1 - p) / (1 - u)), in float64.

    The divergence is convex in w, so Newton's method from above stays above the root. Rounding
    moves u by a few units in the last place, which the last line more than covers. There is no
    branch on a value, so a GPU never waits for the host.
    """
    p, budget = p.clamp(_TINY, 1 - 2**-53), budget.clamp(max=1e3)
    rest = 1 - p
    # kl >= (u - p)^2 / 2u and kl >= (u - p)^2 / 2(1 - p); the last bound is tight as u nears 1.
    gap = torch.minimum(
        budget + budget.sqrt() * (budget + 2 * p).sqrt(), (2 * rest * budget).sqrt()
    )
    w = torch.minimum(-torch.log1p(-(gap / rest).clamp(max=1)), (budget - p * p.log()) / rest)
    for _ in range(_NEWTON_STEPS):
        drop = rest * torch.expm1(-w)  # p - u
        excess = rest * w - p * torch.log1p(-drop / p) - budget
        w = (w - (excess * (1 - p / drop)).nan_to_num(0.0).clamp(min=0)).clamp(min=0)
    return ((p - rest * torch.expm1(-w)) * (1 + 2**-48)).clamp(max=1)


class _KlInverse(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(risk: Tensor, budget: Tensor) -> Tensor:
        upper = torch.where(budget == 0, risk, _upper_root(risk, budget))
        return torch.where((risk >= 0) & (risk <= 1) & (budget >= 0), upper, math.nan)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, by_upper: Tensor) -> tuple[Tensor, Tensor]:
        """Implicit differentiation. An infinite derivative by the budget is 0."""
        risk, upper = ctx.saved_tensors
        edge = (upper <= risk) | (upper == 1)
        p, u = torch.where(edge, 0.25, risk.clamp(min=_TINY)), torch.where(edge, 0.5, upper)
        by_budget = u * (1 - u) / (u - p)
        by_risk = by_budget * (torch.log1p((u - p) / p) + torch.log1p((u - p) / (1 - u)))
        by_risk = torch.where(edge, (upper < 1).to(upper.dtype), by_risk)
        return by_upper * by_risk, by_upper * torch.where(edge, 0.0, by_budget)


@overload
def kl_inverse(risk: float, budget: float) -> float: ...
@overload
def kl_inverse(risk: Tensor, budget: Tensor | float) -> Tensor: ...
@overload
def kl_inverse(risk: float, budget: Tensor) -> Tensor: ...
def kl_inverse(risk: Tensor | float, budget: Tensor | float) -> Tensor | float:
    """The largest u with kl(risk || u) <= budget, rounded up.

    Two floats give a float, and out of range they raise. Tensors broadcast, are differentiable,
    and give NaN where the risk is outside [0, 1] or the budget is negative.
    """
    tensors = [value for value in (risk, budget) if isinstance(value, Tensor)]
    if not tensors:
        if not 0 <= checks.real("risk", risk) <= 1:
            raise ValueError(f"risk is {risk}, but must lie from 0 to 1")
        if not checks.real("budget", budget) >= 0:
            raise ValueError(f"budget is {budget}, but must be zero or more")
        return kl_inverse(
            torch.tensor(float(risk), dtype=torch.float64, device="cpu"), budget
        ).item()
    dtype = widened(torch.promote_types(tensors[0].dtype, tensors[-1].dtype))
    if not dtype.is_floating_point:
        raise TypeError(f"risk and budget have dtype {dtype}, but must be floating point")
    exact = [
        value.double()
        if isinstance(value, Tensor)
        else tensors[0].new_full((), value, dtype=torch.float64)
        for value in (risk, budget)
    ]
    upper: Tensor = _KlInverse.apply(*torch.broadcast_tensors(*exact))
    if dtype == torch.float64:
        return upper
    near = upper.detach().to(dtype)
    step = torch.where(near < upper, torch.nextafter(near, near + 1) - near, 0.0)
    return upper.to(dtype) + step


def kl_interval(mean: float, budget: float) -> tuple[float, float]:
    """Every u with kl(mean || u) <= budget lies between these two."""
    lower = 1 - kl_inverse(min(1.0, math.nextafter(1 - mean, 2)), budget)
    return max(0.0, math.nextafter(lower, -1)), kl_inverse(mean, budget)
