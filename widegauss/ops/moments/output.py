"""The moments of a network's output, from those of its last preactivations."""

from torch import Tensor

from widegauss import reference
from widegauss.activations import ActivationLike, resolve
from widegauss.ops._registration.registry import define_differentiable
from widegauss.ops.moments.contraction import contract, contract_backward
from widegauss.ops.moments.shared import (
    ACTIVATION,
    batched,
    expanded,
    fake_moments,
    has_kernel,
    twin_options,
)
from widegauss.reference import arguments, linear
from widegauss.reference.arguments import Operand, rows_of

output_moments_op = define_differentiable(
    "output_moments",
    ["Tensor mean", "Tensor var", "Tensor weight_mean", "Tensor weight_std"],
    [*ACTIVATION, "bool diagonal"],
    2,
    fake=lambda *args: fake_moments(args[0].shape[0], args[2], args[-1]),
    twin=lambda *args: reference.output_moments(*args[:4], **twin_options(*args[4:])),
    kernel=contract,
    backward_kernel=contract_backward,
    row_arguments=2,
)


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
    """The exact mean M [..., q] and covariance Q [..., q, q] of W activation(Y) + bias.

    Y ~ N(mean, var) is [..., n] and W ~ N(weight_mean, weight_std^2) is [q, n], all independent.
    `var` and each std broadcast to their mean. `covariance="diagonal"` gives Q as [..., q].
    """
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    if not has_kernel(phi):
        return reference.output_moments(
            mean,
            var,
            weight_mean,
            weight_std,
            activation=phi,
            bias_mean=bias_mean,
            bias_std=bias_std,
            covariance=covariance,
        )
    mean, var, weight_mean, weight_std, bias_mean, bias_std = arguments.hidden_and_layer(
        mean, var, weight_mean, weight_std, bias_mean, bias_std, widen=False
    )
    # Only a GPU reads 16 bits in place.
    if mean.dtype != var.dtype or (mean.dtype != weight_mean.dtype and not mean.is_cuda):
        mean, var = mean.to(weight_mean.dtype), var.to(weight_mean.dtype)
    M, Q = output_moments_op(
        rows_of(mean),
        rows_of(expanded(var, mean)),
        weight_mean,
        expanded(weight_std, weight_mean),
        phi.kind,
        phi.parameter,
        diagonal,
    )
    return batched(mean, *linear.add_bias(M, Q, bias_mean, bias_std))
