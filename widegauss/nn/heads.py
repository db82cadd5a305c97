"""The last layers of a network, whose weights training integrates over and does not draw.

A head has dense Gaussian layers, with one activation between them.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from widegauss import ops
from widegauss._compat import old_state
from widegauss._utils import checks
from widegauss._utils.precision import widened
from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.nn import head_sampling as sampling
from widegauss.nn.gaussian import prior_means
from widegauss.nn.head_sampling import Total, unshared
from widegauss.nn.layers import GaussianLinear
from widegauss.nn.scalers import check_features
from widegauss.ops import arguments
from widegauss.ops.dense import preactivations
from widegauss.ops.sampling import Draws
from widegauss.reference.linear import add_bias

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

    def _for_sampling(self) -> sampling.HeadLayers:
        return sampling.HeadLayers(self.layers, self.activation, self.units)

    def rsample(self, x: Tensor, total: Total = unshared) -> Tensor:
        """One differentiable draw of the outputs for each row, from torch's generator."""
        return sampling.differentiable_draw(self._for_sampling(), self.check_input(x), total)

    def sampler(
        self, x: Tensor, total: Total = unshared
    ) -> Callable[[Draws], tuple[Tensor, Tensor]]:
        """A function that draws the real outputs for the rows of `x`: see `head_sampling`."""
        return sampling.sampler(self._for_sampling(), self.check_input(x), total)

    def noise_underflows(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return sampling.noise_underflows(self.layers[0], x, dtype)

    def extra_repr(self) -> str:
        return "" if self.hidden is None else f"activation={self.activation.name}"


class LinearHead(Head):
    """One dense layer, whose outputs are exactly Gaussian, and independent.

    `activation` is never applied. Saved models name one all the same.
    """

    def __init__(self, output: GaussianLinear, activation: ActivationLike = "relu") -> None:
        super().__init__()
        self._set_activation(activation)
        self.hidden, self.output = None, output
        self.width, self.units = output.in_features, range(output.in_features)

    @property
    def layers(self) -> list[GaussianLinear]:
        return [self.output]

    def _moments(
        self, x: Tensor, first: tuple[Tensor, Tensor], total: Total, covariance: str
    ) -> tuple[Tensor, Tensor]:
        dtype = widened(x.dtype)
        operands = (x, *first, *self.output.moments()[2:])
        mu, v = preactivations(*(operand.to(dtype) for operand in operands))
        variances = v.expand_as(mu)
        return mu, variances if arguments.is_diagonal(covariance) else torch.diag_embed(variances)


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
    seed, count = checks.integer("seed", seed, 0, 2**64 - 1), len(sizes) - 1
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
    """The paper's head: a wide dense layer, an activation, and a dense layer. M and Q are exact.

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
        inputs, self.width = (
            checks.integer("in_features", in_features),
            checks.integer("width", width),
        )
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
        old_state.upgrade_head(self, LinearHead)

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
        return add_bias(total(M), total(Q), *self.output.bias_moments())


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
