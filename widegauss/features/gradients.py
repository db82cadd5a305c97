"""Pooled histograms of an image's gradients."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from widegauss.features.step import Step
from widegauss.features.windows import gaussian, offsets, positions, separable


@dataclass(frozen=True)
class OrientedGradients(Step):
    """Gradient strength by direction, pooled: [B, H, W] -> [B, orientations, cells, cells].

    Let `g(d; s)` be the density of N(0, s²), and 0 beyond `5 s`. The image is 0 outside its frame.

    1. The gradient at a pixel sums the pixels at offsets `(dy, dx)` with weights
       `(dy, dx) g(dy; smoothing) g(dx; smoothing) / smoothing²`.
    2. Channel `k` stands for the angle `2 pi k / orientations`, turning from rightward to downward.
       The gradient's length is shared linearly between the two channels nearest to its angle.
    3. The frame is cut into `cells` by `cells` rectangles of `h` by `w` pixels. Each sums the
       pixels at `(dy, dx)` from its middle with weights `g(dy; pooling h) g(dx; pooling w)`.
    """

    kind = "oriented_gradients"
    orientations: int = 8
    cells: int = 6
    smoothing: float = 0.7
    pooling: float = 0.5

    def __post_init__(self) -> None:
        self._check_integer("orientations", 2)
        self._check_integer("cells", 1)
        self._check_real("smoothing", 0.3)  # A narrower window hardly reaches the next pixel.
        self._check_real("pooling", 0.1)

    def _apply(self, x: Tensor) -> Tensor:
        images = self._images(x, grey=True)
        batch, _, height, width = images.shape
        if self.cells > min(height, width):
            wanted = f"at most {min(height, width)} for images of {height} by {width}"
            raise ValueError(self._complaint("cells", wanted))

        blur_y, slope_y = self._filters(height)
        blur_x, slope_x = self._filters(width)
        down = separable(images, slope_y, blur_x).contiguous()
        right = separable(images, blur_y, slope_x).contiguous()
        length = torch.hypot(down, right)
        channel = torch.atan2(down, right) * (self.orientations / (2 * math.pi))

        below = channel.floor()
        share = channel - below
        index = below.long() % self.orientations
        votes = images.new_zeros(batch, self.orientations, height, width)
        votes.scatter_(1, index, length * (1 - share))
        votes.scatter_(1, (index + 1) % self.orientations, length * share)
        return separable(votes, self._pool(height), self._pool(width)).contiguous()

    def _filters(self, pixels: int) -> tuple[Tensor, Tensor]:
        offset = offsets(pixels)
        blur = gaussian(offset, self.smoothing)
        return blur, blur * offset / self.smoothing**2

    def _pool(self, pixels: int) -> Tensor:
        pitch = pixels / self.cells
        middles = (positions(self.cells) + 0.5) * pitch - 0.5
        return gaussian(positions(pixels) - middles[:, None], self.pooling * pitch)
