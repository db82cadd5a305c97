"""The downward pass of `deep_moments`, whose products are the BLAS's.

G is rows x q x width, and on a CPU a fresh temporary of that size costs more than a product. So
these ops take the rows in tiles that stay in cache, and only G and its gradient are ever whole.
They also stay in full precision under autocast, in the backward pass too.
"""

from typing import Any

import torch
from torch import Tensor

from widegauss.ops._registration.dispatch import wanted
from widegauss.ops._registration.registry import define_differentiable
from widegauss.ops.products import empty
from widegauss.reference import deep
from widegauss.reference.arguments import no_autocast

_TILE = 1024  # rows of a product, which is enough for the BLAS's full speed


def _tiles(variance: Tensor, response: Tensor) -> list[tuple[slice, Tensor]]:
    """The rows of each tile, and their G, which at the top layer they all share."""
    rows, (q, units) = variance.shape[0], response.shape[-2:]
    step = max(1, max(_TILE, 2 * units) // q if variance.is_cpu else rows)
    parts = [slice(first, first + step) for first in range(0, rows, step)]
    return [(part, response if response.dim() == 2 else response[part]) for part in parts]


def _empty_gram(variance: Tensor, response: Tensor, diagonal: bool) -> Tensor:
    rows, q = variance.shape[0], response.shape[-2]
    return response.new_empty((rows, q) if diagonal else (rows, q, q))


def _gram(ops: Any, variance: Tensor, response: Tensor, diagonal: bool) -> Tensor:
    gram = _empty_gram(variance, response, diagonal)
    with no_autocast(variance):
        for part, G in _tiles(variance, response):
            gram[part] = deep.weighted_gram(variance[part], G, diagonal)
    return gram


def _pulled(by_gram: Tensor, G: Tensor, diagonal: bool) -> Tensor:
    """The gradient of G, but for a factor r."""
    return 2 * by_gram[..., None] * G if diagonal else (by_gram + by_gram.mT) @ G


def _gram_backward(
    ops: Any, by_gram: Tensor, variance: Tensor, response: Tensor, diagonal: bool, needs: int
) -> list[Tensor]:
    by_variance, by_response = (empty(ops, t, *t.shape) for t in (variance, response))
    with no_autocast(variance):
        for part, G in _tiles(variance, response):
            pulled = _pulled(by_gram[part], G, diagonal)
            torch.mul(pulled, variance[part, None], out=by_response[part])
            torch.sum(pulled.mul_(G), 1, out=by_variance[part])
    gradients = [by_variance.mul_(0.5), by_response]
    return [gradients[i] for i in wanted(needs)]


weighted_gram = define_differentiable(
    "weighted_gram",
    ["Tensor variance", "Tensor response"],
    ["bool diagonal"],
    1,
    fake=_empty_gram,
    twin=deep.weighted_gram,
    kernel=_gram,
    backward_kernel=_gram_backward,
    row_arguments=2,
)


def _fake_descend(
    variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
) -> tuple[Tensor, Tensor]:
    below = response.new_empty(variance.shape[0], response.shape[-2], weight.shape[1])
    return _empty_gram(variance, response, diagonal), below


def _descend(
    ops: Any, variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
) -> tuple[Tensor, Tensor]:
    below = empty(ops, weight, variance.shape[0], response.shape[-2], weight.shape[1])
    with no_autocast(variance):
        for part, G in _tiles(variance, response):
            gated = G * slope[part, None]
            torch.mm(gated.flatten(0, 1), weight, out=below[part].flatten(0, 1))
    return _gram(ops, variance, response, diagonal), below


def _descend_backward(
    ops: Any,
    by_gram: Tensor,
    by_below: Tensor,
    variance: Tensor,
    slope: Tensor,
    response: Tensor,
    weight: Tensor,
    diagonal: bool,
    needs: int,
) -> list[Tensor]:
    shared = response.dim() == 2
    by_variance, by_slope = variance.new_empty(variance.shape), slope.new_empty(slope.shape)
    by_response = (
        response.new_zeros(response.shape) if shared else empty(ops, slope, *response.shape)
    )
    by_weight = weight.new_zeros(weight.shape)
    with no_autocast(variance):
        for part, G in _tiles(variance, response):
            incoming, gate = by_below[part].flatten(0, 1), slope[part, None]
            if needs & 8:
                by_weight.addmm_((G * gate).flatten(0, 1).T, incoming)
            pulled = _pulled(by_gram[part], G, diagonal)
            by_gated = (incoming @ weight.T).view_as(pulled)
            by_G = torch.mul(
                pulled, variance[part, None], out=None if shared else by_response[part]
            )
            by_G.addcmul_(by_gated, gate)
            if shared:
                by_response += by_G.sum(0)
            torch.sum(pulled.mul_(G), 1, out=by_variance[part])
            torch.sum(by_gated.mul_(G), 1, out=by_slope[part])
    gradients = [by_variance.mul_(0.5), by_slope, by_response, by_weight]
    return [gradients[i] for i in wanted(needs)]


# They differ under vmap, where a G that is shared has no rows.
_from_the_top, _from_within = (
    define_differentiable(
        name,
        ["Tensor variance", "Tensor slope", "Tensor response", "Tensor weight"],
        ["bool diagonal"],
        2,
        fake=_fake_descend,
        twin=deep.descend,
        kernel=_descend,
        backward_kernel=_descend_backward,
        row_arguments=row_arguments,
    )
    for name, row_arguments in (("descend_from_the_top", 2), ("descend", 3))
)


def descend(
    variance: Tensor, slope: Tensor, response: Tensor, weight: Tensor, diagonal: bool
) -> tuple[Tensor, Tensor]:
    op = _from_the_top if response.dim() == 2 else _from_within
    return op(variance, slope, response, weight, diagonal)
