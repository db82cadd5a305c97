"""The op `adam`: one pass over the parameters for the KL's gradient, the step, and the new KL."""

from typing import Any

import torch
from torch import Tensor

from widegauss.formulas import adam as reference
from widegauss.ops._library import Op


def _kernel(kernels: Any, kl_weight: Tensor, values: list[Tensor], *rest: Any) -> Tensor:
    """Parameters in 16 bits, or in another memory format, are left to the reference."""
    is_plain = all(value.dtype == kl_weight.dtype and value.is_contiguous() for value in values)
    step = kernels.adam.default if is_plain else reference.adam
    change: Tensor = step(kl_weight, values, *rest)
    return change


adam = Op(
    "adam(Tensor kl_weight, Tensor(a!)[] values, Tensor[] grads, Tensor(b!)[] averages, "
    "Tensor(c!)[] squares, Tensor[] prior_means, Tensor[] prior_stds, int[] roles, int[] steps, "
    "float[] rates) -> Tensor",
    reference=reference.adam,
    fake=lambda kl_weight, *_: torch.empty_like(kl_weight),
    kernel=_kernel,
)
