"""The inverse of the binary KL divergence, which turns a budget into a bound."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.ops._registration.dispatch import register, wanted, with_gradient
from widegauss.reference.arguments import widened

_TINY = 1e-300
_NEWTON_STEPS = 7


def _upper_root(xp: Any, risk: Any, budget: Any) -> Any:
    """Solves kl(p || u) = budget for w = log((1 - p) / (1 - u)) in float64; `xp` is torch or NumPy.

    The divergence is convex in w, so Newton's method from above stays above the root. Rounding
    moves u by a few units in the last place, which the factor on it more than covers. There is no
    branch on a value, so a GPU never waits for the host.
    """
    p, b = risk.clip(_TINY, 1 - 2**-53), budget.clip(max=1e3)
    rest, zero = 1 - p, xp.zeros_like(p)
    # kl >= (u - p)^2 / 2u and kl >= (u - p)^2 / 2(1 - p); the last bound is tight as u nears 1.
    gap = xp.minimum(b + xp.sqrt(b) * xp.sqrt(b + 2 * p), xp.sqrt(2 * rest * b))
    w = xp.minimum(-xp.log1p(-(gap / rest).clip(max=1)), (b - p * xp.log(p)) / rest)
    for _ in range(_NEWTON_STEPS):
        drop = rest * xp.expm1(-w)  # p - u
        excess = rest * w - p * xp.log1p(-drop / p) - b
        w = xp.maximum(w - xp.fmax(excess * (1 - p / drop), zero), zero)  # fmax drops a NaN
    upper = xp.where(budget == 0, risk, ((p - rest * xp.expm1(-w)) * (1 + 2**-48)).clip(max=1))
    return xp.where((risk >= 0) & (risk <= 1) & (budget >= 0), upper, math.nan)


def _slopes(xp: Any, risk: Any, upper: Any) -> tuple[Any, Any]:
    """The root's derivatives by the risk and the budget. An infinite one by the budget is 0."""
    edge = (upper <= risk) | (upper == 1)
    p, u = xp.where(edge, 0.25, risk.clip(min=_TINY)), xp.where(edge, 0.5, upper)
    gap, rest = u - p, 1 - u
    by_budget = u * rest / gap
    by_risk = by_budget * (xp.log1p(gap / p) + xp.log1p(gap / rest))
    return xp.where(edge, upper < 1, by_risk), xp.where(edge, 0.0, by_budget)


def _solve(risk: Tensor, budget: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The root, rounded up to `dtype`, and its two slopes."""
    xp, exact = _arrays(risk.double(), budget.double())
    with np.errstate(all="ignore"):
        root = _upper_root(xp, *exact)
        results = root, *_slopes(xp, exact[0], root)
    upper, *slopes = (torch.as_tensor(t, device=risk.device).contiguous() for t in results)
    near = upper.to(dtype)
    return torch.where(near < upper, torch.nextafter(near, near + 1), near), *slopes


def _arrays(*tensors: Tensor) -> tuple[Any, list[Any]]:
    """A training step solves for one number, where NumPy's overhead is a fraction of torch's."""
    if tensors[0].is_cpu:
        return np, [t.numpy(force=True)[()] for t in tensors]
    return torch, list(tensors)


def _gradients(by: Sequence[Tensor], args: Sequence[Any], needs: int) -> list[Tensor]:
    slopes = args[-2:]
    if torch.is_grad_enabled():  # for a second derivative, to which the saved slopes are constants
        slopes = _slopes(torch, args[0].double(), _kl_inverse(*args[:2], torch.float64)[0])
    return [(by[0] * slopes[i]).to(args[i].dtype) for i in wanted(needs)]


# As an op, its hundred small steps are one node to autograd, torch.compile and torch.export.
_kl_inverse = with_gradient(
    "kl_inverse",
    register(
        "kl_inverse",
        "(Tensor risk, Tensor budget, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
        _solve,
        fake=lambda risk, _, dtype: tuple(
            risk.new_empty(risk.shape, dtype=each) for each in (dtype, torch.float64, torch.float64)
        ),
    ),
    2,
    _gradients,
    slopes=2,
)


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
    pair = [
        value if isinstance(value, Tensor) else tensors[0].new_full((), value, dtype=torch.float64)
        for value in (risk, budget)
    ]
    upper: Tensor = _kl_inverse(*torch.broadcast_tensors(*pair), dtype)[0]
    return upper


def kl_interval(mean: float, budget: float) -> tuple[float, float]:
    """Every u with kl(mean || u) <= budget lies between these two."""
    lower = 1 - kl_inverse(min(1.0, math.nextafter(1 - mean, 2)), budget)
    return max(0.0, math.nextafter(lower, -1)), kl_inverse(mean, budget)
