"""The inverse of the binary KL divergence, which turns a budget into a bound."""

import math
from typing import overload

from torch import Tensor

from widegauss.ops._registration.slopes import define_with_slopes
from widegauss.reference.kl_inverse import invkl_objective as twin_objective
from widegauss.reference.kl_inverse import paired, solve, upper_bound

_kl_inverse = define_with_slopes(
    "kl_inverse",
    ["Tensor risk", "Tensor budget"],
    ["bool single"],
    fake=lambda risk, *_: risk.new_empty(risk.shape),
    twin=upper_bound,
    kernel=lambda ops, *args, slopes: ops.kl_inverse.default(*args),
)
_invkl_objective = define_with_slopes(
    "invkl_objective",
    ["Tensor risk", "Tensor kl"],
    ["float cost", "int examples"],
    fake=lambda risk, *_: risk.new_empty(risk.shape),
    twin=twin_objective,
    kernel=lambda ops, *args, slopes: ops.invkl_objective.default(*args),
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
    return solve(_kl_inverse, risk, budget)


def invkl_objective(risk: Tensor, kl: Tensor, cost: float, examples: int) -> Tensor:
    """`kl_inverse(risk, (kl + cost) / examples)`, made fit to train on.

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
