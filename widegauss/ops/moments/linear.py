"""The moments of a dense layer."""

import math
from typing import Any

import torch
from torch import Tensor

from widegauss.activations import resolve
from widegauss.formulas import linear as reference
from widegauss.ops import arguments
from widegauss.ops._backward import define
from widegauss.ops.arguments import Operand, as_matrix, batched, expanded, rows_of
from widegauss.ops.moments.contraction import (
    diagonal_moments,
    diagonal_moments_backward,
    fake_moments,
    uses_products,
)
from widegauss.ops.moments.output import output_moments_op

_IDENTITY = resolve("identity").kind


def _kernel(kernels: Any, mean: Tensor, var: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    var = torch.threshold(var, -torch.finfo(var.dtype).tiny, math.nan)  # NaN where negative
    return diagonal_moments(kernels, mean, var, *weights)


linear_moments_op = define(
    "linear_moments(Tensor mean, Tensor var, Tensor weight_mean, Tensor weight_std)"
    " -> (Tensor, Tensor)",
    reference=reference.linear_moments,
    fake=lambda mean, var, weight_mean, _: fake_moments(mean.shape[0], weight_mean, diagonal=True),
    kernel=_kernel,
    batched=["mean", "var"],
    backward=diagonal_moments_backward,
    follows_autocast=True,
)


def linear_moments(
    mean: Tensor,
    var: Operand,
    weight_mean: Tensor,
    weight_std: Operand,
    *,
    bias_mean: Operand | None = None,
    bias_std: Operand | None = None,
    use_kernels: bool = True,
) -> tuple[Tensor, Tensor]:
    """The mean and variance of each output of a dense layer whose inputs are independent.

    The outputs are correlated unless `var` is 0; `output_moments` gives their covariance. So
    stacking this op can lose most of the variance: `deep_moments` and `propagate` keep it.

    Args:
        mean: the inputs' means, [..., n].
        var: their variances: a number, or a tensor that broadcasts to `mean`.
        weight_mean: the weights' means, [q, n].
        weight_std: their standard deviations, which broadcast to `weight_mean`.
        bias_mean, bias_std: numbers, or tensors that broadcast to [q].
        use_kernels: False runs the reference implementation.

    Returns:
        The means and the variances, both [..., q].
    """
    mean, var, weight_mean, weight_std, bias_mean, bias_std = arguments.hidden_and_layer(
        mean, var, weight_mean, weight_std, bias_mean, bias_std
    )
    inputs = rows_of(mean), rows_of(expanded(var, mean))
    if not use_kernels:
        M, D = reference.linear_moments(*inputs, weight_mean, weight_std)
    elif uses_products(mean, weight_mean, diagonal=True):
        M, D = linear_moments_op(*inputs, weight_mean, as_matrix(weight_std))
    else:  # the diagonal of `output_moments`, with no activation
        weights = weight_mean, expanded(weight_std, weight_mean)
        M, D = output_moments_op(*inputs, *weights, _IDENTITY, 0.0, True)
    return batched(mean, *reference.add_bias(M, D, bias_mean, bias_std))
