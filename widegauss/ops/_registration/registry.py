"""Defines an op that has a compiled kernel and a plain-torch twin.

`torch.ops.widegauss.NAME` exists from import, and picks its back end when it runs. So tracing
compiles nothing, and an exported program works in a process that has not loaded the kernels yet.
An op takes its tensors first and then its options. `NAME_backward` takes the gradients of the
results, the same arguments, and `needs`, whose bit i asks for the gradient of tensor i.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss import native
from widegauss.ops._registration.dispatch import Function, as_tuple, register, wanted, with_gradient
from widegauss.reference.arguments import no_autocast


def _dense(results: Any) -> Any:
    """The strides that the kernels and the fakes give."""
    if isinstance(results, Tensor):
        return results.clone(memory_format=torch.contiguous_format)
    return type(results)(_dense(result) for result in results)


def _vjp(
    function: Function, args: Sequence[Any], chosen: list[int], by_results: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of `function` by the arguments at `chosen`."""

    def restricted(*values: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(chosen, values, strict=True))
        return as_tuple(function(*[given.get(i, arg) for i, arg in enumerate(args)]))

    return list(torch.func.vjp(restricted, *[args[i] for i in chosen])[1](tuple(by_results)))


def define(
    name: str,
    schema: str,
    *,
    fake: Function,
    twin: Function,
    kernel: Function | None = None,
    row_arguments: int = 0,
) -> Function:
    """An op with no gradient. `kernel(ops, *args)` stands in where the native op differs."""

    def run(*args: Any) -> Any:
        ops = native.kernels(args[0].device)
        if ops is None:
            with no_autocast(args[0]):
                return _dense(twin(*args))
        return kernel(ops, *args) if kernel else getattr(ops, name).default(*args)

    return register(name, schema, run, fake=fake, row_arguments=row_arguments)


def define_backward(
    name: str,
    tensors: Sequence[str],
    options: Sequence[str],
    results: int,
    *,
    twin: Function,
    kernel: Function | None = None,
) -> Function:
    """`NAME_backward`, as the `gradients` of `with_gradient`. Its own go through `twin`."""

    def twin_backward(*args: Any) -> list[Tensor]:
        return _vjp(twin, args[results:-1], wanted(args[-1]), args[:results])

    def fake_backward(*args: Any) -> list[Tensor]:
        return [args[results + i].new_empty(args[results + i].shape) for i in wanted(args[-1])]

    incoming = [f"Tensor by_result{i}" for i in range(results)]
    backward = with_gradient(
        f"{name}_backward",
        define(
            f"{name}_backward",
            f"({', '.join([*incoming, *tensors, *options])}, int needs) -> Tensor[]",
            fake=fake_backward,
            twin=twin_backward,
            kernel=kernel,
        ),
        results + len(tensors),
        lambda by, args, needs: _vjp(twin_backward, args, wanted(needs), by),
    )
    return lambda by, args, needs: backward(*by, *args, needs)


def define_differentiable(
    name: str,
    tensors: Sequence[str],
    options: Sequence[str],
    results: int,
    *,
    fake: Function,
    twin: Function,
    kernel: Function | None = None,
    backward_kernel: Function | None = None,
    row_arguments: int = 0,
) -> Function:
    """An op and its backward op."""
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    forward = define(
        name,
        f"({', '.join([*tensors, *options])}) -> {returns}",
        fake=fake,
        twin=twin,
        kernel=kernel,
        row_arguments=row_arguments,
    )
    gradients = define_backward(name, tensors, options, results, twin=twin, kernel=backward_kernel)
    return with_gradient(name, forward, len(tensors), gradients)
