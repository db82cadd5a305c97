"""Moments of y clamped between two limits, in plain torch. csrc/math/hardtanh.h has the forms."""

import torch
from torch import Tensor

from widegauss.activations.closed_forms import GAUSS_LEGENDRE, Moments, density, distance, tail


def moments(mu: Tensor, v: Tensor, low: float, high: float) -> Moments:
    """Worked out from the limit that is nearer to mu, as if that were the lower one."""
    largest = torch.finfo(mu.dtype).max / 2  # an infinite limit would put NaN in the gradients
    lower, upper = (mu.new_full((), min(max(end, -largest), largest)) for end in (low, high))
    mirrored = upper - mu < mu - lower
    flip = torch.where(mirrored, -1.0, 1.0).to(mu.dtype)
    near, far = torch.where(mirrored, upper, lower), torch.where(mirrored, lower, upper)
    gap = flip * (near - mu)
    outside = gap > 0
    side, sigma, t = distance(gap, v)
    a, b = side * t, distance(flip * (far - mu), v)[2]
    beyond_near, beyond_far = tail(t), tail(b)

    # Limits that are over a deviation apart: the difference of two relus.
    rho_near, rho_far = density(t) - t * beyond_near, density(b) - b * beyond_far
    shift = rho_near - rho_far
    between = torch.where(outside, beyond_near, 1 - beyond_near) - beyond_far
    share = between - t * rho_near - torch.where(outside, b - 2 * t, b) * rho_far - shift.square()
    offset = torch.where(v > 0, sigma * shift, beyond_near * gap)
    mean = torch.where(outside, near, mu) + flip * offset

    # Closer ones: quadrature for x = (phi - near) / length.
    close = (v > 0) & (upper - lower <= sigma)
    length = torch.where(close, upper - lower, 0.0)
    width = length / torch.where(close, sigma, 1.0)
    mass, x, x_squared = torch.zeros_like(mu), beyond_far, beyond_far
    for node, weight in GAUSS_LEGENDRE[mu.dtype]:
        part = weight * width * density(a + width * node)
        mass, x, x_squared = mass + part, x + node * part, x_squared + node * node * part

    variance = torch.where(close, length.square() * (x_squared - x.square()), v * share)
    return Moments(
        torch.where(close, near + flip * length * x, mean),
        torch.where(variance < 0, 0.0, variance),
        torch.where(close, mass, between),
    )
