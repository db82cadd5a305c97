"""The plain-torch forms that the fused ops are timed against.

They are written for speed alone: the variance is the cheap difference of raw moments, and nothing
guards a variance of 0. `widegauss.reference` does both properly, and is slower.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Moments = tuple[Tensor, Tensor]
Covariance = Callable[[Tensor, Tensor], Tensor]


def activation_moments(mu: Tensor, v: Tensor, activation: str) -> Moments:
    """E[phi] and E[phi^2]."""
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


def linear_moments(mean: Tensor, var: Tensor, weight_mean: Tensor, weight_std: Tensor) -> Moments:
    noise = (var + mean.square()) @ weight_std.square().T
    return mean @ weight_mean.T, var @ weight_mean.square().T + noise


def gaussian_kl(mean: Tensor, std: Tensor, prior_mean: Tensor, prior_std: Tensor) -> Tensor:
    ratio, shift = std / prior_std, (mean - prior_mean) / prior_std
    return (0.5 * (ratio.square() + shift.square() - 1) - ratio.log()).sum()


def binary_error(M: Tensor, Q: Tensor, target: Tensor) -> Tensor:
    lead = (M[:, 0] - M[:, 1]) * (1 - 2 * target)
    return torch.special.ndtr(-lead * (Q[:, 0, 0] + Q[:, 1, 1] - Q[:, 0, 1] - Q[:, 1, 0]).rsqrt())


def sampled_error(
    M: Tensor, Q: Tensor, target: Tensor, draws: int = 10_000, rows: int = 256
) -> Tensor:
    """The paper's estimator: draw the other classes, and integrate the labelled one exactly.

    It takes `rows` examples at a time; a few keep their draws in the cache.
    """
    q = M.shape[1]
    order = (target[:, None] + 1 + torch.arange(q, device=M.device)) % q  # the label comes last
    M = M.gather(1, order)
    Q = Q.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    factor = torch.linalg.cholesky(Q)
    # One set of draws serves the whole batch, which leaves each example's error as it was.
    noise = torch.randn(q - 1, draws, device=M.device, dtype=M.dtype)
    gaps = torch.cat(
        [factor[:, :-1, :-1] - factor[:, -1:, :-1], (M[:, :-1] - M[:, -1:])[..., None]], 2
    )
    gaps = gaps / factor[:, -1:, -1:]
    noise = torch.nn.functional.pad(noise, (0, 0, 0, 1), value=1.0)
    return torch.cat(
        [torch.special.ndtr((some @ noise).max(1).values).mean(1) for some in gaps.split(rows)]
    )
