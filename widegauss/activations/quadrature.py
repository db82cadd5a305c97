"""The moments of any elementwise function, by composite Gauss-Legendre quadrature.

One set of panels follows the Gaussian, and another the function: it ends at the inputs where the
usual activations bend or break. So the rule holds whether the Gaussian is narrow or wide. The
panels move with mu and v, so autograd's derivatives count a jump at one of those inputs too.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from widegauss._utils.transforms import values_can_be_read
from widegauss.activations.closed_forms import Moments

_REACH = 8.5  # deviations; the mass beyond is 2e-17
_DEVIATIONS = (-_REACH, -6.0, -4.0, -2.0, 0.0, 2.0, 4.0, 6.0, _REACH)
_BREAKS = (-16.0, -6.0, -3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 6.0, 16.0)
_NODES, _WEIGHTS = (part.tolist() for part in np.polynomial.legendre.leggauss(6))


def _leading(values: tuple[float, ...] | list[float], like: Tensor) -> Tensor:
    """`values` along a new first dimension, ready to broadcast with `like`."""
    column = torch.tensor(values, dtype=like.dtype, device=like.device)
    return column.reshape(-1, *[1] * like.dim())


def _rule(mu: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes, in deviations from mu, and weights that sum to 1. Both are [nodes, *mu.shape]."""
    offsets = _leading(_BREAKS, mu) - mu
    inside = offsets.abs() < _REACH * sigma
    breaks = torch.where(inside, offsets / torch.where(inside, sigma, 1.0), _REACH)
    edges = torch.cat([_leading(_DEVIATIONS, mu).expand(-1, *mu.shape), breaks]).sort(0).values
    centres, halves = (edges[1:] + edges[:-1]) / 2, (edges[1:] - edges[:-1]) / 2
    z = (centres + halves * _leading(_NODES, halves)).flatten(0, 1)
    weights = (halves * _leading(_WEIGHTS, halves)).flatten(0, 1) * torch.exp(-0.5 * z * z)
    return z, weights / weights.sum(0)


def _apply(function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    values = function(y.clone())  # it may work in place
    if not isinstance(values, Tensor) or values.shape != y.shape:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"activation is {function!r}, which turned a tensor of shape {tuple(y.shape)} into "
            f"{found}, but must work on each element"
        )
    return values.to(y.dtype)


def _check_elementwise(function: Callable[[Tensor], Tensor], like: Tensor) -> None:
    """Refuses a function that mixes elements or draws random numbers, as far as one trial shows."""
    if not values_can_be_read(like):
        return
    shape = (32, *(like.shape[1:] if like.dim() > 1 else like.shape))
    index = torch.arange(torch.Size(shape).numel(), device=like.device).reshape(shape)
    y, kept = 2 * index.sin().to(like.dtype), index.square() % 11 < 4
    with torch.no_grad():
        before, after = _apply(function, y), _apply(function, torch.where(kept, y, y + 1))
    if not torch.allclose(before[kept], after[kept], rtol=1e-4, atol=0, equal_nan=True):
        raise ValueError(
            f"activation is {function!r}, which mixes elements or is random, "
            "but must be a fixed function of each element"
        )


def moments(function: Callable[[Tensor], Tensor], mu: Tensor, v: Tensor) -> Moments:
    _check_elementwise(function, mu)
    spread = v > 0
    safe_sigma = torch.where(spread, v, 1.0).sqrt()
    sigma = torch.where(spread, safe_sigma, 0.0)
    z, weights = _rule(mu, sigma)
    y = mu + sigma * z
    # The nodes join the batch, so a function with a parameter for each channel finds its channels.
    values = _apply(function, y.flatten(0, 1) if mu.dim() > 1 else y).reshape(y.shape)
    # Sums of differences from one of the values round less, and are exact where v is 0.
    centre = values.gather(0, weights.argmax(0, keepdim=True))[0].detach()
    shift = (weights * (values - centre)).sum(0)
    deviations = values - centre - shift
    variance = (weights * deviations.square()).sum(0)
    slope = (weights * deviations * z).sum(0) / safe_sigma  # Stein's identity
    return Moments(centre + shift, variance, slope)
