"""Subtracts a blurred copy, within channels or across them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from widegauss.features.step import Step
from widegauss.features.windows import gaussian, like, offsets, separable


@dataclass(frozen=True)
class Sharpen(Step):
    """`x -> x - amount blur(x)` within each channel of [B, C, H, W] or [B, H, W].

    The blur is a mean over the positions inside the frame, with weights
    `exp(-(dy² + dx²) / (2 sigma²))`, and none where `|dy|` or `|dx|` exceeds `5 sigma`.

    What all examples have in common tells no class from another, yet it multiplies the noise in the
    weights. In pooled gradients most of it is smooth, so this removes it without looking at data.
    """

    kind = "sharpen"
    amount: float = 0.75
    sigma: float = 1.0

    def __post_init__(self) -> None:
        self._check_real("amount", 0, 1)
        self._check_real("sigma", 0.2)

    def _apply(self, x: Tensor) -> Tensor:
        height, width = self._images(x).shape[2:]
        vertical, horizontal = (_average(offsets(n), self.sigma) for n in (height, width))
        return x - self.amount * separable(x, vertical, horizontal)


@dataclass(frozen=True)
class SharpenChannels(Step):
    """`x -> x - amount blur(x)` across the channels of [B, C, ...], which form a ring.

    The blur is a mean with weights `exp(-d² / (2 sigma²))`, and none beyond `5 sigma`, where `d`
    counts the channels the shorter way round. It suits the directions of `OrientedGradients`.
    """

    kind = "sharpen_channels"
    amount: float = 0.75
    sigma: float = 2.0

    def __post_init__(self) -> None:
        self._check_real("amount", 0, 1)
        self._check_real("sigma", 0.2)

    def _apply(self, x: Tensor) -> Tensor:
        channels = x.shape[1]
        distance = offsets(channels).abs()
        weights = _average(torch.minimum(distance, channels - distance), self.sigma)
        blurred = x.movedim(1, -1) @ like(x, weights).T
        return x - self.amount * blurred.movedim(-1, 1)


def _average(offset: Tensor, sigma: float) -> Tensor:
    weights = gaussian(offset, sigma)
    return weights / weights.sum(1, keepdim=True)
