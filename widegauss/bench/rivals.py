"""The plain-torch forms that the fused ops are timed against.

They are written for speed alone: the variance is the cheap difference of raw moments, and nothing
guards a variance of 0. `widegauss.reference` does both properly, and is slower.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from widegauss._utils.precision import widened
from widegauss.activations import resolve

Moments = tuple[Tensor, Tensor]
Covariance = Callable[[Tensor, Tensor], Tensor]


def activation_moments(mu: Tensor, v: Tensor, activation: str) -> Moments:
    """E[phi] and E[phi^2]. For other activations than relu and sin, by the reference's formulas."""
    if activation not in ("relu", "sin"):
        moments = torch.broadcast_tensors(mu.to(widened(mu.dtype)), v.to(widened(v.dtype)))
        mean, variance, _ = resolve(activation).moments(*moments)
        return mean.to(mu.dtype), (variance + mean * mean).to(mu.dtype)
    if activation == "sin":
        damp, sin = torch.exp(-0.5 * v), torch.sin(mu)
        fourth = damp.square().square()
        return damp * sin, 0.5 + fourth * (sin * sin - 0.5)
    sigma = v.sqrt()
    t = mu / sigma * math.sqrt(0.5)
    mass = 0.5 + 0.5 * torch.erf(t)
    first = mu * mass + sigma * torch.exp(-t * t) * (2 * math.pi) ** -0.5
    return first, mu * first + v * mass


def by_pairs(variance: Tensor, weight: Tensor) -> Tensor:
    """One matrix product with the q (q + 1) / 2 products of two rows of the weights."""
    q = weight.shape[0]
    index = torch.arange(q, device=weight.device)
    high, low = torch.maximum(index[:, None], index), torch.minimum(index[:, None], index)
    rows, columns = torch.tril_indices(q, q, device=weight.device)
    pairs = weight.index_select(0, rows) * weight.index_select(0, columns)
    return (variance @ pairs.T)[:, high * (high + 1) // 2 + low]


def by_broadcast(variance: Tensor, weight: Tensor) -> Tensor:
    """Through a batch x classes x width tensor, as the paper's code does."""
    return (variance[:, None] * weight) @ weight.T


def diagonal_only(variance: Tensor, weight: Tensor) -> Tensor:
    return variance @ weight.square().T


def output_moments(
    mu: Tensor,
    v: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    *,
    activation: str,
    covariance: Covariance = by_pairs,
) -> Moments:
    first, second = activation_moments(mu, v, activation)
    noise = second @ weight_std.square().T
    spread = covariance(second - first * first, weight_mean)
    return first @ weight_mean.T, spread + (noise if spread.dim() == 2 else torch.diag_embed(noise))


def network_moments(
    x: Tensor,
    mean0: Tensor,
    std0: Tensor,
    mean1: Tensor,
    std1: Tensor,
    *,
    activation: str,
    covariance: Covariance = by_pairs,
) -> Moments:
    if std0.dim() == 0:
        v = x.square().sum(1, keepdim=True) * std0.square()
    else:
        v = x.square() @ std0.square().T
    return output_moments(x @ mean0.T, v, mean1, std1, activation=activation, covariance=covariance)
