"""Moments of elu, celu and selu, in plain torch. csrc/math/elu.h has the forms."""

import math

import torch
from torch import Tensor

from widegauss.activations.closed_forms import Moments, density, distance, mills_ratio

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_NARROW_DEVIATION = 0.5
_SERIES_TERMS = {torch.float32: 16, torch.float64: 27}


def _left_part(log_whole: Tensor, at_kink: Tensor, x: Tensor) -> Tensor:
    """exp(log_whole) N(-x), given that exp(log_whole) d(x) is `at_kink`. Nothing overflows."""
    part = at_kink * mills_ratio(torch.where(x < 0, -x, x))
    return torch.where(x < 0, log_whole.clamp(max=1).exp() - part, part)


def _expm1_of_tail(t: Tensor, mass: Tensor, rho: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of expm1(step relu(Z - t)), by Taylor's series.

    `mass` is the chance that Z > t, and `rho` the mean of relu(Z - t).
    """
    older, term, step_squared, pull = mass, step * rho, step.square(), step * t
    mean, second = term, torch.zeros_like(term)
    for k in range(2, _SERIES_TERMS[t.dtype] + 1):
        older, term = term, (step_squared * older - pull * term) / k
        mean, second = mean + term, second + (2**k - 2) * term
    return mean, second - mean.square()


def _without_noise(mu: Tensor, v: Tensor, scale: float, depth: float, rate: float) -> Moments:
    """To first order in v, for v = 0. At the kink each side counts half."""
    off = torch.where(mu == 0, 0.5, (mu < 0).to(mu.dtype))
    exponent = rate * torch.where(mu > 0, 0.0, mu) + 0.5 * rate * rate * torch.where(v > 0, 0.0, v)
    left_slope, jump = depth * rate * exponent.exp(), scale - depth * rate
    lost_at_kink = (mu == 0).to(mu.dtype) * (jump * jump / (2 * math.pi))
    return Moments(
        (1 - off) * scale * mu + off * depth * exponent.expm1(),
        v * ((1 - off) * scale * scale + off * left_slope.square() - lost_at_kink),
        (1 - off) * scale + off * left_slope,
    )


def moments(mu: Tensor, v: Tensor, scale: float, depth: float, rate: float) -> Moments:
    """Of scale relu(y) + depth g(y), where g(y) = expm1(rate min(y, 0)) and rate > 0."""
    side, sigma, t = distance(mu, v)
    right, d = mu > 0, density(t)
    mass = d * mills_ratio(t)
    on, off, rho = (
        torch.where(right, 1 - mass, mass),
        torch.where(right, mass, 1 - mass),
        d - t * mass,
    )
    relu_mean, relu_variance = torch.where(right, mu, 0.0) + sigma * rho, v * (on - rho * (t + rho))
    m, s = rate * mu, rate * sigma
    e1, e2 = (_left_part(k * m + 0.5 * (k * s).square(), d, side * t + k * s) for k in (1, 2))

    small = s.clamp(max=_NARROW_DEVIATION)
    tail_mean, tail_variance = _expm1_of_tail(t, mass, rho, -side * small)
    exponent = torch.where(right, 0.0, m) + 0.5 * small.square()
    left_mean = exponent.expm1() - tail_mean
    left_variance = (
        (2 * exponent).exp() * small.square().expm1() - tail_variance + 2 * left_mean * tail_mean
    )
    narrow = s < _NARROW_DEVIATION
    g_mean = torch.where(narrow, torch.where(right, tail_mean, left_mean), e1 - off)
    g_variance = torch.where(
        narrow, torch.where(right, tail_variance, left_variance), e2 - e1 * (e1 + 2 * on) + on * off
    )

    above, below = scale * relu_mean, depth * g_mean
    variance = scale * scale * relu_variance + depth * (depth * g_variance) - 2 * above * below
    exact = _without_noise(mu, v, scale, depth, rate)
    return Moments(
        torch.where(v > 0, above + below, exact.mean),
        torch.where(v > 0, variance.clamp(min=0), exact.variance),
        torch.where(v > 0, scale * on + depth * rate * e1, exact.slope),
    )
