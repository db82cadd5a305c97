"""The paper's network, with one wide hidden layer or several."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from widegauss.activations import ActivationLike
from widegauss.nn.base import Features
from widegauss.nn.heads import DeepHead, GaussianHead, Head
from widegauss.nn.heads.seeded import PerLayer, per_layer
from widegauss.nn.network import Network


class WideNet(Network):
    """F(x) = W1 activation(W0 x), every weight an independent Gaussian. `net(x)` gives M and Q.

    It expects inputs of mean square near 1, after `features` if there are any. It starts at its
    prior: unit-scale means `prior_mean_scale * N(0, 1)`, drawn from `seed`, and deviations
    `prior_std`. Each of the two is a number, a (hidden, output) pair, or one for each layer. The
    defaults are the paper's.

    A list of widths makes several hidden layers. M and Q are then those of `deep_moments`.
    """

    def __init__(
        self,
        in_features: int,
        width: int | Sequence[int],
        out_features: int,
        *,
        activation: ActivationLike = "relu",
        seed: int = 0,
        bias: bool = False,
        learn_std: bool = False,
        prior_std: PerLayer = 1.0,
        prior_mean_scale: PerLayer = 1.0,
        features: Features | None = None,
    ) -> None:
        widths: list[Any] = list(width) if isinstance(width, list | tuple) else [width]
        if not widths:
            raise ValueError("width is an empty list, but there must be a hidden layer")
        layers = len(widths) + 1
        options: dict[str, Any] = {
            "seed": seed,
            "bias": bool(bias),
            "learn_std": bool(learn_std),
            "prior_std": per_layer("prior_std", prior_std, layers=layers),
            "prior_mean_scale": per_layer(
                "prior_mean_scale", prior_mean_scale, or_zero=True, layers=layers
            ),
        }
        head = self._make_head(in_features, widths, out_features, activation=activation, **options)
        super().__init__(features, None, head)
        self.in_features = int(in_features)
        self.width: Any = head.width if len(widths) == 1 else [int(each) for each in widths]
        self._options = {**options, "seed": int(seed)}

    def _make_head(self, inputs: int, widths: list[Any], outputs: int, **options: Any) -> Head:
        if len(widths) == 1:
            return GaussianHead(inputs, widths[0], outputs, **options)
        return DeepHead(inputs, widths, outputs, **options)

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

    def _describe_layers(self) -> dict[str, Any]:
        return {"kind": "wide", **self.settings()}

    def weights(self) -> tuple[Tensor, ...]:
        """mean0, std0, mean1, std1, ..., as in `network_moments`. A fixed std is one number."""
        return tuple(moment for layer in self.head.layers for moment in layer.weight.moments())

    def biases(self) -> dict[str, Tensor]:
        """The bias arguments of `network_moments`; empty if there are none."""
        return {
            f"bias_{name}{i}": moment
            for i, layer in enumerate(self.head.layers)
            if layer.bias is not None
            for name, moment in zip(("mean", "std"), layer.bias.moments(), strict=True)
        }

    def layers(self) -> list[tuple[Tensor, ...]]:
        """The `layers` of `deep_moments`."""
        return [tuple(layer.moments()) for layer in self.head.layers]
