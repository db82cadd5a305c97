"""Batch, layer, group, instance, RMS and weight norm, and softmax."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.propagation.model.functions import Function, name_of, named
from widegauss.propagation.trace.operands import Noisy, Operand, Weight
from widegauss.propagation.trace.rules.arithmetic import multiplied, plus_bias
from widegauss.propagation.trace.rules.registry import decompose, linearised, register


def _normalized(x: Operand, groups: Sequence[int], eps: float, centre: bool = True) -> Operand:
    """Normalises each group of `x`, which reshapes to [*groups, the rest].

    The denominator is the expected one, so it holds the mean of the variances too.
    """
    mean = x.mean.reshape(*groups, x.tensor.numel() // max(math.prod(groups), 1))
    size = mean.shape[-1]
    if centre:  # in this form, a backward pass makes the fewest passes over its gradients
        mean = mean + mean.sum(-1, keepdim=True) / -size
    variance = x.variance.reshape_as(mean)
    square = mean.square().sum(-1, keepdim=True) / size
    scale = (square + variance.mean(-1, keepdim=True) + eps).rsqrt()
    variance = (variance * x.graph.hold(scale).square()).reshape_as(x.mean)
    return Operand(x.graph, (mean * scale).reshape_as(x.mean), variance if x.is_noisy else None)


def _affine(x: Operand, weight: Operand | None, bias: Operand | None) -> Noisy:
    return plus_bias(Noisy(x.mean, x.variance) if weight is None else multiplied(x, weight), bias)


def _by_channel(x: Operand, *vectors: Operand | None) -> list[Any]:
    shape = (-1, *[1] * (x.tensor.dim() - 2))
    return [vector and vector.rearranged(lambda t: t.reshape(shape)) for vector in vectors]


@register(functional.layer_norm)
@linearised
def layer_norm(
    func: Function,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Noisy:
    groups = input.tensor.shape[: -len(normalized_shape)]
    return _affine(_normalized(input, groups, eps), weight, bias)


@register(functional.rms_norm, torch.rms_norm)
@linearised
def rms_norm(
    func: Function,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    eps: float | None = None,
) -> Noisy:
    groups = input.tensor.shape[: -len(normalized_shape)]
    eps = torch.finfo(input.tensor.dtype).eps if eps is None else eps
    return _affine(_normalized(input, groups, eps, centre=False), weight, None)


@register(functional.group_norm)
@linearised
def group_norm(
    func: Function,
    input: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Noisy:
    normalized = _normalized(input, (len(input.tensor), num_groups), eps)
    return _affine(normalized, *_by_channel(input, weight, bias))


@register(functional.batch_norm, functional.instance_norm)
def channel_norm(
    func: Function,
    input: Operand,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    use_input_stats: bool = False,
) -> Noisy:
    if training and isinstance(input, Weight):  # this standardises a layer's weights
        return NotImplemented
    if training:
        raise ValueError(
            "the model calls batch_norm in training mode, which ties the examples together: "
            "call model.eval()"
        )
    if use_input_stats:
        return group_norm(func, input, input.tensor.shape[1], weight, bias, eps)
    centre, spread, weight, bias = _by_channel(input, running_mean, running_var, weight, bias)
    scale = (spread.mean + eps).rsqrt()
    variance = input.variance * scale.square() if input.is_noisy else None
    normalized = Operand(
        input.graph, torch.addcmul(-centre.mean * scale, input.mean, scale), variance
    )
    # The same mean as one product, so that a backward pass takes one pass over its gradients.
    gain = scale if weight is None else scale * weight.mean_in_use
    offset = (0 if bias is None else bias.mean_in_use) - centre.mean * gain
    return replace(_affine(normalized, weight, bias), mean=torch.addcmul(offset, input.mean, gain))


@decompose(*named("_weight_norm"))
def weight_norm(func: Function, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The second derivative of torch's fused one, which the gradient of Q needs, is wrong."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


@register(*named("softmax log_softmax"))
@linearised
def softmax(func: Function, input: Operand, dim: int | None = None, *args: Any, **kw: Any) -> Any:
    """First order."""
    if dim is None:
        return NotImplemented
    mean, is_log = func(input.mean, dim, *args, **kw), "log" in name_of(func)
    p = input.graph.hold(mean).exp() if is_log else input.graph.hold(mean)
    p_squared = p.square()
    shared = (p_squared * input.variance).sum(dim, keepdim=True)
    of_log = torch.addcmul(shared, 1 - 2 * p, input.variance).clamp(min=0)
    return Noisy(mean, of_log if is_log else p_squared * of_log)
