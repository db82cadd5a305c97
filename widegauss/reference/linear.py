"""Moments through a dense Gaussian layer. These are matrix products, left to the BLAS."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from widegauss.reference import arguments

Product = Callable[[Tensor, Tensor, bool], Tensor]


def plain_product(x: Tensor, weight: Tensor, squared: bool) -> Tensor:
    """x @ weight^T, or x @ (weight^2)^T."""
    return x @ (weight.square() if squared else weight).T


def weighted_squares(squares: Tensor, std: Tensor, product: Product = plain_product) -> Tensor:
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
    product: Product = plain_product,
) -> tuple[Tensor, Tensor]:
    """mu and v of the layer's outputs for a known input. v broadcasts to mu."""
    with arguments.no_autocast(x):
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


def propagate(product: Product, *operands: Any) -> tuple[Tensor, Tensor]:
    """`linear_moments` of its six arguments, with the given matrix product."""
    mean, var, weight_mean, weight_std, bias_mean, bias_std = arguments.hidden_and_layer(*operands)
    shape = (*mean.shape[:-1], weight_mean.shape[0])
    var = arguments.nan_if_negative(var).expand_as(mean)
    mean, var = arguments.rows_of(mean), arguments.rows_of(var)
    with arguments.no_autocast(mean):
        noise = weighted_squares(var + mean.square(), weight_std, product)
        centre, spread = product(mean, weight_mean, False), product(var, weight_mean, True) + noise
        return add_bias(centre.reshape(shape), spread.reshape(shape), bias_mean, bias_std)
