"""Every large matrix product of the ops. These functions run inside an op's kernel.

The route follows from the processor and the shapes, never from a timing, so that the same input
gives the same bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss._utils.precision import has_bfloat16
from widegauss.native import cpu_plan

_HUGE_PAGES = 2**20  # entries, from which the CPU library's own allocation pays
# A product counts as large from this many multiply-adds, with no size under the second number.
_LARGE, _THINNEST = 2**20, 8


def empty(kernels: Any, like: Tensor, *shape: int) -> Tensor:
    """An uninitialised tensor that is about to be written in full."""
    if like.is_cpu and math.prod(shape) >= _HUGE_PAGES:
        large: Tensor = kernels.allocate.default(shape, like)
        return large
    return like.new_empty(*shape)


class _Processor(NamedTuple):
    has_wide_vectors: bool  # AVX2 or AVX-512
    favours_mkl: bool  # MKL uses AVX-512 and AMX on Intel's processors only


@functools.cache
def _processor(kernels: Any) -> _Processor:
    favours_mkl = kernels.is_intel.default() and kernels.has_mkl.default()
    return _Processor(cpu_plan.instructions() != "baseline", favours_mkl)


def _takes_own_kernel(kernels: Any, left: Tensor, large: bool, fused: bool, rounds: bool) -> bool:
    """Whether our own kernel beats the library's, which is MKL on x86.

    Where MKL is favoured, it has AMX for bfloat16. In float32 it is ahead only for a large left
    factor that is stored by columns, unless ours also spares a pass for squares or a scaling.
    """
    has_wide_vectors, favours_mkl = _processor(in_float32(kernels))
    if rounds:
        return not favours_mkl
    return has_wide_vectors and not (favours_mkl and large and not fused and left.stride(1) != 1)


class _RoundingKernels:
    """Stands for the compiled library in an op whose large products take bfloat16 factors."""

    def __init__(self, kernels: Any) -> None:
        self.in_float32 = kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(self.in_float32, name)


def with_bfloat16_products(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """An op's `kernel`, with bfloat16 factors where the device has instructions for them."""

    def rounded(kernels: Any, first: Tensor, *args: Any, **options: Any) -> Any:
        if has_bfloat16(first.device):
            kernels = _RoundingKernels(kernels)
        return kernel(kernels, first, *args, **options)

    return rounded


def in_float32(kernels: Any) -> Any:
    """`kernels`, for products that must not be rounded even under autocast."""
    return kernels.in_float32 if isinstance(kernels, _RoundingKernels) else kernels


def _library_bfloat16(kernels: Any, left: Tensor, right: Tensor, square: bool, out: Tensor) -> None:
    """Asked for float32 results, MKL and cuBLAS also keep their partial sums in float32."""
    if left.is_cpu:
        kernels.mkl_bfloat16_product.default(left, right, square, out)
        return
    rounded = torch.empty_like(right, dtype=torch.bfloat16)
    right = torch.mul(right, right, out=rounded) if square else rounded.copy_(right)
    torch.mm(left.bfloat16(), right, out_dtype=torch.float32, out=out)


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
    (rows, depth), columns = left.shape, right.shape[1]
    if out is None:
        out = empty(kernels, left, rows, columns)
    work = rows * depth * columns if left.dtype == torch.float32 else 0
    large = work >= _LARGE and min(rows, depth, columns) >= _THINNEST
    rounds = large and isinstance(kernels, _RoundingKernels)
    fused = square or times is not None
    if work and left.is_cpu and _takes_own_kernel(kernels, left, large, fused, rounds):
        kernels.matrix_product.default(left, right, square, scale, times, out, add, rounds)
        return out
    if not rounds and times is None:
        return out.addmm_(left, right * right if square else right, beta=add, alpha=scale)
    found = torch.empty_like(out) if add else out
    if rounds:
        _library_bfloat16(kernels, left, right, square, found)
    else:
        torch.mm(left, right * right if square else right, out=found)
    if times is not None:
        return torch.addcmul(out if add else out.new_zeros(()), found, times, value=scale, out=out)
    if add:
        return out.add_(found, alpha=scale)
    return out if scale == 1 else out.mul_(scale)
