"""A dense layer with many inputs: matrix products, left to the BLAS.

As an op they stay in full precision under autocast in the backward pass too, and the gradient of a
standard deviation takes no temporary of the weights' size.
"""

from typing import Any

from torch import Tensor

from widegauss.ops import products
from widegauss.ops._registration.registry import define_differentiable
from widegauss.reference.arguments import no_autocast
from widegauss.reference.linear import plain_product


def _product(ops: Any, left: Tensor, right: Tensor) -> Tensor:
    with no_autocast(left):
        return products.product(ops, left, right)


def _factor(ops: Any, weight: Tensor, squared: bool) -> Tensor:
    return products.squared(ops, weight) if squared else weight


def _backward(
    ops: Any, by_result: Tensor, x: Tensor, weight: Tensor, squared: bool, needs: int
) -> list[Tensor]:
    gradients = []
    if needs & 1:
        gradients.append(_product(ops, by_result, _factor(ops, weight, squared)))
    if needs & 2:
        by_weight = _product(ops, by_result.T, 2 * x if squared else x)
        gradients.append(by_weight.mul_(weight) if squared else by_weight)
    return gradients


dense = define_differentiable(
    "dense",
    ["Tensor x", "Tensor weight"],
    ["bool squared"],
    1,
    fake=lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0]),
    twin=plain_product,
    kernel=lambda ops, x, weight, squared: _product(ops, x, _factor(ops, weight, squared).T),
    backward_kernel=_backward,
    row_arguments=1,
)
