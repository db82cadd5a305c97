"""Random changes to training images."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from widegauss._utils import checks


@dataclass(frozen=True)
class Jitter:
    """A random affine map of each image, [B, H, W] or [B, C, H, W], on a background of zeros.

    With the image spanning -1 to 1, each of the map's six entries is within `amount` of the
    identity's.
    """

    amount: float

    def __post_init__(self) -> None:
        checks.positive("jitter", self.amount)

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() not in (3, 4):
            raise ValueError(f"x has shape {tuple(x.shape)}, but jitter needs a batch of images")
        images = x if x.dim() == 4 else x[:, None]
        identity = torch.eye(2, 3, dtype=x.dtype, device=x.device)
        maps = x.new_empty(len(x), 2, 3).uniform_(-self.amount, self.amount) + identity
        grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, align_corners=False).reshape(x.shape)
