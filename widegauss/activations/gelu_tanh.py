"""Moments of GELU's tanh form, in plain torch. csrc/math/gelu_tanh.h has the forms."""

import torch
from torch import Tensor

from widegauss.activations.closed_forms import FAR, Moments, density, mills_ratio, ramp
from widegauss.activations.gelu_series import TAU, TERMS
from widegauss.activations.logistic import NARROW, SERIES_TERMS, from_derivatives, times_input


def moments(mu: Tensor, v: Tensor) -> Moments:
    table = torch.tensor(TERMS[mu.dtype], dtype=mu.dtype, device=mu.device)
    of_gate, of_bump = table.T.reshape(2, -1, *[1] * mu.dim())
    span, orders = 2 * len(table), SERIES_TERMS[mu.dtype] + 2
    left, precision = torch.where(mu > 0, -mu, mu).clamp(min=-1e30), 1 / (v + TAU)
    r = precision.sqrt()
    t = (-left * r).clamp(max=FAR)
    height, rate = density(t), t * r

    # The step and its derivatives, by Hermite's recurrence.
    rows = [height * mills_ratio(t), height * r, rate * (height * r)]
    for k in range(1, span + orders - 2):
        rows.append(torch.addcmul(rate * rows[-1], precision, rows[-2], value=-k))
    steps = torch.stack(rows)
    gate = [rows[k] + (of_gate * steps[k + 2 : k + 2 + span : 2]).sum(0) for k in range(orders)]
    bump = (of_bump * steps[1 : 1 + span : 2]).sum(0)

    phi = times_input(gate, left, v)
    return ramp(mu, v, from_derivatives(phi, left * phi[0] + v * phi[1] + bump, v, NARROW / 4))
