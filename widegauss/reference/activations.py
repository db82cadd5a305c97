"""E[phi] and Var[phi] for phi of N(mu, v). csrc/math/activations.h explains the forms."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from widegauss.activations import Activation, resolve
from widegauss.reference.arguments import Lead, Operand

_FAR = 40.0
_RULES = {
    dtype: [
        ((float(x) + 1) / 2, float(w) / 2)
        for x, w in zip(*np.polynomial.legendre.leggauss(n), strict=True)
    ]
    for dtype, n in ((torch.float32, 7), (torch.float64, 15))
}


def _density(t: Tensor) -> Tensor:
    return torch.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)


def _tail(t: Tensor) -> Tensor:
    return 0.5 * torch.erfc(t / math.sqrt(2))


def _distance(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The side of zero that mu is on, sigma (1 where v is 0), and |mu| / sigma.

    |mu| is side * mu, so every derivative at mu = 0 is that of the smooth left branch.
    """
    side = torch.where(mu > 0, 1.0, -1.0).to(mu.dtype)
    sigma = torch.where(v > 0, v, 1.0).sqrt()
    near = (v > 0) & (side * mu < _FAR * sigma)
    t = torch.where(near, side * mu / torch.where(near, sigma, 1.0), _FAR)
    return side, sigma, torch.where((v == 0) & (mu == 0), 0.0, t)


def _piecewise_linear(mu: Tensor, v: Tensor, left_slope: float) -> tuple[Tensor, Tensor]:
    side, sigma, t = _distance(mu, v)
    n, c = _tail(t), 1 - left_slope
    k = torch.where(mu > 0, side, left_slope)
    rho = _density(t) - t * n
    share = k * (k - 2 * c * side * n) + c * c * (n - rho * (t + rho))
    return k * mu + c * torch.where(v > 0, sigma * rho, -side * n * mu), v * share.clamp(min=0)


def _sin(mu: Tensor, v: Tensor, _: float) -> tuple[Tensor, Tensor]:
    damp, lost = torch.exp(-0.5 * v), -torch.expm1(-v)
    return damp * mu.sin(), lost * (0.5 * lost + (damp * mu.cos()).square())


def _sign(mu: Tensor, v: Tensor, _: float) -> tuple[Tensor, Tensor]:
    side, _sigma, t = _distance(mu, v)
    n = _tail(t)
    return side * torch.erf(t / math.sqrt(2)), torch.where(v > 0, 4 * n * (1 - n), 0.0)


def _owen_gap(k: Tensor, w: Tensor) -> Tensor:
    """The integral of exp(-k (1 + u^2)) / (1 + u^2) from (1 + w)^(-1/2) to 1."""
    root = torch.sqrt(1 + w)
    length, total = w / (root * (root + 1)), torch.zeros_like(k)
    for node, weight in _RULES[k.dtype]:
        stretch = 1 + (1 - length * node).square()
        total = total + weight * torch.exp(-k * stretch) / stretch
    return length * total


def _erf(mu: Tensor, v: Tensor, _: float) -> tuple[Tensor, Tensor]:
    h = mu / torch.sqrt(1 + 2 * v)
    return h.erf(), 4 / math.pi * _owen_gap(h * h, 4 * v)


def _gelu(mu: Tensor, v: Tensor, _: float) -> tuple[Tensor, Tensor]:
    w = 1 / (1 + v)
    r = w.sqrt()
    h = (torch.where(mu > 0, -mu, mu) * r).clamp(min=-_FAR)
    left, d, n = h / r, _density(h), _tail(-h)
    mean, slope = left * n + v * r * d, n + w * h * d

    small = v.clamp(max=0.25)
    series, weight, derivatives = small * slope.square(), small, [d, -h * d]
    for k in range(2, 25 if mu.dtype == torch.float64 else 13):
        derivatives.append(-h * derivatives[-1] - (k - 1) * derivatives[-2])
        weight = weight * small * w / k
        series = series + weight * (derivatives[k - 2] - w * derivatives[k]).square()

    b = torch.rsqrt(1 + 2 * v)
    second = (
        (left * left + v) * (n * n + _owen_gap(0.5 * h * h, 2 * v) / math.pi)
        + 2 * left * v * (2 + v) * w * r * d * _tail(-b * h)
        + v * v * w * b * torch.exp(-(left * b).square()) / math.pi
    )
    variance = torch.where(v <= 0.25, series, second - mean.square())
    variance = torch.where(mu > 0, variance + v * (1 - 2 * slope), variance)
    return torch.where(mu > 0, mu + mean, mean), torch.where(variance < 0, 0.0, variance)


_MOMENTS: dict[str, Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]] = {
    "relu": lambda mu, v, _: _piecewise_linear(mu, v, 0.0),
    "leaky_relu": _piecewise_linear,
    "abs": lambda mu, v, _: _piecewise_linear(mu, v, -1.0),
    "sin": _sin,
    "sign": _sign,
    "erf": _erf,
    "gelu": _gelu,
}


def activation_moments(
    mean: Tensor, var: Operand, *, activation: str | Activation = "relu", central: bool = False
) -> tuple[Tensor, Tensor]:
    """The twin of `widegauss.activation_moments`."""
    phi, lead = resolve(activation), Lead("mean", mean)
    mu, v = torch.broadcast_tensors(
        lead.take("mean", mean), lead.fitting("var", var, "mean", mean.shape)
    )
    # As a factor on both sides, NaN reaches the results and the gradients.
    flag = torch.where(mu.isnan() | ~(v >= 0), math.nan, 1.0)
    first, variance = _MOMENTS[phi.name](mu * flag, v * flag, phi.parameter)
    first, variance = first * flag, variance * flag
    return first, variance if central else variance + first.square()
