"""Maps of the input that are fitted on the prior's rows, and then frozen."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss.data.rounded import rounded_location, rounded_scale


def check_features(x: Tensor, features: int) -> Tensor:
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(
            f"the input has shape {tuple(x.shape)}, but the network takes {features} features"
        )
    return x


class Scaler(nn.Module):
    """A subclass keeps what it fitted in buffers, and all else in its `spec`."""

    kind: ClassVar[str]
    takes_empty: ClassVar[bool] = False  # whether NaN in its input stands for an empty cell
    _kinds: ClassVar[dict[str, type["Scaler"]]] = {}

    def __init_subclass__(cls) -> None:
        Scaler._kinds[cls.kind] = cls

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the network's outputs, if this knows them."""
        return ()

    @property
    def column_names(self) -> list[str] | None:
        return None

    def made_up_rows(self, count: int, generator: torch.Generator) -> Tensor | None:
        """Inputs like those that it was fitted on, if plain random numbers would not do."""
        return None

    def spec(self) -> dict[str, Any]:
        """Plain data, which is saved with the model and covered by its certificate."""
        raise NotImplementedError

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        """A scaler with buffers of the right shapes, which are yet to be loaded."""
        raise NotImplementedError

    @staticmethod
    def build(kind: str, spec: Mapping[str, Any]) -> "Scaler":
        return Scaler._kinds[checks.choice("the scaler's kind", kind, Scaler._kinds)].from_spec(
            spec
        )


class Standardize(Scaler):
    """(x - shift) / scale for each feature."""

    kind = "standardize"
    shift: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    @classmethod
    def fitted(cls, batches: Iterable[Tensor]) -> Self:
        """In float64 and in one pass, holding one batch at a time (Chan's update)."""
        count = 0
        for x in (batch.double() for batch in batches):
            own_mean, own_std = x.mean(0), x.std(0, correction=0)
            if count == 0:
                mean, std, (low, high) = own_mean, own_std, x.aminmax(dim=0)
            else:
                share, gap = len(x) / (count + len(x)), own_mean - mean
                within = (1 - share) * std.square() + share * own_std.square()
                mean, std = mean + share * gap, (within + share * (1 - share) * gap.square()).sqrt()
                low, high = torch.minimum(low, x.amin(0)), torch.maximum(high, x.amax(0))
            count += len(x)
        # A column that barely varies in these rows must not blow up in others.
        reach = torch.maximum(high - mean, mean - low)
        # Exact figures would give away an extreme row, or the one row in which a column differs.
        scales = [*map(rounded_scale, torch.maximum(std, reach / 3).tolist())]
        shifts = [*map(rounded_location, mean.tolist(), scales)]
        shift, scale = torch.tensor([shifts, scales], dtype=mean.dtype, device="cpu").to(
            mean.device
        )
        scaler = cls(len(mean))
        scaler.shift = torch.where(high > low, shift, mean)
        scaler.scale = torch.where(high > low, scale, 1.0)
        return scaler

    def spec(self) -> dict[str, Any]:
        return {"features": len(self.shift)}

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        return cls(spec["features"])

    def forward(self, x: Tensor) -> Tensor:
        return (check_features(x, len(self.shift)) - self.shift) / self.scale
