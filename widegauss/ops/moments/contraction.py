"""From the preactivations' mu and v to M and Q, and back.

Few outputs go through the fused kernel, and many through matrix products. These functions are the
kernels of the ops `output_moments`, `linear_moments` and `tiled_network_moments`. A deviation here
is a matrix, and may have one row or one column, which saves a product.
"""

import math
from typing import Any

import torch
from torch import Tensor

from widegauss.ops._backward import call_backward
from widegauss.ops._library import Gradients, Needs
from widegauss.ops.products import empty, in_float32, product

# From this many outputs on, Q comes from matrix products. The CPU's figures are measured: its
# kernel does half the arithmetic of a full product, and stays ahead.
DIAGONAL_OUTPUTS = {"cpu": 144, "cuda": 32}
FULL_OUTPUTS = {"cpu": math.inf, "cuda": 64}


def has_many_outputs(weight_mean: Tensor, diagonal: bool) -> bool:
    least = DIAGONAL_OUTPUTS if diagonal else FULL_OUTPUTS
    return weight_mean.shape[0] >= least["cpu" if weight_mean.is_cpu else "cuda"]


def uses_products(mu: Tensor, weight_mean: Tensor, diagonal: bool) -> bool:
    """Hidden moments in 16 bits stay with the fused kernel, which reads them in place."""
    return has_many_outputs(weight_mean, diagonal) and mu.dtype == weight_mean.dtype


def fake_moments(rows: int, weight: Tensor, diagonal: bool) -> tuple[Tensor, Tensor]:
    """An empty M and Q."""
    q = weight.shape[0]
    return weight.new_empty(rows, q), weight.new_empty((rows, q) if diagonal else (rows, q, q))


def compact(tensor: Tensor) -> Tensor:
    """Undoes `expand`."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]


def summed_like(matrix: Tensor, columns: int) -> Tensor:
    """Its rows' sums if `columns` is 1, for a product with a deviation that they share."""
    return matrix.sum(1, keepdim=True) if columns == 1 else matrix


def diagonal_moments(
    kernels: Any, mean: Tensor, var: Tensor, weight_mean: Tensor, weight_std: Tensor
) -> tuple[Tensor, Tensor]:
    """The means M and variances D of a dense layer's outputs."""
    second = summed_like(torch.addcmul(var, mean, mean), weight_std.shape[1])
    D = product(kernels, var, weight_mean.T, square=True)
    if weight_std.shape[0] == 1:
        D += product(kernels, second, weight_std.T, square=True)
    else:
        product(kernels, second, weight_std.T, square=True, out=D, add=True)
    return product(kernels, mean, weight_mean.T), D


def diagonal_moments_backward(
    kernels: Any,
    grad_M: Tensor,
    grad_D: Tensor,
    mean: Tensor,
    var: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    *,
    needs: Needs,
    out: Gradients = (None, None),
) -> list[Any]:
    """`out` may give room for the gradients of the weights' means and deviations."""
    needs_mean, needs_var, needs_weight, needs_std = needs
    grad_mean = grad_var = grad_weight = grad_std = None
    grad_noise = summed_like(grad_D, weight_std.shape[0])
    if needs_weight:
        grad_weight = product(kernels, grad_D.T, var, scale=2, times=weight_mean, out=out[0])
        product(kernels, grad_M.T, mean, out=grad_weight, add=True)
    if needs_std:
        second = summed_like(torch.addcmul(var, mean, mean), weight_std.shape[1])
        grad_std = product(kernels, grad_noise.T, second, scale=2, times=weight_std, out=out[1])
        del second
    if needs_mean or needs_var:
        grad_second = product(kernels, grad_noise, weight_std, square=True)
    if needs_mean:
        grad_mean = product(kernels, grad_M, weight_mean).addcmul_(grad_second, mean, value=2)
    if needs_var:
        grad_var = grad_second.expand_as(var).contiguous()
        product(kernels, grad_D, weight_mean, square=True, out=grad_var, add=True)
    return [grad_mean, grad_var, grad_weight, grad_std]


