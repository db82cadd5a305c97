"""The moments of an activation of N(mean, var). `widegauss.activations` has the formulas."""

import math
from functools import partial

import torch
from torch import Tensor

from widegauss._utils.precision import no_autocast
from widegauss._utils.transforms import values_can_be_read
from widegauss.activations import Activation, quadrature
from widegauss.activations.closed_forms import Moments
from widegauss.formulas import pieces


def _in_pieces(mu: Tensor, v: Tensor, phi: Activation) -> Moments:
    """`phi.moments`. Quadrature holds over a hundred values for each element of a piece."""
    function, values = phi.integrand(mu), quadrature.VALUES_PER_ELEMENT
    if function is None or mu.dim() == 0 or pieces.rows_in_a_piece(mu, values) > 1:
        return phi.moments(mu, v)
    shape = mu.shape
    mu, v = torch.atleast_2d(mu, v)
    # A row is cut only if the function has no parameter for each unit. A GPU is never waited for.
    is_long = pieces.rows_in_a_piece(mu[:1], values) == 1
    if (
        is_long
        and mu.is_cpu
        and values_can_be_read(mu)
        and quadrature.is_one_function(function, mu)
    ):
        mu, v = mu.reshape(-1, 1), v.reshape(-1, 1)
    rule, step = quadrature.Quadrature(function, mu), pieces.rows_in_a_piece(mu[:1], values)
    unchecked = partial(rule.integrate, check=False)
    results = pieces.by_rows(
        rule.integrate, [mu, v], phi=phi, row=mu[:1], step=step, again=unchecked
    )
    return quadrature.flagged(*(result.reshape(shape) for result in results))


def layer_moments(mu: Tensor, v: Tensor, phi: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """E[phi], Var[phi] and E[phi']; NaN where mu is NaN, or v is NaN or negative."""
    mu, v = torch.broadcast_tensors(mu, v)
    # As a factor on both sides, NaN reaches the results and the gradients.
    flag = torch.where(mu.isnan() | ~(v >= 0), math.nan, 1.0)
    with no_autocast(mu):
        mean, variance, slope = _in_pieces(mu * flag, v * flag, phi)
    return mean * flag, variance * flag, slope * flag


def activation_moments(
    mu: Tensor, v: Tensor, phi: Activation, central: bool
) -> tuple[Tensor, Tensor]:
    """E[phi], and Var[phi] if `central` or else E[phi^2]."""
    first, variance, _ = layer_moments(mu, v, phi)
    return first, variance if central else variance + first.square()
