"""Moments through a convolution and through pooling, whose inputs count as independent."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from widegauss._utils import checks
from widegauss._utils.precision import has_bfloat16, no_autocast, under_autocast
from widegauss.formulas import maximum
from widegauss.formulas.linear import nan_if_negative
from widegauss.ops.arguments import ArgumentChecker, Operand
from widegauss.ops.moments.layer import layer_moments_for
from widegauss.ops.moments.maximum import max_pool_moments

Sizes = int | tuple[int, ...] | list[int]
_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


def _each(name: str, value: Sizes, dims: int, least: int) -> list[int]:
    """One size for each spatial dimension."""
    sizes = list(value) if isinstance(value, tuple | list) else [value]
    if len(sizes) not in (1, dims):
        raise ValueError(f"{name} is {value}, but must be one number or {dims} of them")
    return [checks.integer(name, size, least) for size in sizes] * (dims // len(sizes))


def _check_spatial(mean: Tensor, dims: int, owner: str) -> None:
    if mean.dim() not in (dims + 1, dims + 2):
        raise ValueError(
            f"mean has shape {tuple(mean.shape)}, but {owner} calls for "
            f"(batch, channels) or (channels), and then {dims} more sizes"
        )


def _check_fit(
    mean: Tensor,
    kernel: list[int],
    padding: list[int],
    dilation: list[int],
    overhang: list[int] | None = None,
) -> None:
    """`overhang` is how far a window may reach past the padding."""
    spatial, overhang = mean.shape[-len(kernel) :], overhang or [0] * len(kernel)
    for size, taps, margin, gap, over in zip(
        spatial, kernel, padding, dilation, overhang, strict=True
    ):
        if size + 2 * margin + over < gap * (taps - 1) + 1:
            raise ValueError(
                f"mean has shape {tuple(mean.shape)}, which with padding {padding} is too small "
                f"for a kernel of size {kernel} and dilation {dilation}"
            )


def _takes_bfloat16(weight: Tensor) -> bool:
    """Whether a convolution counts among the large products, which follow autocast."""
    if not (under_autocast(weight) and weight.dtype == torch.float32 and weight.numel() >= 4096):
        return False
    if torch.compiler.is_compiling():
        from widegauss._utils.traced import has_bfloat16_in_graph

        return has_bfloat16_in_graph(weight.device)
    return has_bfloat16(weight.device)


def conv_moments(
    mean: Tensor,
    var: Operand,
    weight_mean: Tensor,
    weight_std: Operand,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    bias_mean: Operand | None = None,
    bias_std: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean and variance of each output of a convolution with Gaussian weights.

    The inputs count as independent, so the result is exact for a first layer. The outputs are
    correlated, as positions share their weights, and stacked ops miss that: use `propagate`.

    Args:
        mean: [batch, channels, *sizes] or [channels, *sizes], with 1, 2 or 3 sizes.
        var: a number, or a tensor that broadcasts to `mean`.
        weight_mean: [outputs, channels / groups, *kernel].
        weight_std: a number, or a tensor that broadcasts to `weight_mean`.
        stride, padding, dilation, groups: as in torch's `conv2d`.
        bias_mean, bias_std: numbers, or tensors that broadcast to [outputs].

    Returns:
        The means and the variances, in the shape that torch's convolution gives.
    """
    check = ArgumentChecker("mean", mean)
    mean, weight_mean = check.tensor("mean", mean), check.tensor("weight_mean", weight_mean)
    dims = weight_mean.dim() - 2
    if dims not in _CONVOLUTIONS:
        raise ValueError(
            f"weight_mean has shape {tuple(weight_mean.shape)}, "
            "but must have shape (outputs, inputs / groups), and then 1, 2 or 3 kernel sizes"
        )
    _check_spatial(mean, dims, "weight_mean")
    outputs, channels = weight_mean.shape[0], mean.shape[-dims - 1]
    if weight_mean.shape[1] * checks.integer("groups", groups) != channels or outputs % groups:
        raise ValueError(
            f"weight_mean has shape {tuple(weight_mean.shape)}, but with groups={groups} must have "
            f"shape (a multiple of {groups}, {channels} / {groups}, ...) to follow mean's "
            f"{channels} channels"
        )
    stride, dilation = _each("stride", stride, dims, 1), _each("dilation", dilation, dims, 1)
    if isinstance(padding, str):
        checks.choice("padding", padding, ("valid", "same"))
    else:
        padding = _each("padding", padding, dims, 0)
        _check_fit(mean, list(weight_mean.shape[2:]), padding, dilation)
    is_known = isinstance(var, int | float) and var == 0
    var = nan_if_negative(check.broadcastable("var", var, "mean", mean.shape))
    weight_std = check.broadcastable("weight_std", weight_std, "weight_mean", weight_mean.shape)
    weight_var = weight_std.square().expand_as(weight_mean)
    bias_mean = check.bias("bias_mean", bias_mean, outputs)
    bias_std = check.bias("bias_std", bias_std, outputs)

    rounds = _takes_bfloat16(weight_mean)

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.expand(outputs).contiguous()
        settings: tuple[Any, ...] = (stride, padding, dilation, groups)
        if not rounds:
            return _CONVOLUTIONS[dims](x, weight, bias, *settings)
        result = _CONVOLUTIONS[dims](x.bfloat16(), weight.bfloat16(), None, *settings).float()
        return result if bias is None else result + bias.view(-1, *[1] * dims)

    with no_autocast(mean):
        centre = convolve(mean, weight_mean, bias_mean)
        bias_var = None if bias_std is None else bias_std.square()
        spread = convolve(mean.square() + var, weight_var, bias_var)
        if not is_known:
            spread = spread + convolve(var.expand_as(mean), weight_mean.square(), None)
    return centre, spread.clamp(min=0)  # a library that convolves by transforms may round below 0


