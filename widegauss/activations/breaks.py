"""Finds the inputs at which an elementwise function jumps or has a kink.

On a grid of spacing h, a fourth difference falls as h⁴ where the function is smooth, as h at a
kink, and not at all at a jump. The search zooms in on the largest ones, for a fixed number of
steps, so it never branches on a value.
"""

from collections.abc import Callable

import torch
from torch import Tensor

MOST_BREAKS = 4
_CELLS, _SPAN = 256, 5.0  # the first grid is sinh of an even one, out to sinh(_SPAN) = 74
_ZOOMS = 11  # each lays 16 cells over 4
_LEAST_SHARE = 1e-3  # of its first roughness, that a break keeps after two zooms


def _roughness(function: Callable[[Tensor], Tensor], grids: Tensor, like: Tensor) -> Tensor:
    """For grids [points, grids]: the relative fourth difference at all but the four outer points.

    It is the largest over the channels, each of which may have parameters of its own.
    """
    channels = like.shape[1:] if like.dim() > 1 else like.shape
    y = grids.reshape(-1, *[1] * len(channels)).expand(-1, *channels)
    values = function(y).reshape(*grids.shape, -1)
    size = 1 + values[:-4].abs() + values[4:].abs()
    return (values.diff(n=4, dim=0).abs() / size).nan_to_num(0.0, 0.0).amax(2)


@torch.no_grad()
def find_breaks(function: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """[4]: the strongest breaks of a function of tensors such as `like`. Spare entries are 0."""
    if like.numel() == 0:
        return like.new_zeros(MOST_BREAKS)
    even = torch.linspace(-_SPAN, _SPAN, _CELLS + 1, dtype=like.dtype, device=like.device)
    step = 2 * _SPAN / _CELLS
    rough, inner = _roughness(function, even.sinh()[:, None], like)[:, 0], even[2:-2]
    peaks, heights = [], []
    for _ in range(MOST_BREAKS):
        height, place = rough.max(0, keepdim=True)
        peaks.append(inner.gather(0, place))
        heights.append(height)
        rough = rough.masked_fill((inner - peaks[-1]).abs() < 3.5 * step, 0)

    found = torch.cat(peaks)
    found, cell = found.sinh(), found.cosh() * step
    offsets = torch.arange(-8, 9, device=like.device)[:, None]
    for zoom in range(1, _ZOOMS + 1):
        cell = cell / 4
        grids = found + cell * offsets
        height, place = _roughness(function, grids, like).max(0, keepdim=True)
        found = grids.gather(0, place + 2)[0]
        if zoom == 2:
            rounding = 32 * torch.finfo(like.dtype).eps
            is_break = height[0] > _LEAST_SHARE * torch.cat(heights) + rounding
    return torch.where(is_break, found, 0.0)
