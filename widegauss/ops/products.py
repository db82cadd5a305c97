"""Every large matrix product of the ops. These functions run inside an op's kernel.

The route follows from the processor and the shapes, never from a timing, so that the same input
gives the same bits.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.precision import BFLOAT16_PRODUCTS
from widegauss.native import cpu_plan

_HUGE_PAGES = 2**20  # entries, from which the CPU library's own allocation pays
# A product counts as large from this many multiply-adds, with no size under the second number.
_LARGE, _THINNEST = 2**20, 8


def empty(kernels: Any, like: Tensor, *shape: int) -> Tensor:
    """An uninitialised tensor that is about to be written in full."""
    if like.is_cpu and math.prod(shape) >= _HUGE_PAGES:
        large: Tensor = kernels.allocate.default(shape, like)
        return large
    return like.new_empty(shape)


@functools.cache
def _processor(kernels: Any) -> tuple[bool, bool]:
    """Whether it has AVX2 or AVX-512, and whether it is Intel's."""
    return cpu_plan.instructions() != "baseline", kernels.is_intel.default()


def _takes_packed_kernel(kernels: Any, left: Tensor, *, fused: bool) -> bool:
    """Whether our own kernel beats `torch.mm`, which is MKL on x86.

    MKL uses AVX-512 on Intel's processors only. There it is level with ours, and ahead for a left
    factor that is stored by columns, unless ours also spares a pass for squares or a scaling.
    """
    if not left.is_cpu:
        return False
    has_wide_vectors, is_intel = _processor(kernels)
    return has_wide_vectors and (fused or not is_intel or left.stride(1) == 1)


def _in_bfloat16(
    left: Tensor,
    right: Tensor,
    square: bool,
    scale: float,
    times: Tensor | None,
    out: Tensor,
    add: bool,
) -> Tensor:
    """The factors are rounded, the sums are taken in float32, and each is rounded once."""
    result = torch.mm(left.bfloat16(), (right * right if square else right).bfloat16())
    if times is not None:
        result = result * times
    if add:
        return out.add_(result, alpha=scale)
    return out.copy_(result) if scale == 1 else out.copy_(result).mul_(scale)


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
    sizes = (*left.shape, right.shape[1])
    if left.dtype == torch.float32 and min(sizes) >= _THINNEST and math.prod(sizes) >= _LARGE:
        if BFLOAT16_PRODUCTS.get():
            return _in_bfloat16(left, right, square, scale, times, out, add)
        if _takes_packed_kernel(kernels, left, fused=square or times is not None):
            kernels.matrix_product.default(left, right, square, scale, times, out, add)
            return out
    if square:
        right = right * right
    if times is None:
        return out.addmm_(left, right, beta=add, alpha=scale)
    if add:
        return out.addcmul_(torch.mm(left, right), times, value=scale)
    return out.addmm_(left, right, beta=0, alpha=scale).mul_(times)
