"""A head with several wide hidden layers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from widegauss import ops
from widegauss._utils import checks
from widegauss.activations import ActivationLike
from widegauss.nn.heads.base import Head
from widegauss.nn.heads.wide import seeded_layers
from widegauss.nn.layers import GaussianLinear
from widegauss.nn.sampling.heads import Total


class DeepHead(Head):
    """M and Q are those of `deep_moments`, which is an approximation. Draws are the real network's.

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
            checks.whole("in_features", in_features),
            *(checks.whole(f"width[{i}]", width) for i, width in enumerate(widths)),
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
