"""G diag(r) G^T for each example, left to the BLAS.

As an op it stays in full precision under autocast in the backward pass too, keeps only G for that
pass, and takes one product there where autograd would take two.
"""

from typing import Any

from torch import Tensor

from widegauss.ops._registration.registry import define_differentiable
from widegauss.reference import deep
from widegauss.reference.arguments import no_autocast


def _fake(response: Tensor, variance: Tensor, diagonal: bool) -> Tensor:
    rows, q, _ = response.shape
    return response.new_empty((rows, q) if diagonal else (rows, q, q))


def _forward(ops: Any, response: Tensor, variance: Tensor, diagonal: bool) -> Tensor:
    with no_autocast(response):
        return deep.weighted_gram(response, variance, diagonal).contiguous()


def _backward(
    ops: Any, by_result: Tensor, response: Tensor, variance: Tensor, diagonal: bool, needs: int
) -> list[Tensor]:
    with no_autocast(response):
        if diagonal:
            pulled = (2 * by_result[..., None] * response).contiguous()
        else:
            pulled = (by_result + by_result.mT) @ response
    by_variance = [(pulled * response).sum(1).mul_(0.5).contiguous()] if needs & 2 else []
    by_response = [pulled.mul_(variance[:, None])] if needs & 1 else []
    return by_response + by_variance


weighted_gram = define_differentiable(
    "weighted_gram",
    ["Tensor response", "Tensor variance"],
    ["bool diagonal"],
    1,
    fake=_fake,
    twin=deep.weighted_gram,
    kernel=_forward,
    backward_kernel=_backward,
    row_arguments=2,
)
