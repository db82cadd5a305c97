"""The downward pass of `deep_moments`, where G is the outputs' response to a layer's units."""

from torch import Tensor


def weighted_gram(variance: Tensor, response: Tensor, diagonal: bool) -> Tensor:
    """G diag(r) G^T, or its diagonal, for r [rows, units] and G [rows, q, units] or [q, units]."""
    weighted = response * variance[:, None]
    if diagonal:
        return (weighted * response).sum(-1)
    product = weighted @ response.mT
    return (product + product.mT) / 2


def descend(
    variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
) -> tuple[Tensor, Tensor]:
    """One layer's part of Q, and the G of the layer below."""
    return weighted_gram(variance, response, diagonal), (response * slope[:, None]) @ weight
