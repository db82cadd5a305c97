"""The mean and covariance of a network's output."""

import torch
from torch import Tensor

from widegauss.activations import Activation
from widegauss.reference import arguments, linear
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


def output_moments(
    mean: Tensor,
    var: Operand,
    weight_mean: Tensor,
    weight_std: Operand,
    *,
    activation: str | Activation = "relu",
    bias_mean: Operand | None = None,
    bias_std: Operand | None = None,
    covariance: str = "full",
) -> tuple[Tensor, Tensor]:
    """The twin of `widegauss.output_moments`."""
    mean, var, weight_mean, weight_std, bias_mean, bias_std = arguments.hidden_and_layer(
        mean, var, weight_mean, weight_std, bias_mean, bias_std
    )
    first, variance = activation_moments(mean, var, activation=activation, central=True)
    with arguments.no_autocast(mean):
        M = first @ weight_mean.T
        noise = linear.weighted_squares(variance + first.square(), weight_std).expand_as(M)
        if arguments.is_diagonal(covariance):
            Q = noise + variance @ weight_mean.square().T
        else:
            Q = torch.diag_embed(noise) + _covariance(variance, weight_mean)
    return linear.add_bias(M, Q, bias_mean, bias_std)


def network_moments(
    x: Tensor,
    mean0: Tensor,
    std0: Operand,
    mean1: Tensor,
    std1: Operand,
    *,
    activation: str | Activation = "relu",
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
    mu, v = linear.preactivations(x, mean0, std0, *biases[:2])
    return output_moments(
        mu,
        v,
        mean1,
        std1,
        activation=activation,
        bias_mean=biases[2],
        bias_std=biases[3],
        covariance=covariance,
    )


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
