"""Defines an op with one result for each example, whose kernel finds its slopes going forward.

The slopes are the result's derivatives by the first two tensors, and have their shapes. The
backward pass is then a multiplication.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss.ops._registration.autograd import with_gradient
from widegauss.ops._registration.dispatch import Function, wanted
from widegauss.ops._registration.registry import define_backward, define_op, schema


def _scaled(by_result: Tensor, slopes: Sequence[Tensor], needs: int) -> list[Tensor]:
    gradients = []
    for i in wanted(needs):
        more = slopes[i].dim() - by_result.dim()
        factor = by_result.view(*by_result.shape, *[1] * more) if more else by_result
        gradients.append(slopes[i] * factor)
    return gradients


def define_with_slopes(
    name: str,
    tensors: Sequence[str],
    options: Sequence[str],
    *,
    fake: Function,
    twin: Function,
    kernel: Function,
    row_arguments: int = 0,
) -> Function:
    """`kernel(ops, *args, slopes=...)` lists the result and, if they are asked for, the slopes."""

    def fake_with_slopes(first: Tensor, second: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        result = fake(first, second, *rest)
        return result, first.new_empty(first.shape), second.new_empty(second.shape)

    def twin_with_slopes(first: Tensor, second: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        result, pull_back = torch.func.vjp(lambda *pair: twin(*pair, *rest), first, second)[:2]
        return result, *pull_back(torch.ones_like(result))

    def backward_kernel(ops: Any, by_result: Tensor, *args: Any) -> list[Tensor]:
        *arguments, needs = args
        return _scaled(by_result, kernel(ops, *arguments, slopes=True)[1:], needs)

    afresh = define_backward(name, tensors, options, 1, twin=twin, kernel=backward_kernel)

    def from_slopes(by_results: Sequence[Tensor], args: Sequence[Any], needs: int) -> Any:
        end = len(tensors)
        if torch.is_grad_enabled():  # for a second derivative, to which the slopes are constants
            return afresh(by_results, (*args[:end], *args[end + 2 :]), needs)
        return _scaled(by_results[0], args[end : end + 2], needs)

    plain_op = define_op(
        name,
        schema([*tensors, *options], 1),
        fake=fake,
        twin=twin,
        kernel=lambda *args: kernel(*args, slopes=False)[0],
        row_arguments=row_arguments,
    )
    sloped_op = define_op(
        f"{name}_and_slopes",
        schema([*tensors, *options], 3),
        fake=fake_with_slopes,
        twin=twin_with_slopes,
        kernel=lambda *args: tuple(kernel(*args, slopes=True)),
        row_arguments=row_arguments,
    )
    plain = with_gradient(plain_op, len(tensors), afresh)
    sloped = with_gradient(sloped_op, len(tensors), from_slopes, kept=2)

    def call(first: Tensor, second: Tensor, *rest: Any) -> Any:
        trains = torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)
        return sloped(first, second, *rest) if trains else plain(first, second, *rest)

    return call
