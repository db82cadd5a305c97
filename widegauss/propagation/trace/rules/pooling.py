"""Averages and maxima.

A maximum is taken at the means, and has the variance of the entry that leads. Neighbours share
their weights, so treating them as independent Gaussians would overstate its mean.
"""

from typing import Any

import torch
from torch.nn import functional

from widegauss.ops import pool_moments
from widegauss.propagation.model.functions import Function, name_of, named
from widegauss.propagation.trace.operands import Noisy, Operand
from widegauss.propagation.trace.rules.registry import linearised, register


def _axes(func: Function) -> int:
    return int(name_of(func).rpartition("pool")[2][0])


@register(*named("avg_pool1d avg_pool2d avg_pool3d"))
def average_pool(
    func: Function,
    input: Operand,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Noisy:
    kernel_size, stride, padding = (
        size[0] if isinstance(size, tuple | list) and len(size) == 1 else size
        for size in (kernel_size, stride, padding)
    )
    window = (kernel_size, stride or kernel_size, padding, ceil_mode, count_include_pad)
    if divisor_override is not None:
        mean, variance = (func(t, *window, divisor_override) for t in (input.mean, input.variance))
        return Noisy(mean, variance / divisor_override)
    mean = func(input.mean, *window)
    shape = (-1, 1, *input.tensor.shape[-_axes(func) :])
    _, variance = pool_moments(
        input.fixed.reshape(shape),
        input.variance.reshape(shape),
        kernel_size,
        stride=stride or kernel_size,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
    )
    return Noisy(mean, variance.view_as(mean))


@register(*named("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"))
def adaptive_average_pool(func: Function, input: Operand, output_size: Any) -> Noisy:
    mean, variance = func(input.mean, output_size), func(input.variance, output_size)
    for axis in range(-_axes(func), 0):
        length, windows = input.tensor.shape[axis], mean.shape[axis]
        edges = torch.arange(windows + 1, device=mean.device) * length
        counts = (edges[1:] + windows - 1) // windows - edges[:-1] // windows
        variance = variance / counts.view(-1, *[1] * (-axis - 1))
    return Noisy(mean, variance)


@register(*(getattr(functional, f"{a}max_pool{n}d") for a in ("", "adaptive_") for n in (1, 2, 3)))
@linearised
def max_pool(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Noisy:
    _, leaders = func(input.fixed, *args, **{**kwargs, "return_indices": True})
    axes = _axes(func)
    mean, variance = (
        t.flatten(-axes).gather(-1, leaders.flatten(-axes)).view_as(leaders)
        for t in (input.mean, input.variance)
    )
    return Noisy(mean, variance)


@register(*named("amax amin"))
@linearised
def extreme(func: Function, input: Operand, dim: Any = (), keepdim: bool = False) -> Noisy:
    leads = input.fixed == func(input.fixed, dim, True)
    return Noisy(func(input.mean, dim, keepdim), (input.variance * leads).amax(dim, keepdim))


@register(functional.interpolate)
def interpolate(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Noisy:
    """Exact for the nearest neighbour. Otherwise the neighbours count as fully correlated."""
    variance = func(input.variance, *args, **kwargs).clamp(min=0)
    return Noisy(func(input.mean, *args, **kwargs), variance)
