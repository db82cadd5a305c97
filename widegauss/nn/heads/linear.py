"""A head with no hidden layer."""

import torch
from torch import Tensor

from widegauss._utils.precision import widened
from widegauss.activations import ActivationLike
from widegauss.nn.heads.base import Head, Total
from widegauss.nn.layers import GaussianLinear
from widegauss.ops import arguments
from widegauss.ops.dense import preactivations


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
