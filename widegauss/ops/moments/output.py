"""The moments of a network's output, from those of its last preactivations."""

from typing import Any

from torch import Tensor

from widegauss._utils.precision import under_autocast
from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.formulas import output as reference
from widegauss.formulas.linear import add_bias
from widegauss.ops import arguments
from widegauss.ops._backward import define
from widegauss.ops.arguments import Operand, batched, expanded, has_kernel, rows_of
from widegauss.ops.moments.contraction import (
    contract,
    contract_backward,
    fake_moments,
    has_many_outputs,
)


def _reference(
    mean: Tensor,
    var: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    kind: int,
    parameter: float,
    diagonal: bool,
) -> tuple[Tensor, ...]:
    mean, var = mean.to(weight_mean.dtype), var.to(weight_mean.dtype)
    phi = Activation.from_kind(kind, parameter)
    return reference.output_moments(mean, var, weight_mean, weight_std, phi, diagonal)


def _fake(mean: Tensor, var: Tensor, weight_mean: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, diagonal = rest
    return fake_moments(mean.shape[0], weight_mean, diagonal)


output_moments_op = define(
    "output_moments(Tensor mean, Tensor var, Tensor weight_mean, Tensor weight_std, int kind, "
    "float parameter, bool diagonal) -> (Tensor, Tensor)",
    reference=_reference,
    fake=_fake,
    kernel=contract,
    batched=["mean", "var"],
    backward=contract_backward,
    follows_autocast=True,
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
    use_kernels: bool = True,
) -> tuple[Tensor, Tensor]:
    """The exact mean and covariance of W activation(Y) + bias, for independent Gaussian entries.

    Args:
        mean: the means of the preactivations Y, [..., n].
        var: their variances: a number, or a tensor that broadcasts to `mean`.
        weight_mean: the means of W, [q, n].
        weight_std: their standard deviations, which broadcast to `weight_mean`.
        activation: a name in `ACTIVATIONS`, an `Activation`, or any elementwise callable.
        bias_mean, bias_std: numbers, or tensors that broadcast to [q].
        covariance: "full" or "diagonal".
        use_kernels: False runs the reference implementation.

    Returns:
        M [..., q], and Q [..., q, q] or its diagonal [..., q].
    """
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    fused = use_kernels and has_kernel(phi)
    mean, var, weight_mean, weight_std, bias_mean, bias_std = arguments.hidden_and_layer(
        mean, var, weight_mean, weight_std, bias_mean, bias_std, widen=not fused
    )
    if not fused:
        M, Q = reference.output_moments(mean, var, weight_mean, weight_std, phi, diagonal)
        return add_bias(M, Q, bias_mean, bias_std)
    # Only a GPU's fused kernel reads 16 bits in place. Under autocast, products overtake it.
    in_place = mean.is_cuda and not (
        under_autocast(mean) and has_many_outputs(weight_mean, diagonal)
    )
    if mean.dtype != var.dtype or (mean.dtype != weight_mean.dtype and not in_place):
        mean, var = mean.to(weight_mean.dtype), var.to(weight_mean.dtype)
    M, Q = output_moments_op(
        rows_of(mean),
        rows_of(expanded(var, mean)),
        weight_mean,
        expanded(weight_std, weight_mean),
        *phi.kernel_arguments,
        diagonal,
    )
    return batched(mean, *add_bias(M, Q, bias_mean, bias_std))
