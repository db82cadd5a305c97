"""The ops of the downward pass of `deep_moments`: `weighted_gram` and `descend`.

The response G is rows x q x width. One kernel does all that is not a matrix product in one pass
over G. On a CPU, `descend` takes the rows in tiles that stay in cache.
"""

from typing import Any

from torch import Tensor

from widegauss.formulas import deep as reference
from widegauss.ops._backward import define
from widegauss.ops._library import Function, Gradients, Needs
from widegauss.ops.products import empty, product

_TILE = 2560  # rows of a product, which is enough for its full speed


def _tiles(variance: Tensor, response: Tensor) -> list[tuple[slice, Tensor]]:
    """The rows of each tile, and their G, which at the top layer they all share."""
    rows, (q, units) = variance.shape[0], response.shape[-2:]
    step = max(1, max(_TILE, 2 * units) // q if variance.is_cpu else rows)
    parts = [slice(first, first + step) for first in range(0, rows, step)]
    return [(part, response if response.dim() == 2 else response[part]) for part in parts]


def _empty_gram(variance: Tensor, response: Tensor, diagonal: bool) -> Tensor:
    rows, q = variance.shape[0], response.shape[-2]
    return response.new_empty((rows, q) if diagonal else (rows, q, q))


def _gram_kernel(kernels: Any, variance: Tensor, response: Tensor, diagonal: bool) -> Tensor:
    gram = _empty_gram(variance, response, diagonal)
    kernels.weighted_gram.default(variance, None, response, diagonal, gram, None)
    return gram


def _gram_backward_kernel(
    kernels: Any,
    grad_gram: Tensor,
    variance: Tensor,
    response: Tensor,
    diagonal: bool,
    *,
    needs: Needs,
) -> Gradients:
    grad_variance, grad_response = (empty(kernels, t, *t.shape) for t in (variance, response))
    inputs = (grad_gram, variance, None, response, diagonal, None)
    kernels.weighted_gram_backward.default(*inputs, grad_variance, None, grad_response)
    return grad_variance, grad_response


weighted_gram = define(
    "weighted_gram(Tensor variance, Tensor response, bool diagonal) -> Tensor",
    reference=reference.weighted_gram,
    fake=_empty_gram,
    kernel=_gram_kernel,
    batched=["variance", "response"],
    backward=_gram_backward_kernel,
)


def _fake(
    variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
) -> tuple[Tensor, Tensor]:
    below = response.new_empty(variance.shape[0], response.shape[-2], weight.shape[1])
    return _empty_gram(variance, response, diagonal), below


def _kernel(
    kernels: Any, variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
) -> tuple[Tensor, Tensor]:
    below = empty(kernels, weight, variance.shape[0], response.shape[-2], weight.shape[1])
    gram = _empty_gram(variance, response, diagonal)
    for part, G in _tiles(variance, response):
        out = below[part].flatten(0, 1)
        gated = G.new_empty(len(out), G.shape[-1])  # G times the slopes
        kernels.weighted_gram.default(variance[part], slope[part], G, diagonal, gram[part], gated)
        product(kernels, gated, weight, out=out)
    return gram, below


def _backward_kernel(
    kernels: Any,
    grad_gram: Tensor,
    grad_below: Tensor,
    variance: Tensor,
    slope: Tensor,
    response: Tensor,
    weight: Tensor,
    diagonal: bool,
    *,
    needs: Needs,
) -> Gradients:
    *_, needs_weight = needs
    shared = response.dim() == 2
    grad_variance, grad_slope = variance.new_empty(variance.shape), slope.new_empty(slope.shape)
    grad_response = (
        response.new_zeros(response.shape) if shared else empty(kernels, slope, *response.shape)
    )
    grad_weight = weight.new_zeros(weight.shape)
    for part, G in _tiles(variance, response):
        incoming = grad_below[part].flatten(0, 1)
        gated = product(kernels, incoming, weight.T)  # its gradient, and then its value
        grad_G = G.new_empty(G.shape) if shared else grad_response[part]
        inputs = (grad_gram[part], variance[part], slope[part], G, diagonal, gated)
        kernels.weighted_gram_backward.default(
            *inputs, grad_variance[part], grad_slope[part], grad_G
        )
        if shared:
            grad_response += grad_G
        if needs_weight:
            product(kernels, gated.T, incoming, out=grad_weight, add=True)
    return grad_variance, grad_slope, grad_response, grad_weight


def _define_descent(name: str, batched: list[str]) -> Function:
    return define(
        f"{name}(Tensor variance, Tensor slope, Tensor response, Tensor weight, bool diagonal)"
        " -> (Tensor, Tensor)",
        reference=reference.descend,
        fake=_fake,
        kernel=_kernel,
        backward=_backward_kernel,
        batched=batched,
        follows_autocast=True,
    )


# The two differ only under vmap: at the top layer, G is shared and has no rows.
_descend = _define_descent("descend", ["variance", "slope", "response"])
_descend_from_the_top = _define_descent("descend_from_the_top", ["variance", "slope"])


def descend(
    variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
) -> Any:
    """One layer's part of Q, and the response of the layer below: see `formulas.deep`."""
    op = _descend_from_the_top if response.dim() == 2 else _descend
    return op(variance, slope, response, weight, diagonal)
