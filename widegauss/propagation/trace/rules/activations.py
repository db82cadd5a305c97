"""Elementwise functions. An activation is averaged over its input's Gaussian."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from widegauss.activations import Activation, from_call
from widegauss.activations.quadrature import on_even_steps, with_derivative
from widegauss.activations.table import TABLE
from widegauss.ops.moments.layer import layer_moments
from widegauss.propagation.model.functions import Function, named, total
from widegauss.propagation.trace.operands import Noisy, Operand, Weight, has_noise, means
from widegauss.propagation.trace.rules.registry import decompose, linearised, register
from widegauss.propagation.trace.uses import ElementwiseUse

_RELU = Activation("relu")
_WITH_KERNELS = [function for entry in TABLE.values() for function in entry.torch_functions]


def _smoothed(x: Operand, mean: Tensor, variance: Tensor, slope: Tensor) -> Noisy:
    """From E[phi], Var[phi] and E[phi']. What the slope does not explain is new noise."""
    new = torch.addcmul(variance, slope.square(), x.variance, value=-1).clamp(min=0)
    return Noisy(x.graph.with_slope(x.mean, mean, slope), variance, new)


def _of_one_argument(func: Function, args: Any, kwargs: Any) -> Callable[[Tensor], Tensor]:
    args, kwargs = means((args, kwargs))
    return lambda y: func(y, *args, **kwargs)


@register(*named("mish hardswish logsigmoid softsign"))
@register(*named("clamp_min clamp_max softshrink tanhshrink exp cos"))
def by_quadrature(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Any:
    """A continuous function of the whole real line that has no kernel."""
    if not isinstance(input, Operand) or has_noise((args, kwargs)):
        return NotImplemented
    phi = _of_one_argument(func, args, kwargs)
    moments = on_even_steps(phi, input.fixed, input.variance, input.graph.differentiable)
    is_broadcast = moments.mean.shape != input.tensor.shape  # as by a bound of `clamp`
    return NotImplemented if is_broadcast else _smoothed(input, *moments)


@decompose(*named("hardsigmoid"))
def hardsigmoid(func: Function, input: Tensor, inplace: bool = False) -> Tensor:
    """Torch's own has no second derivative, which the gradient of Q needs."""
    result = (input / 6 + 0.5).clamp(0, 1)
    return input.copy_(result) if inplace else result


@register(*_WITH_KERNELS)
def by_kernel(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Any:
    phi = from_call(func, args, kwargs)
    if phi is None:  # such as softplus with a beta
        return by_quadrature(func, input, *args, **kwargs)
    return _smoothed(input, *layer_moments(input.fixed, input.variance, phi))


@register(*named("clamp clip"))
def clamp(func: Function, input: Operand, min: Any = None, max: Any = None) -> Any:
    """Between two numbers, it is hardtanh."""
    limits = (-math.inf if min is None else min, math.inf if max is None else max)
    phi = from_call(torch.nn.functional.hardtanh, limits, {})
    if phi is None or not isinstance(input, Operand):
        return by_quadrature(func, input, min, max)
    return _smoothed(input, *layer_moments(input.fixed, input.variance, phi))


@register(*named("square"))
def square(func: Function, input: Operand) -> Noisy:
    s, new = input.variance, 2 * input.variance.square()
    return Noisy(input.mean.square() + s, 4 * input.fixed.square() * s + new, new)


@register(*named("prelu"))
def prelu(func: Function, input: Operand, weight: Operand) -> Any:
    """Its slopes multiply min(input, 0)."""
    if not isinstance(weight, Weight) and weight.is_noisy:
        return NotImplemented
    dims = input.tensor.dim()
    slopes = weight.rearranged(
        lambda t: t.reshape(-1, *[1] * (dims - 2)) if dims else t.reshape(())
    )
    above, spread_above, positive = layer_moments(input.fixed, input.variance, _RELU)
    below, spread, _ = layer_moments(-input.fixed, input.variance, _RELU)
    a = slopes.mean_in_use
    # relu(y) relu(-y) is 0, so the two have the covariance -above * below.
    variance = spread_above + a.square() * spread + 2 * a * above * below
    result = _smoothed(input, above - a * below, variance, positive + a * (1 - positive))
    if not isinstance(slopes, Weight):
        return result
    new = slopes.variance * spread
    variance = variance + new + slopes.variance * below.square()
    uses = [ElementwiseUse(slopes, -below)]
    return Noisy(result.mean, variance, total(result.new_variance, new), uses)


@register(*named("log log1p log2 log10 sqrt rsqrt reciprocal expm1 tan atan asinh erfc neg"))
@register(*named("negative pow __pow__ __rpow__"))
@linearised
def first_order(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Any:
    """A function that may be undefined a few deviations away, so is taken at the mean."""
    if not isinstance(input, Operand) or has_noise((args, kwargs)):
        return NotImplemented
    if func in named("pow __pow__") and args and isinstance(args[0], int | float) and args[0] == 2:
        return square(func, input)
    phi = _of_one_argument(func, args, kwargs)
    mean = phi(input.mean)
    _, slope = with_derivative(phi, input.fixed.expand_as(mean), input.graph.differentiable)
    return Noisy(mean, input.variance * slope.square())
