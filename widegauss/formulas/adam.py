"""A step of Adam that also adds the KL's gradient, as in csrc/math/adam.h."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from widegauss.formulas.divergence import kl_of_log_ratio, kl_of_means, sum_in_float64

_AVERAGE_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8
Tensors = Sequence[Tensor]


class KlRole(IntEnum):
    """What a parameter is to the KL."""

    NONE = 0
    MEAN = 1
    LOG_STD_RATIO = 2


def _move(
    value: Tensor, grad: Tensor, average: Tensor, square: Tensor, step: int, rate: float
) -> None:
    average.lerp_(grad.to(average.dtype), 1 - _AVERAGE_DECAY)
    square.copy_(_SQUARE_DECAY * square.to(grad.dtype) + (1 - _SQUARE_DECAY) * grad * grad)
    root = (square.to(grad.dtype) / (1 - _SQUARE_DECAY**step)).sqrt() + _EPSILON
    value.addcdiv_(average, root, value=-rate / (1 - _AVERAGE_DECAY**step))


def adam(
    kl_weight: Tensor,
    values: Tensors,
    grads: Tensors,
    averages: Tensors,
    squares: Tensors,
    prior_means: Tensors,
    prior_stds: Tensors,
    roles: Sequence[int],
    steps: Sequence[int],
    rates: Sequence[float],
) -> Tensor:
    """Moves the parameters in place, down `grads` plus `kl_weight` times the KL's gradient.

    Each parameter has an entry in every list but the priors', which have one for each mean.
    Returns the change in the KL.
    """
    priors, changes = zip(prior_means, prior_stds, strict=True), [kl_weight.new_zeros(())]
    for value, grad, role, *state in zip(
        values, grads, roles, averages, squares, steps, rates, strict=True
    ):
        before = value.to(torch.promote_types(value.dtype, torch.float32), copy=True)
        if role == KlRole.NONE:
            _move(value, grad.to(before.dtype), *state)
            continue
        if role == KlRole.MEAN:
            prior_mean, prior_std = next(priors)
            _move(value, grad + kl_weight * (before - prior_mean) / prior_std / prior_std, *state)
            old, new = (kl_of_means(t, prior_mean, prior_std) for t in (before, value.to(before)))
        else:
            _move(value, grad + kl_weight * (2 * before).expm1(), *state)
            old, new = (kl_of_log_ratio(t) for t in (before, value.to(before)))
        changes.append(sum_in_float64(new - old).to(kl_weight))
    return torch.stack(changes).sum()
