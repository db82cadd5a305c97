"""What every head shares."""

import copy
from collections.abc import Callable

from torch import Tensor, nn

from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.nn.layers import GaussianLinear
from widegauss.nn.scalers import check_features

Total = Callable[[Tensor], Tensor]  # sums over the processes that share a layer's width


def unshared(tensor: Tensor) -> Tensor:
    return tensor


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

    def extra_repr(self) -> str:
        return "" if self.hidden is None else f"activation={self.activation.name}"
