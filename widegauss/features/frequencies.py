"""An image's lowest spatial frequencies."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from widegauss.features.step import Step
from widegauss.features.windows import positions, separable


@dataclass(frozen=True)
class LowFrequencies(Step):
    """The `size` by `size` lowest coefficients of the orthonormal two-dimensional DCT-II.

    They come in row-major order, without the constant one unless `constant` is set. Images
    [B, H, W] or [B, C, H, W] give [B, C (size² - 1)] or [B, C size²], channel after channel.
    """

    kind = "low_frequencies"
    size: int = 12
    constant: bool = False

    def __post_init__(self) -> None:
        self._check_flag("constant")
        self._check_integer("size", 1 if self.constant else 2)

    def _apply(self, x: Tensor) -> Tensor:
        images = self._images(x)
        height, width = images.shape[2:]
        if self.size > min(height, width):
            wanted = f"at most {min(height, width)} for images of {height} by {width}"
            raise ValueError(self._complaint("size", wanted))
        spectrum = separable(images, self._basis(height), self._basis(width)).flatten(2)
        return (spectrum if self.constant else spectrum[..., 1:]).flatten(1)

    def _basis(self, length: int) -> Tensor:
        phase = torch.outer(positions(self.size), positions(length) + 0.5) * (math.pi / length)
        basis = phase.cos() * math.sqrt(2 / length)
        basis[0] /= math.sqrt(2)
        return basis
