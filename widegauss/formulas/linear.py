"""Moments through a dense layer of Gaussian weights."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from widegauss._utils.precision import no_autocast

Product = Callable[[Tensor, Tensor, bool], Tensor]


def nan_if_negative(var: Tensor) -> Tensor:
    """As a factor, the NaN reaches the gradients too."""
    return var * torch.where(var < 0, math.nan, 1.0)


def dense(x: Tensor, weight: Tensor, squared: bool) -> Tensor:
    """x @ weight^T, or x @ (weight^2)^T."""
    with no_autocast(x):
        return x @ (weight.square() if squared else weight).T


def weighted_squares(squares: Tensor, std: Tensor, product: Product = dense) -> Tensor:
    """squares @ (std^2)^T, with no matrix product if `std` is a number, a row or a column.

    Where the units share the result, its last dimension is 1.
    """
    std = torch.atleast_2d(std)
    if std.shape[1] == 1:
        return squares.sum(-1, keepdim=True) * std[:, 0].square()
    return product(squares, std, True)


def preactivations(
    x: Tensor,
    mean: Tensor,
    std: Tensor,
    bias_mean: Tensor | None = None,
    bias_std: Tensor | None = None,
    *,
    product: Product = dense,
) -> tuple[Tensor, Tensor]:
    """mu and v of the layer's outputs for a known input. v broadcasts to mu."""
    mu, v = product(x, mean, False), weighted_squares(x.square(), std, product)
    return (mu if bias_mean is None else mu + bias_mean), (
        v if bias_std is None else v + bias_std.square()
    )


def add_bias(
    M: Tensor, Q: Tensor, bias_mean: Tensor | None, bias_std: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Adds an independent Gaussian to each output. Q is full, or a diagonal of M's shape."""
    if bias_std is not None:
        variance = bias_std.square().expand(M.shape[-1])
        Q = Q + (variance if Q.dim() == M.dim() else torch.diag_embed(variance))
    return (M if bias_mean is None else M + bias_mean), Q


def linear_moments(
    mean: Tensor, var: Tensor, weight_mean: Tensor, weight_std: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs' means and variances, for independent inputs [rows, n]."""
    var = nan_if_negative(var)
    noise = weighted_squares(var + mean.square(), weight_std)
    return dense(mean, weight_mean, False), dense(var, weight_mean, True) + noise
