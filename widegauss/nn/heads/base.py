"""What every head has: dense Gaussian layers, with one activation between them."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.nn.layers import GaussianLinear
from widegauss.nn.sampling import heads as sampling
from widegauss.nn.sampling.heads import Total, unshared
from widegauss.nn.scalers import check_features
from widegauss.ops.sampling import Draws

PerLayer = float | Sequence[float]


def per_layer(name: str, value: PerLayer, *, or_zero: bool = False, layers: int = 2) -> list[float]:
    """From one number, a (hidden, output) pair, or one for each layer."""
    values = list(value) if isinstance(value, tuple | list) else [value, value]
    if len(values) == 2:
        values = values[:1] * (layers - 1) + values[1:]
    if len(values) != layers:
        each = "two layers" if layers == 2 else f"{layers} layers, or a (hidden, output) pair"
        raise ValueError(f"{name} is {value!r}, but must be a number, or one for each of {each}")
    return [checks.positive(name, each, or_zero=or_zero) for each in values]


class Head(nn.Module):
    """Maps [..., in_features] to the output's M and Q.

    `width` is the output layer's fan-in, and `units` the part of it that this process holds.
    """

    hidden: GaussianLinear | None  # the last hidden layer
    output: GaussianLinear
    activation: Activation
    width: int
    units: range

    def _set_activation(self, activation: ActivationLike) -> None:
        """A module is copied and becomes a child, so that the network freezes and seals it."""
        self.activation = resolve(activation)
        if isinstance(self.activation.function, nn.Module):
            self.custom = copy.deepcopy(self.activation.function).eval()
            self.activation = resolve(self.custom)

    @property
    def layers(self) -> list[GaussianLinear]:
        """From the input to the output."""
        raise NotImplementedError

    @property
    def in_features(self) -> int:
        return self.layers[0].in_features

    def check_input(self, x: Tensor) -> Tensor:
        return check_features(x, self.in_features)

    def forward(
        self,
        x: Tensor,
        total: Total = unshared,
        *,
        scale_input: bool = False,
        covariance: str = "full",
    ) -> tuple[Tensor, Tensor]:
        """`scale_input` divides `x` by sqrt(fan_in) in place of the weights, which rounds
        differently and spares a training step two passes over them."""
        x, first = self.check_input(x), self.layers[0].weight
        if scale_input:
            return self._moments(x * first.scale, (first.mean, first.std), total, covariance)
        return self._moments(x, first.moments(), total, covariance)

    def _moments(
        self, x: Tensor, first: tuple[Tensor, Tensor], total: Total, covariance: str
    ) -> tuple[Tensor, Tensor]:
        """M and Q, with `first` as the means and deviations of the first layer's weights."""
        raise NotImplementedError

    def rsample(self, x: Tensor, total: Total = unshared) -> Tensor:
        """One differentiable draw of the outputs for each row, from torch's generator."""
        return sampling.differentiable_draw(self, x, total)

    def sampler(
        self, x: Tensor, total: Total = unshared
    ) -> Callable[[Draws], tuple[Tensor, Tensor]]:
        """A function that draws the real outputs for the rows of `x`: see `sampling.heads`."""
        return sampling.sampler(self, x, total)

    def noise_underflows(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return sampling.noise_underflows(self.layers[0], x, dtype)

    def extra_repr(self) -> str:
        return "" if self.hidden is None else f"activation={self.activation.name}"
