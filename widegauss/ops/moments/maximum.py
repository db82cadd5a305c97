"""The op behind `pool_moments(mode="max")`, for windows of three or more entries."""

import math
from typing import Any

from torch import Tensor

from widegauss.formulas import maximum as reference
from widegauss.formulas.maximum import Axis
from widegauss.ops._backward import define
from widegauss.ops._library import Gradients, Needs

_UNIT = Axis(taps=1, stride=1, padding=0, dilation=1, ceil_mode=False)


def _axes(numbers: list[int]) -> list[Axis]:
    return [Axis._make(numbers[first : first + 5]) for first in (0, 5, 10)]


def _fake(mean: Tensor, var: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    shape = (mean.shape[0], *map(Axis.windows, _axes(axes), mean.shape[1:]))
    return mean.new_empty(shape), mean.new_empty(shape)


def _reference(mean: Tensor, var: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    return reference.of_many(*reference.stacked_windows(mean, var, _axes(axes)))


def _rule_and_axes(mean: Tensor, numbers: list[int]) -> tuple[Tensor, list[int]]:
    axes = _axes(numbers)
    rule = reference.rule(axes[0].taps * axes[1].taps * axes[2].taps, mean)
    sized = zip(axes, mean.shape[1:], strict=True)
    return rule, [number for axis, size in sized for number in (axis.windows(size), *axis[:4])]


def _kernel(kernels: Any, mean: Tensor, var: Tensor, axes: list[int]) -> Any:
    return kernels.max_pool_moments.default(mean, var, *_rule_and_axes(mean, axes))


def _backward_kernel(kernels: Any, *args: Any, needs: Needs) -> Gradients:
    *tensors, axes = args
    backward = kernels.max_pool_moments_backward.default
    gradients: Gradients = backward(*tensors, *_rule_and_axes(tensors[2], axes))
    return gradients


_op = define(
    "max_pool_moments(Tensor mean, Tensor var, int[] axes) -> (Tensor, Tensor)",
    reference=_reference,
    fake=_fake,
    kernel=_kernel,
    backward=_backward_kernel,
    batched=["mean", "var"],
)


def max_pool_moments(mean: Tensor, var: Tensor, axes: list[Axis]) -> tuple[Tensor, Tensor]:
    """For checked tensors of one shape, whose last dimensions are the `axes`."""
    dims, missing = len(axes), 3 - len(axes)
    leading = mean.shape[:-dims]
    shape = (math.prod(leading), *[1] * missing, *mean.shape[-dims:])
    numbers = [int(number) for axis in [*[_UNIT] * missing, *axes] for number in axis]
    top, spread = _op(mean.reshape(shape), var.reshape(shape), numbers)
    shape = (*leading, *top.shape[-dims:])
    return top.reshape(shape), spread.reshape(shape)
