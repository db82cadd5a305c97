"""The inverse of the binary KL divergence, as in csrc/math/kl_inverse.h."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.reference.arguments import Operand, exact, float64_device, widened

_TINY = 1e-300
_NEWTON_STEPS = 7
_FLAT_SHARE = 0.01  # the bound counts as flat once 1 - u is this small a share of 1 - risk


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


class _Root(torch.autograd.Function):
    """`_upper_root`, with the derivatives of the exact root. An infinite one by the budget is 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(risk: Tensor, budget: Tensor) -> Any:
        return _upper_root(torch, risk, budget)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, by_upper: Tensor) -> tuple[Tensor, Tensor]:
        risk, upper = ctx.saved_tensors
        edge = (upper <= risk) | (upper == 1)
        p, u = torch.where(edge, 0.25, risk.clip(min=_TINY)), torch.where(edge, 0.5, upper)
        gap, rest = u - p, 1 - u
        by_budget = u * rest / gap
        by_risk = by_budget * (torch.log1p(gap / p) + torch.log1p(gap / rest))
        by_risk, by_budget = (
            torch.where(edge, upper < 1, by_risk),
            torch.where(edge, 0.0, by_budget),
        )
        return by_upper * by_risk, by_upper * by_budget


def _rounded_up(value: Tensor, dtype: torch.dtype) -> Tensor:
    """With the gradient of `value`."""
    near = value.to(dtype)
    fixed = near.detach()
    gap_above = torch.nextafter(fixed, 2 * fixed + 1) - fixed
    return near + torch.where(fixed < value, gap_above, 0.0)


def upper_bound(risk: Tensor, budget: Tensor, single: bool) -> Tensor:
    """The root for two tensors of one shape and dtype. With `single`, it is a float32's value."""
    root = _Root.apply(exact(risk), exact(budget))
    return _rounded_up(root, torch.float32 if single else risk.dtype).to(risk)


def invkl_objective(risk: Tensor, kl: Tensor, cost: float, examples: int) -> Tensor:
    """The root while it has a gradient to train on, and McAllester's bound beyond."""
    p, penalty = exact(risk), (exact(kl) + cost) / examples
    tight = _Root.apply(p.clamp(max=1), penalty)
    flat = 1 - tight <= _FLAT_SHARE * (1 - p).clamp(min=0)
    loose = p + (torch.where(flat, penalty, 1.0) / 2).sqrt()
    return _rounded_up(torch.where(flat, loose, tight), risk.dtype).to(risk.device)


def paired(risk: Operand, budget: Operand) -> tuple[Tensor, Tensor, torch.dtype]:
    """Both as tensors of one shape and dtype, which loses no digit, and the result's dtype."""
    given = [value for value in (risk, budget) if isinstance(value, Tensor)]
    first, last = given[0].dtype, given[-1].dtype
    dtype = widened(first if first == last else torch.promote_types(first, last))
    if not dtype.is_floating_point:
        raise TypeError(f"risk and budget have dtype {dtype}, but must be floating point")
    if isinstance(risk, Tensor) and isinstance(budget, Tensor):
        pair = [risk.to(dtype), budget.to(dtype)]
    else:
        device = float64_device(given[0].device)
        pair = [
            exact(value)
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=torch.float64, device=device)
            for value in (risk, budget)
        ]
    if pair[0].shape != pair[1].shape:
        pair = torch.broadcast_tensors(*pair)
    return pair[0], pair[1], dtype


def solve(op: Callable[[Tensor, Tensor, bool], Tensor], risk: Operand, budget: Operand) -> Operand:
    """`kl_inverse`, with `op` for `upper_bound`. Two floats need no kernel, and no device."""
    if isinstance(risk, Tensor) or isinstance(budget, Tensor):
        device = (risk if isinstance(risk, Tensor) else budget).device  # type: ignore[union-attr]
        risk, budget, dtype = paired(risk, budget)
        return op(risk, budget, dtype == torch.float32).to(dtype).to(device)
    if not 0 <= checks.real("risk", risk) <= 1:
        raise ValueError(f"risk is {risk}, but must lie from 0 to 1")
    if not checks.real("budget", budget) >= 0:
        raise ValueError(f"budget is {budget}, but must be zero or more")
    with np.errstate(all="ignore"):
        return float(_upper_root(np, np.float64(risk), np.float64(budget)))


def kl_inverse(risk: Operand, budget: Operand) -> Operand:
    """The twin of `widegauss.kl_inverse`."""
    return solve(upper_bound, risk, budget)
