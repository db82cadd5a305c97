"""How much of a difference between two passes of the model may be rounding."""

import torch
from torch import Tensor

from widegauss.propagation.model.model import Model, unmasked

ROUNDINGS = 16  # the error of a pass, in units of its format's eps


def error_of_a_pass(model: Model) -> float:
    """The relative one."""
    dtypes = {t.dtype for t in (model.plain, *model.tensors) if t.is_floating_point() and t.dim()}
    return ROUNDINGS * max(torch.finfo(dtype).eps for dtype in dtypes)


def size_over_noise(model: Model) -> Tensor:
    """The size of the noisy tensors, over that of their noise."""
    size = noise = model.plain.new_zeros(())
    for name, each in model.noises.items():
        mean = model.means[name]
        size, noise = size.hypot(mean.norm().to(size)), noise.hypot(each.size(mean).to(size))
    return (size / noise).nan_to_num(0, 0)


def typical(values: Tensor) -> Tensor:
    """[B, 1]: each row's median size. Torch's own `median` is not deterministic on a GPU."""
    middle = values.shape[1] // 2
    return unmasked(values).abs().sort(1).values[:, middle : middle + 1]


def output_sizes(plain: Tensor) -> Tensor:
    """What each output's rounding is relative to. One near zero may be a sum of larger terms."""
    return plain.abs().nan_to_num(0, 0).maximum(typical(plain))


def of_outputs(model: Model, plain: Tensor, deviations: Tensor) -> Tensor:
    """The rounding in each output. A sum of larger terms also has their deviation, which tells it
    from an output that is small throughout."""
    ratio = typical(unmasked(plain) / deviations) + size_over_noise(model)
    return error_of_a_pass(model) * (plain.abs().nan_to_num(0, 0) + ratio * deviations)
