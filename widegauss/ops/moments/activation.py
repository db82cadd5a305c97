"""The moments of an activation of a Gaussian."""

import torch
from torch import Tensor

from widegauss import reference
from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.ops._registration.registry import define_differentiable
from widegauss.ops.moments.shared import ACTIVATION, expanded, has_kernel
from widegauss.reference.arguments import Lead, Operand, rows_of

activation_moments_op = define_differentiable(
    "activation_moments",
    ["Tensor mean", "Tensor var"],
    [*ACTIVATION, "bool central"],
    2,
    fake=lambda mean, *_: (mean.new_empty(mean.shape), mean.new_empty(mean.shape)),
    twin=lambda mean, var, kind, parameter, central: reference.activation_moments(
        mean, var, activation=Activation.from_kind(kind, parameter), central=central
    ),
    row_arguments=2,
)


def activation_moments(
    mean: Tensor, var: Operand, *, activation: ActivationLike = "relu", central: bool = False
) -> tuple[Tensor, Tensor]:
    """E[phi] and E[phi^2] for phi = activation(N(mean, var)); with `central`, E[phi] and Var[phi].

    `var` broadcasts to `mean`. A NaN or a negative variance gives NaN.
    """
    phi, lead = resolve(activation), Lead("mean", mean)
    if not has_kernel(phi):
        return reference.activation_moments(mean, var, activation=phi, central=central)
    var = expanded(lead.fitting("var", var, "mean", mean.shape), mean)
    mean, options = lead.take("mean", mean), (phi.kind, phi.parameter, bool(central))
    if mean.dim() == 2:
        first, second = activation_moments_op(mean, var, *options)
        return first, second
    matrices = [rows_of(torch.atleast_1d(t)) for t in (mean, var)]
    first, second = activation_moments_op(*matrices, *options)
    return first.reshape(mean.shape), second.reshape(mean.shape)
