"""The ops of the downward pass of `deep_moments`: `weighted_gram` and `descend`.

The response G is rows x q x width. On a CPU, one kernel does all that is not a matrix product in
one pass over G, and `descend` takes the rows in tiles that stay in cache. On a GPU it is cuBLAS's.
"""

from typing import Any

import torch
from torch import Tensor

from widegauss.ops._backward import BackwardOp
from widegauss.ops._library import Gradients, Needs, Op, OpFunction, differentiable
from widegauss.ops.products import empty, product
from widegauss.reference import deep as reference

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


def _write_gram(
    kernels: Any, variance: Tensor, slope: Tensor | None, G: Tensor, diagonal: bool, gram: Tensor
) -> Any:
    """Fills `gram`. With a `slope`, it returns G times that, as [rows * q, units]."""
    if not variance.is_cpu:
        gram.copy_(reference.weighted_gram(variance, G, diagonal))
        return None if slope is None else (G * slope[:, None]).flatten(0, 1)
    gated = None if slope is None else G.new_empty(len(slope) * G.shape[-2], G.shape[-1])
    kernels.weighted_gram.default(variance, slope, G, diagonal, gram, gated)
    return gated


def _write_gradients(
    kernels: Any,
    grad_gram: Tensor,
    variance: Tensor,
    slope: Tensor | None,
    G: Tensor,
    diagonal: bool,
    gated: Any,
    grad_variance: Tensor,
    grad_slope: Tensor | None,
    grad_G: Tensor,
) -> None:
    """Fills the last three. With a `slope`, `gated` holds its gradient, and then its value."""
    if variance.is_cpu:
        inputs = (grad_gram, variance, slope, G, diagonal, gated)
        kernels.weighted_gram_backward.default(*inputs, grad_variance, grad_slope, grad_G)
        return
    unweighted = 2 * grad_gram[..., None] * G if diagonal else (grad_gram + grad_gram.mT) @ G
    each_row = torch.mul(unweighted, variance[:, None], out=grad_G if G.dim() == 3 else None)
    torch.sum(unweighted.mul_(G), 1, out=grad_variance).mul_(0.5)
    if slope is not None:
        gated = gated.view_as(each_row)
        each_row.addcmul_(gated, slope[:, None])
        torch.sum(gated.mul_(G), 1, out=grad_slope)
        torch.mul(G, slope[:, None], out=gated)
    if G.dim() == 2:
        torch.sum(each_row, 0, out=grad_G)


def _gram_kernel(kernels: Any, variance: Tensor, response: Tensor, diagonal: bool) -> Tensor:
    gram = _empty_gram(variance, response, diagonal)
    _write_gram(kernels, variance, None, response, diagonal, gram)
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
    _write_gradients(kernels, *inputs, grad_variance, None, grad_response)
    return grad_variance, grad_response


_gram_op = Op(
    "weighted_gram(Tensor variance, Tensor response, bool diagonal) -> Tensor",
    reference=reference.weighted_gram,
    fake=_empty_gram,
    kernel=_gram_kernel,
    batched=["variance", "response"],
)
_gram_backward_op = BackwardOp(_gram_op, results=1, kernel=_gram_backward_kernel)


class WeightedGram(OpFunction):
    @staticmethod
    def forward(variance: Tensor, response: Tensor, diagonal: bool) -> Any:
        return _gram_op(variance, response, diagonal)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return _gram_backward_op(grad, *ctx.saved_tensors, *ctx.options, needs=ctx.needs_input_grad)


weighted_gram = differentiable(_gram_op, WeightedGram)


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
        gated = _write_gram(kernels, variance[part], slope[part], G, diagonal, gram[part])
        product(kernels, gated, weight, out=below[part].flatten(0, 1))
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
        gated = product(kernels, incoming, weight.T)
        grad_G = G.new_empty(G.shape) if shared else grad_response[part]
        inputs = (grad_gram[part], variance[part], slope[part], G, diagonal, gated)
        _write_gradients(kernels, *inputs, grad_variance[part], grad_slope[part], grad_G)
        if shared:
            grad_response += grad_G
        if needs_weight:
            product(kernels, gated.T, incoming, out=grad_weight, add=True)
    return grad_variance, grad_slope, grad_response, grad_weight


# The two differ only under vmap: at the top layer, G is shared and has no rows.
_SIGNATURE = (
    "(Tensor variance, Tensor slope, Tensor response, Tensor weight, bool diagonal)"
    " -> (Tensor, Tensor)"
)
_op = Op(
    f"descend{_SIGNATURE}",
    reference=reference.descend,
    fake=_fake,
    kernel=_kernel,
    batched=["variance", "slope", "response"],
)
_top_op = Op(
    f"descend_from_the_top{_SIGNATURE}",
    reference=reference.descend,
    fake=_fake,
    kernel=_kernel,
    batched=["variance", "slope"],
)
_backward_op = BackwardOp(_op, results=2, kernel=_backward_kernel)
_top_backward_op = BackwardOp(_top_op, results=2, kernel=_backward_kernel)


class Descend(OpFunction):
    @staticmethod
    def forward(
        variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
    ) -> Any:
        op = _top_op if response.dim() == 2 else _op
        return op(variance, slope, response, weight, diagonal)

    @staticmethod
    def backward(ctx: Any, grad_gram: Tensor, grad_below: Tensor) -> Gradients:
        variance, slope, response, weight = ctx.saved_tensors
        op = _top_backward_op if response.dim() == 2 else _backward_op
        inputs = (variance, slope, response, weight, *ctx.options)
        return op(grad_gram, grad_below, *inputs, needs=ctx.needs_input_grad)


_descend, _descend_from_the_top = differentiable(_op, Descend), differentiable(_top_op, Descend)


def descend(
    variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
) -> Any:
    """One layer's part of Q, and the response of the layer below: see `reference.deep`."""
    op = _descend_from_the_top if response.dim() == 2 else _descend
    return op(variance, slope, response, weight, diagonal)
