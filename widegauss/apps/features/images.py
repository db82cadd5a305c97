"""Steps for images: deskewing, low frequencies, oriented gradients and sharpening."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from widegauss.apps.features.step import Step


def positions(count: int) -> Tensor:
    """0, 1, ..., count - 1. Windows are built from these, in float64 on the CPU."""
    return torch.arange(count, dtype=torch.float64, device="cpu")


def offsets(count: int) -> Tensor:
    """The matrix whose entry (i, j) is j - i."""
    return positions(count) - positions(count)[:, None]


def gaussian(offset: Tensor, sigma: float) -> Tensor:
    """The density of N(0, sigma²), and 0 beyond 5 sigma, where it would breed slow subnormals."""
    density = torch.exp(-0.5 * (offset / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
    return density * (offset.abs() <= 5 * sigma)


def like(x: Tensor, matrix: Tensor) -> Tensor:
    """`matrix` in the dtype and on the device of `x`, with no wait for a GPU.

    It does not name that device, since an exported program would keep the name.
    """
    return x.new_empty(matrix.shape).copy_(matrix.to(x.dtype), non_blocking=x.is_cuda)


def separable(x: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """`vertical @ x @ horizontal.T` on the last two axes, in the dtype and on the device of `x`."""
    vertical, horizontal = like(x, vertical), like(x, horizontal)
    # Multiplying from the right makes each side one large product, not one for every image.
    return ((x @ horizontal.T).mT.contiguous() @ vertical.T).mT


_PIXEL_VARIANCE = 1 / 12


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
