"""The moments of an activation of N(mean, var). `widegauss.activations` has the formulas."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.reference.arguments import Lead, Operand, no_autocast

LayerMoments = Callable[[Tensor, Tensor, Activation], tuple[Tensor, Tensor, Tensor]]


def layer_moments(mu: Tensor, v: Tensor, phi: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """E[phi], Var[phi] and E[phi']; NaN where mu is NaN, or v is NaN or negative."""
    mu, v = torch.broadcast_tensors(mu, v)
    # As a factor on both sides, NaN reaches the results and the gradients.
    flag = torch.where(mu.isnan() | ~(v >= 0), math.nan, 1.0)
    with no_autocast(mu):
        mean, variance, slope = phi.moments(mu * flag, v * flag)
    return mean * flag, variance * flag, slope * flag


def activation_moments(
    mean: Tensor, var: Operand, *, activation: ActivationLike = "relu", central: bool = False
) -> tuple[Tensor, Tensor]:
    """The twin of `widegauss.activation_moments`."""
    phi, lead = resolve(activation), Lead("mean", mean)
    mu, v = lead.take("mean", mean), lead.fitting("var", var, "mean", mean.shape)
    first, variance, _ = layer_moments(mu, v, phi)
    return first, variance if central else variance + first.square()
