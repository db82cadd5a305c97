"""The activations' moments in mpmath, from the textbook forms at a precision that absorbs their
cancellation, or from fine fixed rules where there is no such form. `by_quadrature` checks both
against the definition."""

import functools

import mpmath as mp
import numpy as np
from scipy import special

SLOPE = mp.mpf(0.01)
FUNCTIONS = {
    "relu": lambda y: max(y, mp.mpf(0)),
    "leaky_relu": lambda y: y if y > 0 else SLOPE * y,
    "abs": abs,
    "sin": mp.sin,
    "sign": mp.sign,
    "erf": mp.erf,
    "gelu": lambda y: y * mp.ncdf(y),
    "tanh": mp.tanh,
    "sigmoid": mp.sigmoid,
    "silu": lambda y: y * mp.sigmoid(y),
    "softplus": lambda y: mp.log1p(mp.exp(y)),
    "identity": lambda y: y,
}
WITHOUT_CLOSED_FORM = {
    "tanh": np.tanh,
    "sigmoid": special.expit,
    "silu": lambda y: y * special.expit(y),
    "softplus": lambda y: np.logaddexp(y, 0),
}


@functools.cache
def _hermite_rule():
    nodes, weights = mp.gauss_quadrature(16, "hermite")
    return [mp.sqrt(2) * x for x in nodes], [w / mp.sqrt(mp.pi) for w in weights]


def _by_hermite(activation, mu, v):
    """E[phi] and E[phi^2], where phi is nearly a polynomial across the Gaussian."""
    nodes, weights = _hermite_rule()
    values = [FUNCTIONS[activation](mu + mp.sqrt(v) * z) for z in nodes]
    return mp.fdot(weights, values), mp.fdot(weights, [value**2 for value in values])


def by_panels(function, mu, v):
    """The mean and variance of a NumPy function that is smooth between multiples of a half."""
    sigma = np.sqrt(v)
    bends = (np.arange(-45, 45.5, 0.5) - mu) / sigma
    edges = np.unique(np.concatenate([np.arange(-10, 10.5, 0.5), bends[abs(bends) < 10]]))
    nodes, weights = np.polynomial.legendre.leggauss(12)
    z = edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2
    weights = np.diff(edges)[:, None] * weights * np.exp(-z * z / 2)
    values = function(mu + sigma * z)
    mean = np.average(values, weights=weights)
    return mean, np.average((values - mean) ** 2, weights=weights)


def _cdf(z):
    return mp.ncdf(max(min(z, 100), -100))


def _owen(h, a):
    """Owen's T. Beyond h = 20 it is below 1e-87."""
    if abs(h) > 20:
        return mp.mpf(0)
    return mp.quad(
        lambda u: mp.exp(-h * h * (1 + u * u) / 2) / (1 + u * u), [0, a], method="gauss-legendre"
    ) / (2 * mp.pi)


def _raw(activation, mu, v):
    sigma = mp.sqrt(v)
    if activation == "identity":
        return mu, mu * mu + v
    if activation in WITHOUT_CLOSED_FORM:
        if v < 0.01 or abs(mu) > 10 * sigma + 45:
            return _by_hermite(activation, mu, v)
        mean, variance = by_panels(WITHOUT_CLOSED_FORM[activation], float(mu), float(v))
        return mp.mpf(mean), mp.mpf(mean) ** 2 + variance
    z = mu / sigma
    r1 = mu * _cdf(z) + sigma * mp.npdf(z)
    r2 = mu * r1 + v * _cdf(z)
    if activation == "relu":
        return r1, r2
    if activation == "leaky_relu":
        return SLOPE * mu + (1 - SLOPE) * r1, SLOPE**2 * (mu * mu + v) + (1 - SLOPE**2) * r2
    if activation == "abs":
        return 2 * r1 - mu, mu * mu + v
    if activation == "sin":
        return mp.exp(-v / 2) * mp.sin(mu), (1 - mp.exp(-2 * v) * mp.cos(2 * mu)) / 2
    if activation == "sign":
        return 2 * _cdf(z) - 1, mp.mpf(1)
    b = 1 / mp.sqrt(1 + 2 * v)
    if activation == "erf":
        return mp.erf(mu * b), 1 - 8 * _owen(mp.sqrt(2) * mu * b, 1 / mp.sqrt(1 + 4 * v))
    h = mu / mp.sqrt(1 + v)
    return mu * _cdf(h) + v * mp.npdf(h) / mp.sqrt(1 + v), (
        (mu * mu + v) * (_cdf(h) - 2 * _owen(h, b))
        + 2 * mu * v * (2 + v) * (1 + v) ** -1.5 * mp.npdf(h) * _cdf(b * h)
        + v * v * b * mp.exp(-((mu * b) ** 2)) / (mp.pi * (1 + v))
    )


def moments(activation, mu, v):
    """E[phi], E[phi^2] and Var[phi]."""
    with mp.workdps(55):
        mu, v = mp.mpf(mu), mp.mpf(v)
        if v == 0:
            value = FUNCTIONS[activation](mu)
            return float(value), float(value**2), 0.0
        first, second = _raw(activation, mu, v)
        return float(first), float(second), float(second - first**2)


def by_quadrature(activation, mu, v):
    """E[phi] and E[phi^2]."""
    phi, sigma = FUNCTIONS[activation], mp.sqrt(v)
    cuts = sorted([0, mu - 10 * sigma, mu, mu + 10 * sigma])
    return [
        float(mp.quad(lambda y, k=k: phi(y) ** k * mp.npdf(y, mu, sigma), cuts)) for k in (1, 2)
    ]
