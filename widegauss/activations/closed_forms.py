"""Moments of phi(Y) for Y ~ N(mu, v), in plain torch. csrc/math/activations.h has the forms."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FAR = 40.0  # this many deviations out, the normal's density is zero even in float64
# Nodes and weights on (0, 1).
GAUSS_LEGENDRE = {
    dtype: [
        ((float(x) + 1) / 2, float(w) / 2)
        for x, w in zip(*np.polynomial.legendre.leggauss(n), strict=True)
    ]
    for dtype, n in ((torch.float32, 7), (torch.float64, 15))
}


class Moments(NamedTuple):
    """E[phi], Var[phi] and E[phi'], which is the mean's derivative by mu."""

    mean: Tensor
    variance: Tensor
    slope: Tensor


def density(t: Tensor) -> Tensor:
    return torch.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)


def tail(t: Tensor) -> Tensor:
    return 0.5 * torch.erfc(t / math.sqrt(2))


def mills_ratio(t: Tensor) -> Tensor:
    """tail / density. A tail made from it shares the density's rounding, which then cancels."""
    return math.sqrt(math.pi / 2) * torch.special.erfcx(t / math.sqrt(2))


def ramp(mu: Tensor, v: Tensor, left: Moments) -> Moments:
    """The moments of a phi with phi(y) = y + phi(-y), from those at -|mu|."""
    right = mu > 0
    variance = torch.where(right, left.variance + v * (1 - 2 * left.slope), left.variance)
    return Moments(
        torch.where(right, mu + left.mean, left.mean),
        torch.where(variance < 0, 0.0, variance),
        torch.where(right, 1 - left.slope, left.slope),
    )


def distance(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The side of zero that mu is on, sigma (1 where v is 0), and |mu| / sigma.

    |mu| is side * mu, so every derivative at mu = 0 is that of the smooth left branch.
    """
    side = torch.where(mu > 0, 1.0, -1.0).to(mu.dtype)
    sigma = torch.where(v > 0, v, 1.0).sqrt()
    near = (v > 0) & (side * mu < FAR * sigma)
    t = torch.where(near, side * mu / torch.where(near, sigma, 1.0), FAR)
    return side, sigma, torch.where((v == 0) & (mu == 0), 0.0, t)


def piecewise_linear(mu: Tensor, v: Tensor, left_slope: Tensor | float) -> Moments:
    side, sigma, t = distance(mu, v)
    n, c = tail(t), 1 - left_slope
    k = torch.where(mu > 0, side, left_slope)
    rho = density(t) - t * n
    share = k * (k - 2 * c * side * n) + c * c * (n - rho * (t + rho))
    mean = k * mu + c * torch.where(v > 0, sigma * rho, -side * n * mu)
    return Moments(mean, v * share.clamp(min=0), k - c * side * n)


def sin(mu: Tensor, v: Tensor) -> Moments:
    damp, lost = torch.exp(-0.5 * v), -torch.expm1(-v)
    slope = damp * mu.cos()
    return Moments(damp * mu.sin(), lost * (0.5 * lost + slope.square()), slope)


def sign(mu: Tensor, v: Tensor) -> Moments:
    side, sigma, t = distance(mu, v)
    n = tail(t)
    return Moments(
        side * torch.erf(t / math.sqrt(2)),
        torch.where(v > 0, 4 * n * (1 - n), 0.0),
        torch.where(v > 0, 2 * density(t) / sigma, 0.0),
    )


def _owen_gap(k: Tensor, w: Tensor) -> Tensor:
    """The integral of exp(-k (1 + u^2)) / (1 + u^2) from (1 + w)^(-1/2) to 1."""
    root = torch.sqrt(1 + w)
    length, total = w / (root * (root + 1)), torch.zeros_like(k)
    for node, weight in GAUSS_LEGENDRE[k.dtype]:
        stretch = 1 + (1 - length * node).square()
        total = total + weight * torch.exp(-k * stretch) / stretch
    return length * total


def erf(mu: Tensor, v: Tensor) -> Moments:
    spread = torch.sqrt(1 + 2 * v)
    h = mu / spread
    slope = 2 / math.sqrt(math.pi) * torch.exp(-h * h) / spread
    return Moments(h.erf(), 4 / math.pi * _owen_gap(h * h, 4 * v), slope)


def gelu(mu: Tensor, v: Tensor) -> Moments:
    w = 1 / (1 + v)
    r = w.sqrt()
    h = (torch.where(mu > 0, -mu, mu) * r).clamp(min=-FAR)
    left, d, n = h / r, density(h), tail(-h)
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
        + 2 * left * v * (2 + v) * w * r * d * tail(-b * h)
        + v * v * w * b * torch.exp(-(left * b).square()) / math.pi
    )
    variance = torch.where(v <= 0.25, series, second - mean.square())
    return ramp(mu, v, Moments(mean, variance, slope))
