"""The paper's head: one wide hidden layer."""

from typing import Any

from torch import Tensor

from widegauss import ops
from widegauss._utils import checks
from widegauss.activations import ActivationLike
from widegauss.nn.gaussian import prior_means
from widegauss.nn.heads.base import Head, PerLayer, per_layer
from widegauss.nn.heads.linear import LinearHead
from widegauss.nn.layers import GaussianLinear
from widegauss.nn.sampling.heads import Total
from widegauss.reference import linear


def seeded_layers(
    sizes: list[int],
    units: range,
    *,
    seed: int,
    bias: bool,
    learn_std: bool,
    prior_std: PerLayer,
    prior_mean_scale: PerLayer,
) -> list[GaussianLinear]:
    """Layers from `sizes[0]` inputs to `sizes[-1]` outputs, with `units` of the last hidden one."""
    seed, count = checks.whole("seed", seed, 0, 2**64 - 1), len(sizes) - 1
    stds = per_layer("prior_std", prior_std, layers=count)
    scales = per_layer("prior_mean_scale", prior_mean_scale, or_zero=True, layers=count)
    outputs = [*map(range, sizes[1:-2]), units, range(sizes[-1])]
    # Which of the seed's tensors are each layer's weight and bias. Saved priors depend on these.
    numbers = [*((4 + 2 * i, 5 + 2 * i) for i in range(count - 2)), (0, 2), (1, 3)]
    layers = []
    for i, (of_weight, of_bias) in enumerate(numbers):
        if i < count - 1:
            weight = prior_means(seed, of_weight, sizes[i], outputs[i], scales[i]).T
        else:
            weight = prior_means(seed, of_weight, sizes[-1], units, scales[i])
        shift = prior_means(seed, of_bias, 1, outputs[i], scales[i])[0] if bias else None
        layers.append(GaussianLinear.at(weight, shift, sizes[i], stds[i], learn_std))
    return layers


class GaussianHead(Head):
    """Dense, activation, dense. M and Q are exact.

    The prior's unit-scale means are `prior_mean_scale * N(0, 1)`, drawn from `seed`, and its
    deviations `prior_std`; each is a number or a (hidden, output) pair. `units` keeps a slice of
    the hidden layer only.
    """

    hidden: GaussianLinear

    def __init__(
        self,
        in_features: int,
        width: int,
        out_features: int,
        *,
        activation: ActivationLike = "relu",
        seed: int = 0,
        bias: bool = False,
        learn_std: bool = False,
        prior_std: PerLayer = 1.0,
        prior_mean_scale: PerLayer = 1.0,
        units: range | None = None,
    ) -> None:
        super().__init__()
        inputs, self.width = checks.whole("in_features", in_features), checks.whole("width", width)
        self._set_activation(activation)
        self.units = range(self.width) if units is None else units
        self.hidden, self.output = seeded_layers(
            [inputs, self.width, checks.size("out_features", out_features, "classes")],
            self.units,
            seed=seed,
            bias=bias,
            learn_std=learn_std,
            prior_std=prior_std,
            prior_mean_scale=prior_mean_scale,
        )

    @classmethod
    def of(
        cls, hidden: GaussianLinear | None, activation: ActivationLike, output: GaussianLinear
    ) -> Head:
        """A head of existing layers; with no hidden one, a `LinearHead`."""
        if hidden is None:
            return LinearHead(output, activation)
        head = cls.__new__(cls)
        Head.__init__(head)
        head._set_activation(activation)
        head.hidden, head.output = hidden, output
        head.width, head.units = output.in_features, range(output.in_features)
        return head

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "width" not in state:  # pickled in format 1, where this class was the linear head too
            self.width = len(self.units)
            if self.hidden is None:
                self.__class__ = LinearHead

    @property
    def layers(self) -> list[GaussianLinear]:
        return [self.hidden, self.output]

    def _moments(
        self, x: Tensor, first: tuple[Tensor, Tensor], total: Total, covariance: str
    ) -> tuple[Tensor, Tensor]:
        bias_mean, bias_std = self.hidden.bias_moments()
        M, Q = ops.network_moments(
            x,
            *first,
            *self.output.weight.moments(),
            activation=self.activation,
            bias_mean0=bias_mean,
            bias_std0=bias_std,
            covariance=covariance,
        )
        return linear.add_bias(total(M), total(Q), *self.output.bias_moments())
