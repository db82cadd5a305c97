"""Operations that move, select or overwrite elements, and do the same to their variances.

One that always returns a view needs no rule.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from widegauss.propagation.model.functions import Function, named
from widegauss.propagation.trace.operands import Noisy, Operand, as_operands, means
from widegauss.propagation.trace.rules.registry import linearised, register


def _variances(tree: Any) -> Any:
    """`tree` with each operand replaced by its variance, and each integer tensor by zeros."""
    tree = tree_map_only(Tensor, torch.zeros_like, tree)
    return tree_map_only(Operand, lambda operand: operand.variance, tree)


def _templates(tree: Any) -> Any:
    return tree_map_only(Operand, lambda operand: operand.tensor, tree)


@register(*named("reshape reshape_as flatten unflatten ravel contiguous clone __getitem__"))
@register(*named("index_select gather take take_along_dim masked_select repeat repeat_interleave"))
@register(*named("tile flip roll rot90 pixel_shuffle pixel_unshuffle channel_shuffle"))
def rearrange(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Operand):
        return NotImplemented
    return input.rearranged(lambda tensor: func(tensor, *_templates(args), **_templates(kwargs)))


@register(Tensor.to, Tensor.type, Tensor.type_as, Tensor.cpu, Tensor.cuda)
@register(Tensor.double, Tensor.float)
def cast(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _templates((args, kwargs))
    result = func(input.tensor, *args, **kwargs)
    if result is input.tensor:
        return input
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return NotImplemented
    return Noisy(func(input.mean, *args, **kwargs), input.variance.to(result))


@register(*named("cat concat concatenate stack hstack vstack tril triu"))
@register(functional.unfold, functional.fold)
def join(func: Function, *args: Any, **kwargs: Any) -> Noisy:
    """Each element of the result is one of the operands', a sum of some, or zero."""
    return Noisy(func(*means(args), **means(kwargs)), func(*_variances(args), **_variances(kwargs)))


@register(functional.pad)
def pad(
    func: Function, input: Operand, pad: Any, mode: str = "constant", value: float | None = None
) -> Noisy:
    return Noisy(func(input.mean, pad, mode, value), func(input.variance, pad, mode))


@register(Tensor.where)
def where_method(func: Function, input: Any, condition: Tensor, other: Any) -> Noisy:
    return where(torch.where, condition, input, other)


@register(torch.where)
def where(func: Function, condition: Tensor, input: Any, other: Any) -> Noisy:
    branches = as_operands(input, other)
    return Noisy(func(condition, *means(branches)), func(condition, *_variances(branches)))


@register(*named("masked_fill"))
def masked_fill(func: Function, input: Operand, mask: Tensor, value: Any) -> Noisy:
    return where(torch.where, mask, value, input)


@register(*named("maximum minimum"))
@linearised
def larger_or_smaller(func: Function, input: Any, other: Any) -> Noisy:
    a, b = as_operands(input, other)
    mean = func(a.mean, b.mean)
    return Noisy(mean, torch.where(mean == a.fixed, a.variance, b.variance))


@register(Tensor.__setitem__)
def set_item(func: Function, input: Operand, index: Any, value: Any) -> Noisy:
    """Like every rule, it returns the new value, and writes to nothing."""
    input, value = as_operands(input, value)
    mean, variance = input.mean.clone(), input.variance.clone()
    mean[index], variance[index] = value.mean, value.variance
    return Noisy(mean, variance)


@register(Tensor.copy_)
def copy(func: Function, input: Operand, other: Any, non_blocking: bool = False) -> Noisy:
    return set_item(func, input, ..., other)
