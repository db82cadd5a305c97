"""The table of activations."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Row k is case k of `with_activation` in csrc/math/activations.h.
_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda y, _: torch.relu(y),
    "leaky_relu": lambda y, slope: torch.nn.functional.leaky_relu(y, slope),
    "abs": lambda y, _: y.abs(),
    "sin": lambda y, _: y.sin(),
    "sign": lambda y, _: torch.where(y.isnan(), y, y.sign()),
    "erf": lambda y, _: y.erf(),
    "gelu": lambda y, _: y * torch.special.ndtr(y),
}
ACTIVATIONS = tuple(_FUNCTIONS)


@dataclass(frozen=True)
class Activation:
    """An activation and its parameter. Calling it applies it."""

    name: str
    parameter: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in ACTIVATIONS:
            raise ValueError(
                f"activation is {self.name!r}, but must be one of {', '.join(ACTIVATIONS)}"
            )
        if not -math.inf < self.parameter < math.inf:
            raise ValueError(f"the slope of {self.name} is {self.parameter}, but must be finite")

    @property
    def kind(self) -> int:
        return ACTIVATIONS.index(self.name)

    def __call__(self, y: Tensor) -> Tensor:
        return _FUNCTIONS[self.name](y, self.parameter)


def LeakyReLU(negative_slope: float = 0.01) -> Activation:
    """`leaky_relu` with a slope of your choice; the bare name has torch's 0.01."""
    return Activation("leaky_relu", float(negative_slope))


def resolve(activation: str | Activation) -> Activation:
    if isinstance(activation, Activation):
        return activation
    return LeakyReLU() if activation == "leaky_relu" else Activation(activation)
