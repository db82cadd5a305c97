"""The moments of an activation of N(mean, var). `widegauss.activations` has the formulas."""

import math

import torch
from torch import Tensor

from widegauss._utils.precision import no_autocast
from widegauss.activations import Activation


def layer_moments(mu: Tensor, v: Tensor, phi: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """E[phi], Var[phi] and E[phi']; NaN where mu is NaN, or v is NaN or negative."""
    mu, v = torch.broadcast_tensors(mu, v)
    # As a factor on both sides, NaN reaches the results and the gradients.
    flag = torch.where(mu.isnan() | ~(v >= 0), math.nan, 1.0)
    with no_autocast(mu):
        mean, variance, slope = phi.moments(mu * flag, v * flag)
    return mean * flag, variance * flag, slope * flag


def activation_moments(
    mu: Tensor, v: Tensor, phi: Activation, central: bool
) -> tuple[Tensor, Tensor]:
    """E[phi], and Var[phi] if `central` or else E[phi^2]."""
    first, variance, _ = layer_moments(mu, v, phi)
    return first, variance if central else variance + first.square()
