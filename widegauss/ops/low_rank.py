"""A covariance of many outputs, as a few columns and a diagonal."""

from typing import NamedTuple

import torch
from torch import Tensor


class LowRank(NamedTuple):
    """The covariance `factor @ factor.mT + diag(diagonal)`.

    The fields are in the order of `torch.distributions.LowRankMultivariateNormal`.

    Attributes:
        factor: [..., q, rank].
        diagonal: [..., q], the part of each variance that `factor` leaves.
    """

    factor: Tensor
    diagonal: Tensor

    @property
    def variance(self) -> Tensor:
        """[..., q]: each output's whole variance."""
        return self.factor.square().sum(-1) + self.diagonal

    def dense(self) -> Tensor:
        """Returns the covariance as a matrix, [..., q, q]."""
        return self.factor @ self.factor.mT + torch.diag_embed(self.diagonal)
