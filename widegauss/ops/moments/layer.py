"""The mean, variance and slope of a layer's units, in one kernel."""

from collections.abc import Callable

from torch import Tensor

from widegauss.activations import Activation
from widegauss.formulas import activation as reference
from widegauss.ops._backward import define
from widegauss.ops.arguments import expanded, has_kernel

LayerMoments = Callable[[Tensor, Tensor, Activation], tuple[Tensor, Tensor, Tensor]]


def _reference(mean: Tensor, var: Tensor, kind: int, parameter: float) -> tuple[Tensor, ...]:
    return reference.layer_moments(mean, var, Activation.from_kind(kind, parameter))


layer_moments_op = define(
    "layer_moments(Tensor mean, Tensor var, int kind, float parameter) -> (Tensor, Tensor, Tensor)",
    reference=_reference,
    fake=lambda mean, *_: tuple(mean.new_empty(mean.shape) for _ in range(3)),
    batched=["mean", "var"],
)


def layer_moments(mu: Tensor, v: Tensor, phi: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """E[phi], Var[phi] and E[phi'] for N(mu, v). The caller has checked the tensors."""
    if not has_kernel(phi):
        return reference.layer_moments(mu, v, phi)
    v = expanded(v, mu)
    if mu.dim() == 2:
        return layer_moments_op(mu, v, *phi.kernel_arguments)
    row = layer_moments_op(mu.reshape(1, -1), v.reshape(1, -1), *phi.kernel_arguments)
    mean, variance, slope = (moment.reshape(mu.shape) for moment in row)
    return mean, variance, slope


def layer_moments_for(use_kernels: bool) -> LayerMoments:
    return layer_moments if use_kernels else reference.layer_moments
