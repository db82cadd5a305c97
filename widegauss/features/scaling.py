"""Steps that rescale examples of any shape."""

from dataclasses import dataclass

import torch
from torch import Tensor

from widegauss.features.step import Step


@dataclass(frozen=True)
class Affine(Step):
    """`x -> (x - shift) / scale`.

    A shift or scale measured on the certified examples makes the certificate false.
    """

    kind = "affine"
    shift: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        self._check_real("shift")
        self._check_real("scale", positive=True)

    def _apply(self, x: Tensor) -> Tensor:
        return (x - self.shift) / self.scale


@dataclass(frozen=True)
class Power(Step):
    """`x -> sign(x) |x|^exponent`. Below 1, it evens out strong and faint values."""

    kind = "power"
    exponent: float = 0.5

    def __post_init__(self) -> None:
        self._check_real("exponent", positive=True)

    def _apply(self, x: Tensor) -> Tensor:
        return x.abs().pow(self.exponent).copysign(x)


@dataclass(frozen=True)
class Normalize(Step):
    """Scale each example to a given root mean square: `x -> rms x / sqrt(mean(x²))`.

    With `center`, the example's own mean is subtracted first. An example that is then all zero
    stays so.
    """

    kind = "normalize"
    rms: float = 1.0
    center: bool = False

    def __post_init__(self) -> None:
        self._check_real("rms", positive=True)
        self._check_flag("center")

    def _apply(self, x: Tensor) -> Tensor:
        # With a peak of 1 the squares neither overflow nor vanish, and a constant row centres
        # to exactly 0 rather than to rounding noise.
        rows = x.flatten(1)
        rows = _divide(rows, rows.abs().amax(1, keepdim=True))
        if self.center:
            rows = rows - rows.mean(1, keepdim=True)
        rows = _divide(rows, rows.square().mean(1, keepdim=True).sqrt())
        return (self.rms * rows).reshape(x.shape)


def _divide(rows: Tensor, size: Tensor) -> Tensor:
    return rows / torch.where(size == 0, 1.0, size)
