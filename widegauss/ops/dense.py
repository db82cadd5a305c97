"""The op `dense`: x @ weight^T, or with `squared` x @ (weight^2)^T.

As an op it gives float32 under autocast, and the gradient of a standard deviation takes no
temporary of the weights' size.
"""

from typing import Any

import torch
from torch import Tensor

from widegauss._utils.transforms import in_forward_mode, inside_torch_func
from widegauss.formulas import linear as reference
from widegauss.ops._backward import define
from widegauss.ops._library import Gradients, Needs
from widegauss.ops.arguments import rows_of
from widegauss.ops.products import product


def _kernel(kernels: Any, x: Tensor, weight: Tensor, squared: bool) -> Tensor:
    return product(kernels, x, weight.T, square=squared)


def _backward_kernel(
    kernels: Any, grad: Tensor, x: Tensor, weight: Tensor, squared: bool, *, needs: Needs
) -> Gradients:
    needs_x, needs_weight = needs
    grad_x = product(kernels, grad, weight, square=squared) if needs_x else None
    if not needs_weight:
        return grad_x, None
    if squared:
        return grad_x, product(kernels, grad.T, x, scale=2, times=weight)
    return grad_x, product(kernels, grad.T, x)


dense = define(
    "dense(Tensor x, Tensor weight, bool squared) -> Tensor",
    reference=reference.dense,
    fake=lambda x, weight, squared: x.new_empty(x.shape[0], weight.shape[0]),
    kernel=_kernel,
    batched=["x"],
    backward=_backward_kernel,
    follows_autocast=True,
)


def linear(x: Tensor, weight: Tensor, squared: bool) -> Tensor:
    """`dense` for x [..., inputs]. What the op does not serve is left to plain torch."""
    is_plain = x.dtype == weight.dtype == torch.float32
    if not is_plain or inside_torch_func() or in_forward_mode():
        return reference.dense(x, weight, squared)
    result: Tensor = dense(rows_of(x), weight, squared)
    return result.reshape(*x.shape[:-1], weight.shape[0])


def preactivations(x: Tensor, *moments: Any) -> tuple[Tensor, Tensor]:
    """mu and v of a layer with these weights and biases: see `formulas.linear`."""
    return reference.preactivations(x, *moments, product=linear)
