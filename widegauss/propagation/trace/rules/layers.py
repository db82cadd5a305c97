"""Dense layers, convolutions and embeddings."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from widegauss.propagation.model.functions import Function, named, total
from widegauss.propagation.trace.graph import NoClosedForm
from widegauss.propagation.trace.operands import Noisy, Operand, Weight
from widegauss.propagation.trace.rules.arithmetic import bilinear, plus_bias, product_variances
from widegauss.propagation.trace.rules.registry import decompose, register
from widegauss.propagation.trace.uses import ConvolutionUse, DenseUse, Geometry, LayerUse

CONVOLUTIONS = named("conv1d conv2d conv3d")
# In torch's order, with their defaults.
_OPTIONS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED_OPTIONS = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


def _with_noisy_weights(use: LayerUse, input: Operand) -> Noisy:
    weight, variance, new = use.weight, None, None
    if not input.graph.is_linear:
        variance = use.variance
        if input.is_noisy:
            new = use.of_variances(input.variance, weight.marginal_variance)
            variance = use.of_variances(input.variance, weight.fixed.square()) + (variance + new)
    return Noisy(use.apply(input.mean, weight.fixed), variance, new, [use])


@register(functional.linear)
def linear(func: Function, input: Operand, weight: Operand, bias: Operand | None = None) -> Noisy:
    if not isinstance(input, Weight):  # or torch takes a slow batched product for every one
        input = input.rearranged(Tensor.contiguous)
    if not isinstance(weight, Weight) or weight.tensor.dim() != 2:
        return plus_bias(bilinear(functional.linear, input, weight), bias)
    return plus_bias(_with_noisy_weights(DenseUse(weight, input.fixed.clone()), input), bias)


@register(*named("matmul __matmul__ mm bmm mv dot"))
def matrix_product(func: Function, input: Operand, *args: Operand, **kwargs: Operand) -> Noisy:
    (other,) = *args, *kwargs.values()  # its name differs between these functions
    if isinstance(other, Weight) and other.tensor.dim() == 2:
        return linear(func, input, other.rearranged(Tensor.t))
    return bilinear(func, input, other)


@decompose(*named("addmm baddbmm"))
def add_matrix_product(
    func: Function,
    input: Tensor,
    *args: Tensor,
    beta: float = 1,
    alpha: float = 1,
    **kwargs: Tensor,
) -> Tensor:
    factors = (*args, *(kwargs[name] for name in sorted(kwargs)))  # mat1 and mat2, say
    if len(factors) > 2:  # the older order, which has beta and alpha among them
        raise NoClosedForm(f"{func.__name__} is called with more than three arguments in order")
    product = torch.matmul(*factors)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else torch.add(product, input, alpha=beta)


def _with_quick_tangents(
    input: Operand, weight: Operand, mean: Tensor, geometry: Geometry
) -> Tensor:
    """A convolution's `mean`, whose backward pass is a transposed convolution.

    Torch's own takes three times as long to differentiate, since that always finds a gradient by
    the kernel as well.
    """
    stride, padding, dilation, _ = geometry
    kernel, axes = weight.tensor.shape[2:], len(stride)
    each_axis = input.tensor.shape[-axes:], mean.shape[-axes:], kernel, stride, padding, dilation
    spare = [
        length + 2 * pad - (places - 1) * step - (size - 1) * gap - 1
        for length, places, size, step, pad, gap in zip(*each_axis, strict=True)
    ]
    if min(spare) < 0:  # "same" has padded one side more
        return mean
    transpose = getattr(functional, f"conv_transpose{axes}d")
    back = partial(transpose, output_padding=spare, **geometry._asdict())
    return input.graph.with_transpose(input.mean, mean, back, weight.fixed)


@register(*CONVOLUTIONS, *named("conv_transpose1d conv_transpose2d conv_transpose3d"))
def convolution(
    func: Function, input: Operand, weight: Operand, bias: Any = None, *args: Any, **kwargs: Any
) -> Noisy:
    transposed = func not in CONVOLUTIONS
    defaults = _TRANSPOSED_OPTIONS if transposed else _OPTIONS
    options = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    axes = weight.tensor.dim() - 2

    def product(image: Tensor, kernel: Tensor) -> Tensor:
        return func(image, kernel, **options)

    def of_variances(image: Tensor, kernel: Tensor) -> Tensor:
        return product(image, kernel).clamp(min=0)  # Winograd's method can round below zero

    def per_axis(name: str) -> list[int]:
        sizes = np.ravel(options[name]).tolist()
        return sizes * (axes // len(sizes))

    if bias is not None:
        bias = bias.rearranged(lambda t: t.reshape(-1, *[1] * axes))
    stride, dilation, kernel = per_axis("stride"), per_axis("dilation"), weight.tensor.shape[2:]
    if options["padding"] == "same":
        padding = [(size - 1) * gap // 2 for size, gap in zip(kernel, dilation, strict=True)]
    else:
        padding = [0] * axes if options["padding"] == "valid" else per_axis("padding")
    geometry = Geometry(stride, padding, dilation, options["groups"])
    if isinstance(weight, Weight):
        use = ConvolutionUse(weight, input.fixed.clone(), product, geometry, transposed)
        result = _with_noisy_weights(use, input)
    else:
        inherited, own, new = product_variances(of_variances, input, weight)
        result = Noisy(product(input.mean, weight.mean), total(inherited, own, new), new)
    has_fixed_kernel = isinstance(weight, Weight) or not weight.is_noisy
    if input.graph.has_tangents and input.is_noisy and has_fixed_kernel and not transposed:
        result = replace(result, mean=_with_quick_tangents(input, weight, result.mean, geometry))
    return plus_bias(result, bias)


@register(functional.embedding)
def embedding(
    func: Function, input: Tensor, weight: Operand, max_norm: float | None = None, **_: Any
) -> Operand:
    """The other options change only the gradients of training. The padding row has noise too."""
    if max_norm is not None:
        raise NoClosedForm("an embedding with max_norm rewrites its noisy weights")
    if not isinstance(weight, Weight) or weight.selection is not None:
        return weight.rearranged(lambda table: func(input, table))
    width = weight.tensor.shape[1]  # this spares an index of the whole table
    selection = input[..., None].long() * width + torch.arange(width, device=input.device)
    return Weight(weight.graph, func(input, weight.tensor), weight.parameter, selection)
