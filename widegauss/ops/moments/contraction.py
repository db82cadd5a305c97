"""From mu and v to M and Q, and back: in the fused kernel, or on the BLAS for many outputs.

These run inside the ops `output_moments` and `tiled_network_moments`.
"""

import math
from typing import Any

from torch import Tensor

from widegauss.ops import products
from widegauss.reference.arguments import no_autocast

# From this many outputs on, Q is left to the BLAS. The CPU's figures are measured: its kernel
# does half the arithmetic of a full product, and stays ahead.
DIAGONAL_OUTPUTS = {"cpu": 256, "cuda": 32}
FULL_OUTPUTS = {"cpu": math.inf, "cuda": 64}


def is_for_the_blas(mu: Tensor, weight_mean: Tensor, diagonal: bool) -> bool:
    """Hidden moments in 16 bits stay with the kernel, which reads them in place."""
    least = (DIAGONAL_OUTPUTS if diagonal else FULL_OUTPUTS)["cpu" if mu.is_cpu else "cuda"]
    return weight_mean.shape[0] >= least and mu.dtype == weight_mean.dtype


def contract(
    ops: Any,
    mu: Tensor,
    v: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    kind: int,
    parameter: float,
    diagonal: bool,
) -> Any:
    if not is_for_the_blas(mu, weight_mean, diagonal):
        return ops.output_moments.default(mu, v, weight_mean, weight_std, kind, parameter, diagonal)
    mean, var = ops.activation_moments.default(mu, v, kind, parameter, True)
    with no_autocast(mu):
        M, D = products.linear_moments(ops, mean, var, weight_mean, products.compact(weight_std))
        return M, (D if diagonal else products.covariance(ops, var, weight_mean, D))


def contract_backward(
    ops: Any,
    by_M: Tensor,
    by_Q: Tensor,
    mu: Tensor,
    v: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    kind: int,
    parameter: float,
    diagonal: bool,
    needs: int,
) -> Any:
    if not is_for_the_blas(mu, weight_mean, diagonal):
        return ops.output_moments_backward.default(
            by_M, by_Q, mu, v, weight_mean, weight_std, kind, parameter, diagonal, needs
        )
    hidden_needs, wants_weight, wants_std = needs & 0b11, needs & 0b100, needs & 0b1000
    mean, var = ops.activation_moments.default(mu, v, kind, parameter, True)
    by_D = by_Q if diagonal else by_Q.diagonal(0, 1, 2)
    std = weight_std if wants_std else products.compact(weight_std)
    with no_autocast(mu):
        by_mean, by_var, *by_layer = products.linear_moments_backward(
            ops, by_M, by_D, mean, var, weight_mean, std, needs | 0b11
        )
        if not diagonal:
            by_weight = by_layer[0] if wants_weight else None
            products.covariance_backward(by_Q, var, weight_mean, by_var, by_weight)
    by_hidden = ops.activation_moments_backward.default(
        by_mean, by_var, mu, v, kind, parameter, True, hidden_needs
    )
    return [*by_hidden, *by_layer]
