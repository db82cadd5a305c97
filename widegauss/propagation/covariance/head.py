"""Q where the outputs are the one noisy dense layer's own result. It needs no trace, since the
plain pass has found that layer's inputs."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.ops.descent import weighted_gram
from widegauss.propagation.covariance.base import variances
from widegauss.propagation.model.model import Model
from widegauss.propagation.noise.terms import LayerTerm, Loadings


class _Jacobian(NamedTuple):
    """By a weight or a bias, as a matrix [q, n]. One G stands for all the examples. No noise of a
    last layer asks for the `whole` of it."""

    inputs: Tensor  # [B, n]
    q: int
    is_product: bool = True

    def products(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        identity = torch.eye(self.q, dtype=self.inputs.dtype, device=self.inputs.device)
        yield slice(None), identity[None, :, :, None], self.inputs[:, None]

    def terms(self, variance: Tensor, directions: Tensor) -> Iterator[LayerTerm]:
        shape = self.q, self.inputs.shape[1]
        for product in self.products():
            yield LayerTerm(*product, variance.reshape(shape), directions.reshape(-1, *shape))


def covariance(model: Model, diagonal: bool) -> Tensor:
    """[B, q, q], or its diagonal."""
    (rows, q), loadings = model.plain.shape, []
    Q = model.plain.new_zeros((rows, q) if diagonal else (rows, q, q))
    for name, inputs in model.layer_inputs.items():
        noise, mean = model.noises[name], model.means[name]
        if noise.is_independent:
            variances(Q).add_(inputs.square() @ noise.own_variance(mean).reshape(q, -1).T)
            continue
        no_draws = mean.new_empty(0, *noise.coordinates(mean))
        for each in noise.terms(_Jacobian(inputs, q), mean, no_draws):  # type: ignore[arg-type]
            if isinstance(each, Loadings):
                loadings.append(each.J)
                continue
            for term in each.terms():
                # The examples share J, so one matrix product is the fastest way to a diagonal.
                J, variance = term.J[0], term.variance
                Q += variance @ J.square().T if diagonal else weighted_gram(variance, J, False)
    if loadings:
        J = sum(loadings[1:], loadings[0])
        Q += weighted_gram(J.new_ones(rows, J.shape[2]), J, diagonal)
    return Q
