"""The mean and covariance of a network's output."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from widegauss._utils.precision import no_autocast
from widegauss.activations import Activation
from widegauss.formulas import linear, pieces, tiles
from widegauss.formulas.activation import activation_moments

_IDENTITY = Activation("identity")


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
    first, variance = activation_moments(mu, v, phi, central=True)
    with no_autocast(mu):
        M = first @ weight_mean.T
        noise = linear.weighted_squares(variance + first.square(), weight_std).expand_as(M)
        if diagonal:
            return M, noise + variance @ weight_mean.square().T
        return M, torch.diag_embed(noise) + _covariance(variance, weight_mean)


def _tile(diagonal: bool, rows: Tensor, weight: Tensor, inputs: int = 0) -> int:
    """How many units to take at a time."""
    outputs = len(weight)
    products = outputs if diagonal else outputs * outputs // 2
    return tiles.units_in_a_tile(rows, max(math.prod(rows.shape[:-1]), products, inputs))


def output_moments(
    mean: Tensor,
    var: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    phi: Activation,
    diagonal: bool,
) -> tuple[Tensor, ...]:
    """M and Q, from the preactivations."""
    if phi.kind is None:  # a user's function may have a parameter for each unit, so gets them all
        mean, var = activation_moments(mean, var, phi, central=True)
        phi = _IDENTITY
    tiling = tiles.Tiling(
        partial(_of_units, phi, diagonal),
        axes=[-1, -1, -1, -1],
        width=mean.shape[-1],
        tile=_tile(diagonal, mean, weight_mean),
    )
    return tiles.summed(tiling, mean, var, weight_mean, weight_std)


def _has_own_rows(phi: Activation, x: Tensor) -> bool:
    """Whether `x` is one row, or the activation has a slope for each row of it."""
    tensors = phi.function.parameters() if isinstance(phi.function, nn.Module) else []
    return x.dim() < 2 or any(t.dim() >= x.dim() and len(t) > 1 for t in tensors)


def network_moments(
    x: Tensor,
    mean0: Tensor,
    std0: Tensor,
    mean1: Tensor,
    std1: Tensor,
    bias_mean0: Tensor | None,
    bias_std0: Tensor | None,
    phi: Activation,
    diagonal: bool,
) -> tuple[Tensor, ...]:
    """M and Q, from the input."""

    def of_rows(x: Tensor, mean1: Tensor, std1: Tensor, *below: Tensor) -> tuple[Tensor, ...]:
        return output_moments(*linear.preactivations(x, *below), mean1, std1, phi, diagonal)

    if phi.kind is None:
        row = x.new_zeros(()).expand(1, *x.shape[1:-1], len(mean0))
        step = pieces.rows_in_a_piece(row)
        if step < math.inf and _has_own_rows(phi, x):
            step = math.inf
        weights = (mean1, std1, mean0, std0, bias_mean0, bias_std0)
        return pieces.by_rows(of_rows, [x], weights, phi=phi, row=row, step=step)

    def of_units(mean1: Tensor, std1: Tensor, *first_layer: Tensor) -> tuple[Tensor, Tensor]:
        return _of_units(phi, diagonal, *linear.preactivations(*first_layer), mean1, std1)

    tiling = tiles.Tiling(
        of_units,
        axes=[-1, -1, None, -2, -2, -1, -1],
        width=mean0.shape[0],
        tile=_tile(diagonal, x, mean1, x.shape[-1]),
    )
    return tiles.summed(tiling, mean1, std1, x, mean0, std0, bias_mean0, bias_std0)
