"""Sums, and products of two tensors. The terms' variances add as if they were independent."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from widegauss.propagation.model.functions import Function, named, total
from widegauss.propagation.trace.operands import Noisy, Operand, Weight, as_operands, means
from widegauss.propagation.trace.rules.activations import square
from widegauss.propagation.trace.rules.registry import decompose, linearised, register
from widegauss.propagation.trace.uses import ElementwiseUse

Product = Callable[[Tensor, Tensor], Tensor]


def product_variances(product: Product, a: Operand, b: Operand) -> tuple[Any, Any, Any]:
    """The variance that a bilinear `product` has from a's noise, from b's, and from both at once.
    None stands for zero."""
    if a.graph.is_linear:
        return None, None, None
    return (
        product(a.variance, b.fixed.square()) if a.is_noisy else None,
        product(a.fixed.square(), b.variance) if b.is_noisy else None,
        product(a.variance, b.variance) if a.is_noisy and b.is_noisy else None,
    )


def bilinear(product: Product, a: Operand, b: Operand) -> Noisy:
    from_a, from_b, from_both = product_variances(product, a, b)
    return Noisy(product(a.mean, b.mean), total(from_a, from_b, from_both), from_both)


def multiplied(a: Operand, b: Operand) -> Noisy:
    from_a, from_b, from_both = product_variances(torch.mul, a, b)
    uses = [
        ElementwiseUse(weight, other.fixed.clone())
        for weight, other in ((a, b), (b, a))
        if isinstance(weight, Weight)
    ]
    return Noisy(a.mean_in_use * b.mean_in_use, total(from_a, from_b, from_both), from_both, uses)


def plus_bias(result: Noisy, bias: Operand | None) -> Noisy:
    if bias is None:
        return result
    uses = [*result.uses, ElementwiseUse(bias)] if isinstance(bias, Weight) else result.uses
    variance = total(result.variance, bias.variance if bias.is_noisy else None)
    return replace(result, mean=result.mean + bias.mean_in_use, variance=variance, uses=uses)


def _sum(a: Any, b: Any, factor: float) -> Noisy:
    """a + factor * b"""
    a, b = as_operands(a, b)
    scale = None if factor == 1 else b.tensor.new_full((), factor)
    uses = [ElementwiseUse(w, s) for w, s in ((a, None), (b, scale)) if isinstance(w, Weight)]
    mean = torch.add(a.mean_in_use, b.mean_in_use, alpha=factor)
    return Noisy(mean, torch.add(a.variance, b.variance, alpha=factor**2), None, uses)


@register(*named("add __add__ __radd__"))
def add(func: Function, input: Any, other: Any, *, alpha: float = 1) -> Noisy:
    return _sum(input, other, alpha)


@register(*named("sub subtract __sub__"))
def subtract(func: Function, input: Any, other: Any, *, alpha: float = 1) -> Noisy:
    return _sum(input, other, -alpha)


@register(*named("rsub __rsub__"))
def subtract_from(func: Function, input: Any, other: Any, *, alpha: float = 1) -> Noisy:
    return _sum(other, input, -alpha)


@register(*named("mul multiply __mul__ __rmul__"))
def multiply(func: Function, input: Any, other: Any) -> Noisy:
    a, b = as_operands(input, other)
    return square(func, a) if a.tensor is b.tensor else multiplied(a, b)


@register(*named("div divide true_divide __truediv__"))
@linearised
def divide(func: Function, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    """First order in the divisor."""
    if rounding_mode is not None:
        return NotImplemented
    a, b = as_operands(input, other)
    variance = a.variance + b.variance * (a.fixed / b.fixed).square() if b.is_noisy else a.variance
    return Noisy(a.mean / b.mean, variance / b.fixed.square())


@register(*named("__rtruediv__"))
@linearised
def divide_into(func: Function, input: Any, other: Any) -> Noisy:
    return divide(func, other, input)


@decompose(*named("addcmul"))
def add_product(
    func: Function, input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1
) -> Tensor:
    return torch.add(input, tensor1 * tensor2, alpha=value)


@register(*named("sum cumsum"))
def sum_over(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Noisy:
    return Noisy(func(input.mean, *args, **kwargs), func(input.variance, *args, **kwargs))


@register(*named("mean"))
def mean_over(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Noisy:
    mean = func(input.mean, *args, **kwargs)
    fraction = mean.numel() / max(input.tensor.numel(), 1)
    return Noisy(mean, func(input.variance, *args, **kwargs) * fraction)


@register(torch.einsum)
def einsum(func: Function, equation: Any, *operands: Any) -> Any:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len(operands) > 2:
        return NotImplemented
    if len(operands) == 1:
        return Noisy(func(equation, *means(operands)), func(equation, operands[0].variance))
    return bilinear(lambda a, b: func(equation, a, b), *operands)
