"""The mean, variance and slope of a layer's units, in one kernel."""

from torch import Tensor

from widegauss.activations import Activation
from widegauss.ops._registration.registry import define_differentiable
from widegauss.ops.moments.shared import ACTIVATION, expanded, has_kernel
from widegauss.reference import activations as twins

layer_moments_op = define_differentiable(
    "layer_moments",
    ["Tensor mean", "Tensor var"],
    ACTIVATION,
    3,
    fake=lambda mean, *_: tuple(mean.new_empty(mean.shape) for _ in range(3)),
    twin=lambda mean, var, *phi: twins.layer_moments(mean, var, Activation.from_kind(*phi)),
    row_arguments=2,
)


def layer_moments(mu: Tensor, v: Tensor, phi: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """E[phi], Var[phi] and E[phi'] for N(mu, v). The caller has checked the tensors."""
    if not has_kernel(phi):
        return twins.layer_moments(mu, v, phi)
    v = expanded(v, mu)
    if mu.dim() == 2:
        return layer_moments_op(mu, v, phi.kind, phi.parameter)
    row = layer_moments_op(mu.reshape(1, -1), v.reshape(1, -1), phi.kind, phi.parameter)
    mean, variance, slope = (moment.reshape(mu.shape) for moment in row)
    return mean, variance, slope
