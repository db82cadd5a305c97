"""Moments of sigmoid, tanh, softplus and silu, in plain torch. csrc/math/logistic.h has the forms.

A list of tensors here is E[f(Y)] followed by its derivatives by mu, all at -|mu|.
"""

import math

import torch
from torch import Tensor

from widegauss.activations.closed_forms import FAR, Moments, density, mills_ratio, ramp
from widegauss.activations.mixture import MIXTURES

NARROW = 0.25
SERIES_TERMS = {torch.float32: 6, torch.float64: 14}


class _Logistic:
    """Expectations under the mixture of steps. The steps are along the first dimension."""

    def __init__(self, mu: Tensor, v: Tensor) -> None:
        table = torch.tensor(MIXTURES[mu.dtype], dtype=mu.dtype, device=mu.device)
        columns = table.T.reshape(4, -1, *[1] * mu.dim())
        self.tau, self.weight, self.bump_height, self.bump_curvature = columns
        self.left = torch.where(mu > 0, -mu, mu).clamp(min=-1e30)
        self.width = (v + self.tau).sqrt()
        self.t = (-self.left / self.width).clamp(max=FAR)
        self.density = self.weight * density(self.t)
        self.tail = self.density * mills_ratio(self.t)
        # The derivatives of each step's slope, by Hermite's recurrence.
        rate, precision = self.t / self.width, 1 / (v + self.tau)
        first = self.density / self.width
        self.slopes = [first, rate * first]
        for k in range(1, SERIES_TERMS[mu.dtype]):
            self.slopes.append(rate * self.slopes[k] - k * precision * self.slopes[k - 1])
        self.sigmoid = [self.tail.sum(0), *(g.sum(0) for g in self.slopes)]

    def softplus(self) -> list[Tensor]:
        return [(self.width * (self.density - self.t * self.tail)).sum(0), *self.sigmoid]

    def bump(self) -> Tensor:
        """E[softplus(Y) softplus(-Y)]."""
        return (self.bump_height * self.slopes[0] + self.bump_curvature * self.slopes[2]).sum(0)

    def silu(self, v: Tensor) -> list[Tensor]:
        """For a wide Y the first two come from softplus, which cancels less in the tail."""
        silu, softplus = times_input(self.sigmoid, self.left, v), self.softplus()
        for k in range(2):
            stable = softplus[k] - (self.tau * self.slopes[k]).sum(0)
            silu[k] = torch.where(v > NARROW, stable, silu[k])
        return silu


def times_input(f: list[Tensor], mu: Tensor, v: Tensor) -> list[Tensor]:
    """The expectations of y f(y), by Stein's identity."""
    rest = [mu * f[k] + v * f[k + 1] + k * f[k - 1] for k in range(1, len(f) - 1)]
    return [mu * f[0] + v * f[1], *rest]


def from_derivatives(
    phi: list[Tensor], second: Tensor, v: Tensor, limit: float = NARROW
) -> Moments:
    """Up to a v of `limit` the variance is a series, and beyond it comes from `second`."""
    narrow = v.clamp(max=limit)
    series = torch.zeros_like(v)
    for k in range(SERIES_TERMS[v.dtype], 0, -1):
        series = (series + phi[k].square()) * narrow / k
    return Moments(phi[0], torch.where(v <= limit, series, second - phi[0].square()), phi[1])


def _step(logistic: _Logistic, v: Tensor) -> Moments:
    phi = logistic.sigmoid
    mean, variance, slope = from_derivatives(phi, phi[0] - phi[1], v)
    return Moments(mean, torch.where(variance < 0, 0.0, variance), slope)


def sigmoid(mu: Tensor, v: Tensor) -> Moments:
    left = _step(_Logistic(mu, v), v)
    return Moments(torch.where(mu > 0, 1 - left.mean, left.mean), left.variance, left.slope)


def tanh(mu: Tensor, v: Tensor) -> Moments:
    logistic = _Logistic(2 * mu, 4 * v)
    step = _step(logistic, 4 * v)
    size = (logistic.weight * torch.erf(logistic.t / math.sqrt(2))).sum(0).clamp(max=1)
    return Moments(torch.where(mu > 0, size, -size), 4 * step.variance, 4 * step.slope)


def softplus(mu: Tensor, v: Tensor) -> Moments:
    logistic = _Logistic(mu, v)
    phi = logistic.softplus()
    second = logistic.left * phi[0] + v * phi[1] + logistic.bump()
    return ramp(mu, v, from_derivatives(phi, second, v))


def silu(mu: Tensor, v: Tensor) -> Moments:
    logistic = _Logistic(mu, v)
    left, phi = logistic.left, logistic.silu(v)
    dip = times_input(times_input(logistic.sigmoid[1:4], left, v), left, v)[0]
    return ramp(mu, v, from_derivatives(phi, left * phi[0] + v * phi[1] - dip, v))
