"""Moments through pooling, and through a convolution, which is torch's own on every device."""

from torch import Tensor

from widegauss.ops.moments.layer import layer_moments
from widegauss.reference import windows
from widegauss.reference.arguments import Operand
from widegauss.reference.windows import Sizes, conv_moments

__all__ = ["conv_moments", "pool_moments"]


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
) -> tuple[Tensor, Tensor]:
    """The mean and variance of each window's average, or with `mode="max"` of its largest entry.

    `mean` is [batch, channels, *sizes], with 1, 2 or 3 sizes; without the batch, as under `vmap`,
    give `kernel_size` as a tuple. The other arguments are those of torch's pooling.

    The inputs count as independent. An average is then exact. A maximum takes them as Gaussian,
    and is exact for two of them or with no variance; for more it matches moments pair by pair.
    After a convolution they are correlated, and the variance is rough: see `conv_moments`.
    """
    window = (stride, padding, dilation, ceil_mode, count_include_pad)
    return windows.pool(layer_moments, mean, var, kernel_size, mode, *window)
