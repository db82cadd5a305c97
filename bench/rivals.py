"""The plain-torch forms of the ops that `widegauss bench` does not time, written for speed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.bench.rivals import Moments


def linear_moments(mean: Tensor, var: Tensor, weight_mean: Tensor, weight_std: Tensor) -> Moments:
    noise = (var + mean.square()) @ weight_std.square().T
    return mean @ weight_mean.T, var @ weight_mean.square().T + noise


def conv_moments(mean: Tensor, var: Tensor, weight_mean: Tensor, weight_std: Tensor) -> Moments:
    convolve = functional.conv2d
    noise = convolve(var + mean.square(), weight_std.square())
    return convolve(mean, weight_mean), convolve(var, weight_mean.square()) + noise


def average_of_four(mean: Tensor, var: Tensor) -> Moments:
    return functional.avg_pool2d(mean, 2), functional.avg_pool2d(var, 2, divisor_override=16)


def expected_gaussian_nll(M: Tensor, D: Tensor, target: Tensor, noise_var: float) -> Tensor:
    squared_error = ((target - M).square() + D).sum(1)
    return squared_error / (2 * noise_var) + M.shape[1] * math.log(2 * math.pi * noise_var) / 2


def one_draw(M: Tensor, *spread: Tensor) -> Tensor:
    """`spread` is the variances, a covariance, or a factor and a diagonal."""
    if len(spread) == 2:
        factor, diagonal = spread
        shared = factor @ torch.randn_like(factor[:, 0])[..., None]
        return one_draw(M + shared[..., 0], diagonal)
    if spread[0].shape == M.shape:
        return torch.addcmul(M, spread[0].sqrt(), torch.randn_like(M))
    return M + (torch.linalg.cholesky(spread[0]) @ torch.randn_like(M)[..., None])[..., 0]


def on_one_draw(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *moments: function(one_draw(*moments))


def local_reparameterisation(x: Tensor, *weights: Tensor) -> Tensor:
    """One draw of a relu network's outputs. `weights` are each layer's means and deviations."""
    for layer, (mean, std) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        x = x.relu() if layer else x
        x = one_draw(x @ mean.T, x.square() @ std.square().T)
    return x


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
