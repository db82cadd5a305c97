"""The activations' moments in mpmath, from the textbook forms at a precision that absorbs their
cancellation. `by_quadrature` checks those forms against the definition."""

import mpmath as mp

SLOPE = mp.mpf(0.01)
FUNCTIONS = {
    "relu": lambda y: max(y, mp.mpf(0)),
    "leaky_relu": lambda y: y if y > 0 else SLOPE * y,
    "abs": abs,
    "sin": mp.sin,
    "sign": mp.sign,
    "erf": mp.erf,
    "gelu": lambda y: y * mp.ncdf(y),
}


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
