"""The activations' moments in mpmath, from the textbook forms at a precision that absorbs their
cancellation, or from fine fixed rules where there is no such form. `by_quadrature` checks both
against the definition."""

import functools
import math

import mpmath as mp
import numpy as np
from scipy import special

SLOPE = mp.mpf(0.01)
SELU_SCALE, SELU_ALPHA = 1.0507009873554804934193349852946, 1.6732632423543772848170429916717
# scale y on the right, and depth expm1(y / length) on the left
EXPONENTIAL = {
    "elu": (1, 1, 1),
    "celu": (1, 1, 1),
    "selu": (SELU_SCALE, SELU_SCALE * SELU_ALPHA, 1),
    **{("elu", alpha): (1, alpha, 1) for alpha in (-2.5, 0.0, 0.1, 300.0)},
    **{("celu", alpha): (1, alpha, alpha) for alpha in (0.003, 0.7, 200.0)},
}
_LIMITS = [
    (-0.3, 1.7),
    (3.0, 3 + 2**-10),
    (-500.0, -0.75),
    (0.0, 1.0),
    (-np.inf, 3.0),
    (-0.75, np.inf),
]
CLAMPED = {"relu6": (0, 6), "hardtanh": (-1, 1), **{("hardtanh", pair): pair for pair in _LIMITS}}
# The name and the parameter of each that is not at its default.
VARIANTS = [key for key in (*EXPONENTIAL, *CLAMPED) if isinstance(key, tuple)]


def _exponential(scale, depth, length, y):
    return scale * y if y > 0 else depth * mp.expm1(y / length)


def _clamped(low, high, y):
    return min(max(y, mp.mpf(low)), mp.mpf(high))


def _cubic(y):
    return (y + 0.044715 * y**3) * (8 / math.pi) ** 0.5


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
    "gelu_tanh": lambda y: y * mp.sigmoid(_cubic(y)),
    **{key: functools.partial(_exponential, *numbers) for key, numbers in EXPONENTIAL.items()},
    **{key: functools.partial(_clamped, *limits) for key, limits in CLAMPED.items()},
}
WITHOUT_CLOSED_FORM = {
    "tanh": np.tanh,
    "sigmoid": special.expit,
    "silu": lambda y: y * special.expit(y),
    "softplus": lambda y: np.logaddexp(y, 0),
    "gelu_tanh": lambda y: y * special.expit(_cubic(y)),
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


def _raw_clamped(low, high, mu, sigma):
    low, high = (mp.mpf(min(max(limit, -1e9), 1e9)) for limit in (low, high))
    a, b = (low - mu) / sigma, (high - mu) / sigma
    mass, drop = _cdf(b) - _cdf(a), mp.npdf(a) - mp.npdf(b)
    first = mu * mass + sigma * drop
    second = mu * first + sigma * (low * mp.npdf(a) - high * mp.npdf(b)) + sigma**2 * mass
    return [
        inside + low**k * _cdf(a) + high**k * _cdf(-b) for k, inside in ((1, first), (2, second))
    ]


def _raw_exponential(scale, depth, length, mu, v):
    scale, depth, m, s = mp.mpf(scale), mp.mpf(depth), mu / length, mp.sqrt(v) / length
    e0, e1, e2 = (mp.exp(k * m + (k * s) ** 2 / 2) * mp.ncdf(-m / s - k * s) for k in range(3))
    r1, r2 = _raw("relu", mu, v)
    return scale * r1 + depth * (e1 - e0), scale**2 * r2 + depth**2 * (e2 - 2 * e1 + e0)


def _raw(activation, mu, v):
    sigma = mp.sqrt(v)
    if activation in CLAMPED:
        return _raw_clamped(*CLAMPED[activation], mu, sigma)
    if activation in EXPONENTIAL:
        return _raw_exponential(*EXPONENTIAL[activation], mu, v)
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
    kinks = [limit for limit in CLAMPED.get(activation, [0]) if abs(limit - mu) < 10 * sigma]
    cuts = sorted([*kinks, mu - 10 * sigma, mu, mu + 10 * sigma])
    return [
        float(mp.quad(lambda y, k=k: phi(y) ** k * mp.npdf(y, mu, sigma), cuts)) for k in (1, 2)
    ]
