"""Every large matrix product of the ops. These functions run inside an op's kernel."""

import math
from typing import Any

import torch
from torch import Tensor

_HUGE_PAGES = 2**20  # entries, from which the CPU library's own allocation pays


def empty(kernels: Any, like: Tensor, *shape: int) -> Tensor:
    """An uninitialised tensor that is about to be written in full."""
    if like.is_cpu and math.prod(shape) >= _HUGE_PAGES:
        large: Tensor = kernels.allocate.default(shape, like)
        return large
    return like.new_empty(shape)


def product(
    kernels: Any,
    left: Tensor,
    right: Tensor,
    *,
    square: bool = False,
    scale: float = 1.0,
    times: Tensor | None = None,
    out: Tensor | None = None,
    add: bool = False,
) -> Tensor:
    """`scale * (left @ right) * times`, written to `out` or with `add` added to it.

    With `square`, each entry of `right` is squared first. `times` has the result's shape.
    """
    if out is None:
        out = empty(kernels, left, left.shape[0], right.shape[1])
    if square:
        right = right * right
    if times is None:
        return out.addmm_(left, right, beta=add, alpha=scale)
    if add:
        return out.addcmul_(torch.mm(left, right), times, value=scale)
    return out.addmm_(left, right, beta=0, alpha=scale).mul_(times)