def _row_groups(var: Tensor, weight: Tensor) -> list[slice]:
    """Each group's copies of the weights take about 2^26 entries."""
    size = max(2**26 // max(weight.numel(), 1), 1)
    return [slice(first, first + size) for first in range(0, len(var), size)]


def covariance(kernels: Any, var: Tensor, weight: Tensor, diagonal: Tensor) -> Tensor:
    """weight diag(var) weight^T for each row of `var`, with `diagonal` in place of its own."""
    Q = empty(kernels, var, len(var), len(weight), len(weight))
    for rows in _row_groups(var, weight):
        weighted = (var[rows, None] * weight).flatten(0, 1)
        below = product(kernels, weighted, weight.T).view_as(Q[rows]).tril_(-1)
        torch.add(below, below.mT, out=Q[rows])
    Q.diagonal(0, 1, 2).copy_(diagonal)
    return Q


def covariance_backward(
    kernels: Any,
    grad_Q: Tensor,
    var: Tensor,
    weight: Tensor,
    grad_var: Tensor,
    grad_weight: Tensor | None,
) -> None:
    """Adds the gradients that come through the entries off the diagonal."""
    for rows in _row_groups(var, weight):
        symmetric = grad_Q[rows] + grad_Q[rows].mT
        symmetric.diagonal(0, 1, 2).zero_()
        pulled = product(kernels, symmetric.flatten(0, 1), weight).unflatten(0, symmetric.shape[:2])
        if grad_weight is not None:
            grad_weight += (pulled * var[rows, None]).sum(0)
        grad_var[rows].add_(pulled.mul_(weight).sum(1), alpha=0.5)


def contract(
    kernels: Any,
    mu: Tensor,
    v: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    kind: int,
    parameter: float,
    diagonal: bool,
) -> Any:
    """M and Q."""
    if not uses_products(mu, weight_mean, diagonal):
        layer = (mu, v, weight_mean, weight_std)
        return kernels.output_moments.default(*layer, kind, parameter, diagonal)
    if not diagonal:  # rounded factors would not give a positive semi-definite Q
        kernels = in_float32(kernels)
    mean, var = kernels.activation_moments.default(mu, v, kind, parameter, True)
    M, D = diagonal_moments(kernels, mean, var, weight_mean, compact(weight_std))
    return M, (D if diagonal else covariance(kernels, var, weight_mean, D))


def contract_backward(
    kernels: Any,
    grad_M: Tensor,
    grad_Q: Tensor,
    mu: Tensor,
    v: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    kind: int,
    parameter: float,
    diagonal: bool,
    *,
    needs: Needs,
    out: Gradients = (None, None),
) -> Gradients:
    """Matrix products write the weights' gradients to `out`, if it is given."""
    if not uses_products(mu, weight_mean, diagonal):
        args = (grad_M, grad_Q, mu, v, weight_mean, weight_std, kind, parameter, diagonal)
        return call_backward(kernels.output_moments_backward.default, *args, needs=needs)
    if not diagonal:
        kernels = in_float32(kernels)
    needs_mu, needs_v, needs_weight, needs_std = needs
    mean, var = kernels.activation_moments.default(mu, v, kind, parameter, True)
    grad_D = grad_Q if diagonal else grad_Q.diagonal(0, 1, 2)
    layer = (mean, var, weight_mean, weight_std if needs_std else compact(weight_std))
    grad_mean, grad_var, grad_weight, grad_std = diagonal_moments_backward(
        kernels, grad_M, grad_D, *layer, needs=(True, True, needs_weight, needs_std), out=out
    )
    if not diagonal:
        covariance_backward(kernels, grad_Q, var, weight_mean, grad_var, grad_weight)
    del mean, var, layer  # their memory serves for grad_mu and grad_v
    hidden = (grad_mean, grad_var, mu, v, kind, parameter, True)
    grad_mu, grad_v = call_backward(
        kernels.activation_moments_backward.default, *hidden, needs=(needs_mu, needs_v)
    )
    return grad_mu, grad_v, grad_weight, grad_std
