"""The mean and covariance of a network's output."""

import math
from functools import partial

import torch
from torch import Tensor

from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.reference import arguments, linear, tiles
from widegauss.reference.activations import activation_moments
from widegauss.reference.arguments import Operand


def _covariance(variance: Tensor, weight: Tensor) -> Tensor:
    """weight diag(variance) weight^T, one row of the lower triangle at a time."""
    q = weight.shape[0]
    rows = [
        torch.nn.functional.pad(variance @ (weight[i] * weight[: i + 1]).T, (0, q - 1 - i))
        for i in range(q)
    ]
    lower = torch.stack(rows, -2)
    return lower + lower.tril(-1).mT


def _of_units(
    phi: Activation, diagonal: bool, mu: Tensor, v: Tensor, weight_mean: Tensor, weight_std: Tensor
) -> tuple[Tensor, Tensor]:
    """These hidden units' share of M and Q."""
    first, variance = activation_moments(mu, v, activation=phi, central=True)
    with arguments.no_autocast(mu):
        M = first @ weight_mean.T
        noise = linear.weighted_squares(variance + first.square(), weight_std).expand_as(M)
        if diagonal:
            return M, noise + variance @ weight_mean.square().T
        return M, torch.diag_embed(noise) + _covariance(variance, weight_mean)


def _tile(phi: Activation, diagonal: bool, rows: Tensor, weight: Tensor, inputs: int = 0) -> int:
    """How many units to take at a time."""
    outputs, width = weight.shape
    if phi.kind is None:  # a user's function may have a parameter for each unit
        return width
    products = outputs if diagonal else outputs * outputs // 2
    return tiles.units_in_a_tile(rows, max(math.prod(rows.shape[:-1]), products, inputs))


def output_moments(
    mean: Tensor,
    var: Operand,
    weight_mean: Tensor,
    weight_std: Operand,
    *,
    activation: ActivationLike = "relu",
    bias_mean: Operand | None = None,
    bias_std: Operand | None = None,
    covariance: str = "full",
) -> tuple[Tensor, Tensor]:
    """The twin of `widegauss.output_moments`."""
    mean, var, weight_mean, weight_std, bias_mean, bias_std = arguments.hidden_and_layer(
        mean, var, weight_mean, weight_std, bias_mean, bias_std
    )
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    tiling = tiles.Tiling(
        partial(_of_units, phi, diagonal),
        axes=[-1, -1, -1, -1],
        width=mean.shape[-1],
        tile=_tile(phi, diagonal, mean, weight_mean),
    )
    M, Q = tiles.summed(tiling, mean, var, weight_mean, weight_std)
    return linear.add_bias(M, Q, bias_mean, bias_std)


def network_moments(
    x: Tensor,
    mean0: Tensor,
    std0: Operand,
    mean1: Tensor,
    std1: Operand,
    *,
    activation: ActivationLike = "relu",
    bias_mean0: Operand | None = None,
    bias_std0: Operand | None = None,
    bias_mean1: Operand | None = None,
    bias_std1: Operand | None = None,
    covariance: str = "full",
) -> tuple[Tensor, Tensor]:
    """The twin of `widegauss.network_moments`."""
    (x, mean0, std0, mean1, std1), biases = arguments.network(
        x, mean0, std0, mean1, std1, (bias_mean0, bias_std0, bias_mean1, bias_std1)
    )
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)

    def of_units(mean1: Tensor, std1: Tensor, *first_layer: Tensor) -> tuple[Tensor, Tensor]:
        return _of_units(phi, diagonal, *linear.preactivations(*first_layer), mean1, std1)

    tiling = tiles.Tiling(
        of_units,
        axes=[-1, -1, None, -2, -2, -1, -1],
        width=mean0.shape[0],
        tile=_tile(phi, diagonal, x, mean1, x.shape[-1]),
    )
    M, Q = tiles.summed(tiling, mean1, std1, x, mean0, std0, *biases[:2])
    return linear.add_bias(M, Q, *biases[2:])


def linear_moments(
    mean: Tensor,
    var: Operand,
    weight_mean: Tensor,
    weight_std: Operand,
    *,
    bias_mean: Operand | None = None,
    bias_std: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    return linear.propagate(
        linear.plain_product, mean, var, weight_mean, weight_std, bias_mean, bias_std
    )
