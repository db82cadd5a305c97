"""The covariance of correlated logits, as the softmax ops take it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Covariance(NamedTuple):
    """`matrix` is the whole of it, [rows, q, q], if `diagonal` has no columns.

    Otherwise `matrix` is a factor [rows, q, rank], and `diagonal` [rows, q] adds to its square.
    """

    matrix: Tensor
    diagonal: Tensor

    @property
    def is_full(self) -> bool:
        return self.diagonal.shape[1] == 0

    def detach(self) -> "Covariance":
        return Covariance(self.matrix.detach(), self.diagonal.detach())

    def scaled(self, gain: Tensor) -> "Covariance":
        """That of the logits times a `gain` for each row, [rows, 1]."""
        matrix = self.matrix * (gain.square() if self.is_full else gain)[..., None]
        return Covariance(matrix, self.diagonal * gain.square())

    def variance(self) -> Tensor:
        if self.is_full:
            return self.matrix.diagonal(0, 1, 2)
        return torch.linalg.vecdot(self.matrix, self.matrix) + self.diagonal

    def times(self, vectors: Tensor) -> Tensor:
        """Its product with each of `vectors`, [rows, count, q]."""
        product = vectors @ self.matrix
        if self.is_full:
            return product
        return torch.addcmul(product @ self.matrix.mT, vectors, self.diagonal[:, None])

    def variance_around(self, weights: Tensor) -> Tensor:
        """The variance of each logit less the mix of all by `weights`, [rows, q]."""
        with_mix = self.times(weights[:, None])[:, 0]
        of_mix = (weights * with_mix).sum(1, keepdim=True)
        return (self.variance() - 2 * with_mix + of_mix).clamp(min=0)
