"""The inverse of the binary KL divergence, which turns a budget into a bound."""

import math
from typing import overload

import numpy as np
import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.precision import float64_device, to_float64, widened
from widegauss.formulas import divergence as reference
from widegauss.ops._backward import define_with_slopes
from widegauss.ops.arguments import Operand

_kl_inverse = define_with_slopes(
    "kl_inverse(Tensor risk, Tensor budget, bool single) -> Tensor",
    reference=reference.kl_inverse,
    fake=lambda risk, *_: risk.new_empty(risk.shape),
    kernel=lambda kernels, *args, slopes: kernels.kl_inverse.default(*args),
)
_invkl_objective = define_with_slopes(
    "invkl_objective(Tensor risk, Tensor kl, float cost, int examples) -> Tensor",
    reference=reference.invkl_objective,
    fake=lambda risk, *_: risk.new_empty(risk.shape),
    kernel=lambda kernels, *args, slopes: kernels.invkl_objective.default(*args),
)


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
            to_float64(value)
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=torch.float64, device=device)
            for value in (risk, budget)
        ]
    if pair[0].shape != pair[1].shape:
        pair = torch.broadcast_tensors(*pair)
    return pair[0], pair[1], dtype


@overload
def kl_inverse(risk: float, budget: float, *, use_kernels: bool = ...) -> float: ...
@overload
def kl_inverse(risk: Tensor, budget: Operand, *, use_kernels: bool = ...) -> Tensor: ...
@overload
def kl_inverse(risk: float, budget: Tensor, *, use_kernels: bool = ...) -> Tensor: ...
def kl_inverse(risk: Operand, budget: Operand, *, use_kernels: bool = True) -> Operand:
    """The largest u with kl(risk || u) <= budget, rounded up.

    Args:
        risk: from 0 to 1.
        budget: zero or more. Tensors broadcast with each other.
        use_kernels: False runs the reference implementation.

    Returns:
        For two floats a float, and out of range they raise. Otherwise a differentiable tensor of
        the broadcast shape, with NaN where an argument is out of range.
    """
    if isinstance(risk, Tensor) or isinstance(budget, Tensor):
        device = (risk if isinstance(risk, Tensor) else budget).device  # type: ignore[union-attr]
        risk, budget, dtype = paired(risk, budget)
        op = _kl_inverse if use_kernels else reference.kl_inverse
        return op(risk, budget, dtype == torch.float32).to(dtype).to(device)
    if not 0 <= checks.real("risk", risk) <= 1:
        raise ValueError(f"risk is {risk}, but must lie from 0 to 1")
    if not checks.real("budget", budget) >= 0:
        raise ValueError(f"budget is {budget}, but must be zero or more")
    with np.errstate(all="ignore"):
        return float(reference.upper_root(np, np.float64(risk), np.float64(budget)))


def invkl_objective(risk: Tensor, kl: Tensor, cost: float, examples: int) -> Tensor:
    """`kl_inverse(risk, (kl + cost) / examples)`, with a gradient that training can always use.

    Once that has closed 99% of the gap from the risk to 1, it is too flat, and this gives
    McAllester's bound, which is larger. So does a risk of 1 or more, as a surrogate's may be.
    """
    risk, kl, _ = paired(risk, kl)
    bound: Tensor = _invkl_objective(risk, kl, cost, examples)
    return bound


def kl_interval(mean: float, budget: float) -> tuple[float, float]:
    """Every u with kl(mean || u) <= budget lies between these two."""
    lower = 1 - kl_inverse(min(1.0, math.nextafter(1 - mean, 2)), budget)
    return max(0.0, math.nextafter(lower, -1)), kl_inverse(mean, budget)
