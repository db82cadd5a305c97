"""The moments of a dense layer."""

from typing import Any

from torch import Tensor

from widegauss import reference
from widegauss.activations import resolve
from widegauss.ops import products
from widegauss.ops._registration.registry import define_differentiable
from widegauss.ops.moments.contraction import is_for_the_blas
from widegauss.ops.moments.output import output_moments_op
from widegauss.ops.moments.shared import as_matrix, batched, expanded, fake_moments
from widegauss.reference import arguments, linear
from widegauss.reference.arguments import Operand, no_autocast, rows_of

_IDENTITY = resolve("identity").kind


def _forward(ops: Any, mean: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    with no_autocast(mean):
        return products.linear_moments(ops, mean, *rest)


def _backward(ops: Any, by_centre: Tensor, *rest: Any) -> list[Tensor]:
    with no_autocast(by_centre):
        return products.linear_moments_backward(ops, by_centre, *rest)


linear_moments_op = define_differentiable(
    "linear_moments",
    ["Tensor mean", "Tensor var", "Tensor weight_mean", "Tensor weight_std"],
    [],
    2,
    fake=lambda mean, var, weight_mean, _: fake_moments(mean.shape[0], weight_mean, diagonal=True),
    twin=lambda *args: reference.linear_moments(*args),
    kernel=_forward,
    backward_kernel=_backward,
    row_arguments=2,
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
    """The mean and variance of each output of a dense layer whose inputs are independent.

    `mean` is [..., inputs] and `weight_mean` [outputs, inputs]. The outputs are correlated unless
    `var` is 0; `output_moments` gives their covariance. So stacking it can lose most of the
    variance: `deep_moments` and `propagate` keep the correlations.
    """
    mean, var, weight_mean, weight_std, bias_mean, bias_std = arguments.hidden_and_layer(
        mean, var, weight_mean, weight_std, bias_mean, bias_std
    )
    inputs = rows_of(mean), rows_of(expanded(var, mean))
    if is_for_the_blas(mean, weight_mean, diagonal=True):
        centre, spread = linear_moments_op(*inputs, weight_mean, as_matrix(weight_std))
    else:  # the diagonal of `output_moments`, with no activation
        weights = weight_mean, expanded(weight_std, weight_mean)
        centre, spread = output_moments_op(*inputs, *weights, _IDENTITY, 0.0, True)
    return batched(mean, *linear.add_bias(centre, spread, bias_mean, bias_std))
