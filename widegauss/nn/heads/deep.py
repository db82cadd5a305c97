"""A head with several hidden layers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from widegauss import ops
from widegauss._utils import checks
from widegauss.activations import ActivationLike
from widegauss.nn.heads.base import Head, Total
from widegauss.nn.heads.seeded import seeded_layers
from widegauss.nn.layers import GaussianLinear


class DeepHead(Head):
    """Several hidden layers. M and Q are the approximation of `deep_moments`; draws are exact.

    `prior` are the options of `GaussianHead` that make its prior.
    """

    hidden: GaussianLinear

    def __init__(
        self,
        in_features: int,
        widths: Sequence[int],
        out_features: int,
        *,
        activation: ActivationLike,
        **prior: Any,
    ) -> None:
        super().__init__()
        sizes = [
            checks.integer("in_features", in_features),
            *(checks.integer(f"width[{i}]", width) for i, width in enumerate(widths)),
            checks.size("out_features", out_features, "classes"),
        ]
        self._set_activation(activation)
        self.width, self.units = sizes[-2], range(sizes[-2])
        *lower, hidden, output = seeded_layers(sizes, self.units, **prior)
        self.lower, self.hidden, self.output = nn.ModuleList(lower), hidden, output

    @property
    def layers(self) -> list[GaussianLinear]:
        return [*self.lower, self.hidden, self.output]

    def _moments(
        self, x: Tensor, first: tuple[Tensor, Tensor], total: Total, covariance: str
    ) -> tuple[Tensor, Tensor]:
        bottom, *rest = self.layers
        layers = [(*first, *bottom.bias_moments()), *(layer.moments() for layer in rest)]
        return ops.deep_moments(x, layers, activation=self.activation, covariance=covariance)
