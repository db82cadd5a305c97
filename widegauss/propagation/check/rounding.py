"""How much of a difference between two passes of the model may be rounding."""

import torch
from torch import Tensor

from widegauss.propagation.model.model import Model

ROUNDINGS = 16  # the error of a pass, in units of its format's eps
_TF32_ERROR = 1e-3  # it keeps ten bits, and a GPU may use it for float32


def error_of_a_pass(model: Model, at_full_precision: bool = False) -> float:
    """The relative one."""
    dtypes = {t.dtype for t in (model.plain, *model.tensors) if t.is_floating_point() and t.dim()}
    if torch.float32 in dtypes and not (model.plain.is_cpu or at_full_precision):
        return _TF32_ERROR
    return ROUNDINGS * max(torch.finfo(dtype).eps for dtype in dtypes)


def size_over_noise(model: Model) -> Tensor:
    """The size of the noisy tensors, over that of their noise."""
    size = noise = model.plain.new_zeros(())
    for name, each in model.noises.items():
        mean = model.means[name]
        size, noise = size.hypot(mean.norm().to(size)), noise.hypot(each.size(mean).to(size))
    return (size / noise).nan_to_num(0, 0)


def output_sizes(plain: Tensor) -> Tensor:
    """What each output's rounding is relative to.

    An output near zero is a sum of terms as large as the others. Some may be masked to -1e9.
    """
    sizes = plain.where(plain.isfinite(), 0).abs()
    return sizes.maximum(sizes.kthvalue(plain.shape[1] // 2 + 1, 1, keepdim=True).values)
