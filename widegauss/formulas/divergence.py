"""The KL divergence of Gaussians, and the inverse of the binary one as in csrc/math."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.precision import float64_device, to_float64

_TINY = 1e-300
_NEWTON_STEPS = 7
_FLAT_SHARE = 0.01  # the bound counts as flat once 1 - u is this small a share of 1 - risk


def sum_in_float64(terms: Tensor) -> Tensor:
    return terms.to(float64_device(terms.device)).sum(dtype=torch.float64)


def gaussian_kl(mean: Tensor, std: Tensor, prior_mean: Tensor, prior_std: Tensor) -> Tensor:
    excess = (std - prior_std) / prior_std
    log_ratio = torch.where(excess > -0.5, excess.clamp(min=-0.5).log1p(), (std / prior_std).log())
    of_stds = torch.where(prior_std < 0, math.nan, 0.5 * excess.square() + (excess - log_ratio))
    terms = 0.5 * ((mean - prior_mean) / prior_std).square() + of_stds
    return sum_in_float64(terms).to(mean.dtype).to(mean.device)


def kl_of_means(mean: Tensor, prior_mean: Tensor, prior_std: Tensor) -> Tensor:
    inverse = torch.where(prior_std > 0, 1 / prior_std, math.nan)
    return 0.5 * ((mean - prior_mean) * inverse).square()


def kl_of_log_ratio(log_std_ratio: Tensor) -> Tensor:
    return 0.5 * (2 * log_std_ratio).expm1() - log_std_ratio


def total_gaussian_kl(
    means: Sequence[Tensor],
    log_std_ratios: Sequence[Tensor],
    prior_means: Sequence[Tensor],
    prior_stds: Sequence[Tensor],
) -> Tensor:
    """The tensors with a learned deviation come first, and the others have no ratio."""
    sums = []
    tensors = zip_longest(means, log_std_ratios, prior_means, prior_stds)
    for mean, log_std_ratio, prior_mean, prior_std in tensors:
        terms = kl_of_means(mean, prior_mean, prior_std)
        if log_std_ratio is not None:
            terms = terms + kl_of_log_ratio(log_std_ratio)
        sums.append(sum_in_float64(terms))
    return torch.stack(sums).sum().to(mean.dtype).to(mean.device)


def upper_root(xp: Any, risk: Any, budget: Any) -> Any:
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
    """`upper_root`, with the derivatives of the exact root. An infinite one by the budget is 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(risk: Tensor, budget: Tensor) -> Any:
        return upper_root(torch, risk, budget)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad_upper: Tensor) -> tuple[Tensor, Tensor]:
        risk, upper = ctx.saved_tensors
        edge = (upper <= risk) | (upper == 1)
        p, u = torch.where(edge, 0.25, risk.clip(min=_TINY)), torch.where(edge, 0.5, upper)
        gap, rest = u - p, 1 - u
        grad_budget = u * rest / gap
        grad_risk = grad_budget * (torch.log1p(gap / p) + torch.log1p(gap / rest))
        grad_risk, grad_budget = (
            torch.where(edge, upper < 1, grad_risk),
            torch.where(edge, 0.0, grad_budget),
        )
        return grad_upper * grad_risk, grad_upper * grad_budget


def _rounded_up(value: Tensor, dtype: torch.dtype) -> Tensor:
    """With the gradient of `value`."""
    near = value.to(dtype)
    fixed = near.detach()
    gap_above = torch.nextafter(fixed, 2 * fixed + 1) - fixed
    return near + torch.where(fixed < value, gap_above, 0.0)


def kl_inverse(risk: Tensor, budget: Tensor, single: bool) -> Tensor:
    """The root for two tensors of one shape and dtype. With `single`, it is a float32's value."""
    root = _Root.apply(to_float64(risk), to_float64(budget))
    return _rounded_up(root, torch.float32 if single else risk.dtype).to(risk)


def invkl_objective(risk: Tensor, kl: Tensor, cost: float, examples: int) -> Tensor:
    """The root while it has a gradient to train on, and McAllester's bound beyond."""
    p, penalty = to_float64(risk), (to_float64(kl) + cost) / examples
    tight = _Root.apply(p.clamp(max=1), penalty)
    flat = 1 - tight <= _FLAT_SHARE * (1 - p).clamp(min=0)
    loose = p + (torch.where(flat, penalty, 1.0) / 2).sqrt()
    return _rounded_up(torch.where(flat, loose, tight), risk.dtype).to(risk.device)
