"""A head with one wide hidden layer."""

from typing import Any

from torch import Tensor

from widegauss import ops
from widegauss._migrations import old_state
from widegauss._utils import checks
from widegauss.activations import ActivationLike
from widegauss.nn.heads.base import Head, Total
from widegauss.nn.heads.linear import LinearHead
from widegauss.nn.heads.seeded import PerLayer, seeded_layers
from widegauss.nn.layers import GaussianLinear
from widegauss.reference.linear import add_bias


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
