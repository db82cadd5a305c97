"""Straightens a slanted image."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from widegauss.features.step import Step
from widegauss.features.windows import like, positions

_PIXEL_VARIANCE = 1 / 12  # of a unit square, along one axis


@dataclass(frozen=True)
class Deskew(Step):
    """Centre a bright figure on a zero background, stand it upright, and optionally resize it.

    Read the positive pixels as a distribution of unit squares, with mean `(cy, cx)`, variances
    `vy` and `vx`, and covariance `c`. Its slant is `a = c / vy`. With coordinates measured from
    the middle of the image, the output at `(y, x)` is the input at

        (cy + sy y,  cx + sx x + a sy y),

    interpolated bilinearly, with zeros outside. Without `size`, `sy = sx = 1`. With it,

        sy = sqrt(vy) / size,    sx = sy ((vx - a c) / vy)^(aspect / 2),

    so the figure's vertical standard deviation becomes `size` pixels. An `aspect` of 0 keeps its
    proportions, and 1 makes it as wide as it is tall. The shape of the batch is kept.
    """

    kind = "deskew"
    size: float | None = None
    aspect: float = 0.0

    def __post_init__(self) -> None:
        self._check_real("aspect", 0, 1)
        if self.size is not None:
            self._check_real("size", positive=True)
        elif self.aspect != 0:
            raise ValueError(self._complaint("aspect", "0 unless a size is given"))

    def _apply(self, x: Tensor) -> Tensor:
        images = self._images(x, grey=True)
        height, width = images.shape[2:]
        rows = like(x, positions(height) - (height - 1) / 2)[:, None]
        columns = like(x, positions(width) - (width - 1) / 2)

        ink = images[:, 0].clamp_min(0)
        total = ink.sum((1, 2), keepdim=True)
        ink = ink / torch.where(total == 0, 1.0, total)

        def mean(values: Tensor) -> Tensor:
            return (ink * values).sum((1, 2), keepdim=True)

        center_y, center_x = mean(rows), mean(columns)
        dy, dx = rows - center_y, columns - center_x
        var_y = mean(dy * dy) + _PIXEL_VARIANCE
        slant = mean(dy * dx) / var_y

        if self.size is not None:
            # This is vx - a c, as a sum of squares that cannot cancel.
            var_x = mean((dx - slant * dy) ** 2) + (1 + slant**2) * _PIXEL_VARIANCE
            stride = var_y.sqrt() / self.size
            rows = rows * stride
            columns = columns * stride * (var_x / var_y) ** (self.aspect / 2)

        source_x = (center_x + columns + slant * rows) * (2 / width)
        source_y = (center_y + rows) * (2 / height)
        grid = torch.stack((source_x, source_y.expand_as(source_x)), dim=-1)
        return grid_sample(images, grid, align_corners=False).reshape(x.shape)