def _average_pool(
    mean: Tensor,
    var: Tensor,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
) -> tuple[Tensor, Tensor]:
    if len(kernel) == 1:  # torch's avg_pool1d cannot give sums
        planar = [*kernel, 1], [*stride, 1], [*padding, 0], ceil_mode, count_include_pad
        centre, spread = _average_pool(mean[..., None], var[..., None], *planar)
        return centre[..., 0], spread[..., 0]
    pool = functional.avg_pool2d if len(kernel) == 2 else functional.avg_pool3d
    window = (kernel, stride, padding, ceil_mode, count_include_pad)
    if not (ceil_mode or any(padding)):  # every window is whole
        return pool(mean, *window), pool(var, *window, divisor_override=math.prod(kernel) ** 2)
    ones = mean.new_ones(1, *mean.shape[-len(kernel) :])
    weight = pool(ones, *window) / pool(ones, *window, divisor_override=1)
    return pool(mean, *window), pool(var, *window, divisor_override=1) * weight.square()


def _max_pool(
    mean: Tensor, var: Tensor, axes: list[maximum.Axis], use_kernels: bool
) -> tuple[Tensor, Tensor]:
    taps = math.prod([axis.taps for axis in axes])
    if taps > 2 and use_kernels:
        return max_pool_moments(mean, var, axes)
    means, variances = maximum.stacked_windows(mean, var, axes)
    if taps == 1:
        return means[0], variances[0]
    if taps == 2:
        return maximum.of_two(layer_moments_for(use_kernels), means, variances)
    return maximum.of_many(means, variances)


def pool_moments(
    mean: Tensor,
    var: Operand,
    kernel_size: Sizes,
    mode: str = "avg",
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    use_kernels: bool = True,
) -> tuple[Tensor, Tensor]:
    """The mean and variance of each window's average, or of its largest entry.

    The inputs count as independent. An average is then exact. A maximum takes them as Gaussian:
    it is exact for two of them or with no variance, and otherwise a quadrature.
    After a convolution they are correlated, and the variance is rough: see `conv_moments`.

    Args:
        mean: [batch, channels, *sizes], with 1, 2 or 3 sizes. Without the batch, as under `vmap`,
            give `kernel_size` as a tuple.
        var: a number, or a tensor that broadcasts to `mean`.
        mode: "avg" or "max".
        kernel_size, stride, padding, dilation, ceil_mode, count_include_pad: as in torch's pooling.
        use_kernels: False runs the reference implementation.

    Returns:
        The means and the variances, in the shape that torch's pooling gives.
    """
    checks.choice("mode", mode, ("avg", "max"))
    check = ArgumentChecker("mean", mean)
    mean = check.tensor("mean", mean)
    var = check.broadcastable("var", var, "mean", mean.shape)
    dims = len(kernel_size) if isinstance(kernel_size, tuple | list) else max(mean.dim() - 2, 1)
    if dims not in (1, 2, 3):
        raise ValueError(
            f"kernel_size is {kernel_size} and mean has shape {tuple(mean.shape)}, "
            "but there must be 1, 2 or 3 dimensions to pool"
        )
    _check_spatial(mean, dims, "kernel_size")
    kernel = _each("kernel_size", kernel_size, dims, 1)
    stride = kernel if stride is None else _each("stride", stride, dims, 1)
    padding, dilation = _each("padding", padding, dims, 0), _each("dilation", dilation, dims, 1)
    if any(2 * margin > taps for margin, taps in zip(padding, kernel, strict=True)):
        raise ValueError(f"padding is {padding}, but must be at most half of kernel_size {kernel}")
    _check_fit(
        mean, kernel, padding, dilation, [step - 1 for step in stride] if ceil_mode else None
    )
    if mode == "avg":
        if dilation != [1] * dims:
            raise ValueError(f'dilation is {dilation}, but must be 1 unless mode="max"')
        var = nan_if_negative(var).expand_as(mean)
        with no_autocast(mean):
            return _average_pool(mean, var, kernel, stride, padding, ceil_mode, count_include_pad)
    settings = zip(kernel, stride, padding, dilation, strict=True)
    axes = [maximum.Axis(*sizes, bool(ceil_mode)) for sizes in settings]
    return _max_pool(mean, var.expand_as(mean), axes, use_kernels)
