"""The paper's network: one wide hidden layer."""

from typing import Any

from torch import Tensor

from widegauss.activations import Activation
from widegauss.features import FeatureMap
from widegauss.nn.head import GaussianHead, PerLayer, per_layer
from widegauss.nn.network import Network


class WideNet(Network):
    """F(x) = W1 activation(W0 x), every weight an independent Gaussian. `net(x)` gives M and Q.

    It expects inputs of mean square near 1, after `features` if there are any. It starts at its
    prior: unit-scale means `prior_mean_scale * N(0, 1)`, drawn from `seed`, and deviations
    `prior_std`. Each of the two is a number, or a (hidden, output) pair. The defaults are the
    paper's.
    """

    def __init__(
        self,
        in_features: int,
        width: int,
        out_features: int,
        *,
        activation: str | Activation = "relu",
        seed: int = 0,
        bias: bool = False,
        learn_std: bool = False,
        prior_std: PerLayer = 1.0,
        prior_mean_scale: PerLayer = 1.0,
        features: FeatureMap | None = None,
    ) -> None:
        options: dict[str, Any] = {
            "bias": bool(bias),
            "learn_std": bool(learn_std),
            "prior_std": per_layer("prior_std", prior_std),
            "prior_mean_scale": per_layer("prior_mean_scale", prior_mean_scale, or_zero=True),
        }
        head = GaussianHead(
            in_features,
            width,
            out_features,
            activation=activation,
            seed=seed,
            units=self._own_units(width),
            **options,
        )
        super().__init__(features, None, head)
        self.in_features, self.width = int(in_features), int(width)
        self._options = {**options, "seed": int(seed)}

    def _own_units(self, width: int) -> range | None:
        return None

    def settings(self) -> dict[str, Any]:
        """The arguments that make this network's prior again."""
        sizes = {
            "in_features": self.in_features,
            "width": self.width,
            "out_features": self.out_features,
        }
        return {
            **sizes,
            **self._options,
            "activation": self.head.activation,
            "features": self.features,
        }

    def weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """mean0, std0, mean1 and std1 of `network_moments`. A fixed std is one number."""
        assert self.head.hidden is not None
        return *self.head.hidden.weight.moments(), *self.head.output.weight.moments()

    def biases(self) -> dict[str, Tensor]:
        """The bias arguments of `network_moments`; empty if there are none."""
        return {
            f"bias_{name}{i}": moment
            for i, layer in enumerate((self.head.hidden, self.head.output))
            if layer is not None and layer.bias is not None
            for name, moment in zip(("mean", "std"), layer.bias.moments(), strict=True)
        }
