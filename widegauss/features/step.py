"""What every step shares."""

import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor


def as_batch(x: Tensor) -> Tensor:
    """Check that `x` is a real batch. Any dtype but float64 becomes float32."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}; use torch.as_tensor(x)")
    if x.is_complex():
        raise TypeError(f"x must be real, got {x.dtype}")
    if x.ndim < 2 or 0 in x.shape[1:]:
        raise ValueError(
            f"x must be a batch [B, ...] with at least one value in each example, "
            f"got shape {list(x.shape)}"
        )
    return x if x.dtype == torch.float64 else x.float()


@dataclass(frozen=True)
class Step(ABC):
    """A fixed function of one example, called on a batch."""

    kind: ClassVar[str]

    def __call__(self, x: Tensor) -> Tensor:
        return self._apply(as_batch(x))

    def spec(self) -> dict[str, Any]:
        """The kind and every setting, ready for JSON."""
        return {"kind": self.kind, **asdict(self)}

    @abstractmethod
    def _apply(self, x: Tensor) -> Tensor: ...

    def _images(self, x: Tensor, *, grey: bool = False) -> Tensor:
        """View `x` as [B, C, H, W], where `grey` demands C = 1."""
        if x.ndim == 3:
            return x[:, None]
        if x.ndim != 4 or (grey and x.shape[1] != 1):
            raise ValueError(
                f"{self.kind}: x must have shape [B, H, W] or [B, {1 if grey else 'C'}, H, W], "
                f"got {list(x.shape)}"
            )
        return x

    # The checks store plain Python numbers, so that a NumPy scalar cannot reach a spec.

    def _check_real(
        self, name: str, low: float = -math.inf, high: float = math.inf, *, positive: bool = False
    ) -> None:
        value = getattr(self, name)
        if positive:
            wanted = "a finite number above 0"
        elif high < math.inf:
            wanted = f"a number from {low} to {high}"
        else:
            wanted = "a finite number" + (f" of at least {low}" if low > -math.inf else "")
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(self._complaint(name, wanted))
        number = float(value)
        if not (math.isfinite(number) and low <= number <= high) or (positive and number <= 0):
            raise ValueError(self._complaint(name, wanted))
        object.__setattr__(self, name, number)

    def _check_integer(self, name: str, low: int) -> None:
        value = getattr(self, name)
        wanted = f"an integer of at least {low}"
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(self._complaint(name, wanted))
        if int(value) < low:
            raise ValueError(self._complaint(name, wanted))
        object.__setattr__(self, name, int(value))

    def _check_flag(self, name: str) -> None:
        if not isinstance(getattr(self, name), bool):
            raise TypeError(self._complaint(name, "True or False"))

    def _complaint(self, name: str, wanted: str) -> str:
        return f"{self.kind}: {name} must be {wanted}, got {getattr(self, name)!r}"
