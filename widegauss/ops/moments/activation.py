"""The moments of an activation of a Gaussian."""

import torch
from torch import Tensor

from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.formulas import activation as reference
from widegauss.ops._backward import define
from widegauss.ops.arguments import ArgumentChecker, Operand, expanded, has_kernel, rows_of


def _reference(
    mean: Tensor, var: Tensor, kind: int, parameter: float, central: bool
) -> tuple[Tensor, Tensor]:
    return reference.activation_moments(mean, var, Activation.from_kind(kind, parameter), central)


activation_moments_op = define(
    "activation_moments(Tensor mean, Tensor var, int kind, float parameter, bool central)"
    " -> (Tensor, Tensor)",
    reference=_reference,
    fake=lambda mean, *_: (mean.new_empty(mean.shape), mean.new_empty(mean.shape)),
    batched=["mean", "var"],
)


def activation_moments(
    mean: Tensor,
    var: Operand,
    *,
    activation: ActivationLike = "relu",
    central: bool = False,
    use_kernels: bool = True,
) -> tuple[Tensor, Tensor]:
    """The first two moments of phi = activation(Y), for each element of Y ~ N(mean, var).

    Args:
        mean: a tensor of any shape.
        var: a number, or a tensor that broadcasts to `mean`. A negative one gives NaN.
        activation: a name in `ACTIVATIONS`, an `Activation`, or any elementwise callable.
        central: whether the second result is Var[phi], in place of E[phi^2].
        use_kernels: False runs the reference implementation.

    Returns:
        E[phi], and E[phi^2] or Var[phi]. Both have the shape of `mean`.
    """
    phi, check = resolve(activation), ArgumentChecker("mean", mean)
    mean, var = check.tensor("mean", mean), check.broadcastable("var", var, "mean", mean.shape)
    if not (use_kernels and has_kernel(phi)):
        return reference.activation_moments(mean, var, phi, central)
    var, options = expanded(var, mean), (*phi.kernel_arguments, bool(central))
    if mean.dim() == 2:
        first, second = activation_moments_op(mean, var, *options)
        return first, second
    matrices = [rows_of(torch.atleast_1d(t)) for t in (mean, var)]
    first, second = activation_moments_op(*matrices, *options)
    return first.reshape(mean.shape), second.reshape(mean.shape)
