"""From mu and v to M and Q, and back: in the fused kernel, or on the BLAS for many outputs.

These run inside the ops `output_moments` and `tiled_network_moments`.
"""

from typing import Any

from torch import Tensor

from widegauss.ops import products
from widegauss.reference.arguments import no_autocast

# From this many outputs on, a diagonal Q is left to the BLAS. The CPU's figure is measured.
BLAS_OUTPUTS = {"cpu": 256, "cuda": 32}


def is_for_the_blas(mu: Tensor, weight_mean: Tensor, diagonal: bool) -> bool:
    if not diagonal or mu.dtype != weight_mean.dtype:  # only the kernel reads 16 bits
        return False
    return weight_mean.shape[0] >= BLAS_OUTPUTS["cpu" if mu.is_cpu else "cuda"]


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
    hidden = ops.activation_moments.default(mu, v, kind, parameter, True)
    with no_autocast(mu):
        return products.linear_moments(ops, *hidden, weight_mean, products.compact(weight_std))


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
    hidden_needs, wants_std = needs & 0b11, needs & 0b1000
    hidden = ops.activation_moments.default(mu, v, kind, parameter, True)
    layer = (weight_mean, weight_std if wants_std else products.compact(weight_std))
    with no_autocast(mu):
        if not hidden_needs:
            return products.linear_moments_backward(ops, by_M, by_Q, *hidden, *layer, needs)
        by_mean, by_var, *by_layer = products.linear_moments_backward(
            ops, by_M, by_Q, *hidden, *layer, needs | 0b11
        )
    by_hidden = ops.activation_moments_backward.default(
        by_mean, by_var, mu, v, kind, parameter, True, hidden_needs
    )
    return [*by_hidden, *by_layer]
