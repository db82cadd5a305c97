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
from widegauss.ops._registration.autograd import with_gradient
from widegauss.ops._registration.dispatch import Function, Op, as_tuple, each, register, wanted
from widegauss.reference.arguments import no_autocast


def _fresh(results: Any, args: Sequence[Any]) -> Any:
    """A twin's results as a kernel gives them: contiguous, and sharing no memory."""
    taken = [arg.untyped_storage() for arg in args if isinstance(arg, Tensor)]

    def fresh(result: Tensor) -> Tensor:
        storage = result.untyped_storage()
        is_shared = any(storage is other for other in taken)
        if is_shared or result.storage_offset() or not result.is_contiguous():
            return result.clone(memory_format=torch.contiguous_format)
        taken.append(storage)
        return result

    return each(fresh, results)


def schema(arguments: Sequence[str], results: int) -> str:
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    return f"({', '.join(arguments)}) -> {returns}"


def vjp(
    function: Function, args: Sequence[Any], chosen: list[int], by_results: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of `function` by the arguments at `chosen`."""

    def restricted(*values: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(chosen, values, strict=True))
        return as_tuple(function(*[given.get(i, arg) for i, arg in enumerate(args)]))

    pull_back = torch.func.vjp(restricted, *[args[i] for i in chosen])[1]
    return list(pull_back(tuple(by_results)))


def define_op(
    name: str,
    signature: str,
    *,
    fake: Function,
    twin: Function,
    kernel: Function | None = None,
    row_arguments: int = 0,
) -> Op:
    """`kernel(ops, *args)` stands in where the native op differs."""

    def run(*args: Any) -> Any:
        first = args[0][0] if isinstance(args[0], list) else args[0]
        ops = native.kernels(first.device)
        if ops is None:
            with no_autocast(first):
                return _fresh(twin(*args), args)
        return kernel(ops, *args) if kernel else getattr(ops, name).default(*args)

    return register(name, signature, run, fake=fake, row_arguments=row_arguments)


def define(name: str, signature: str, *, fake: Function, twin: Function) -> Function:
    """An op with no gradient."""
    return define_op(name, signature, fake=fake, twin=twin).dispatched


def define_backward(
    name: str,
    tensors: Sequence[str],
    options: Sequence[str],
    results: int,
    *,
    twin: Function,
    kernel: Function | None = None,
    kept: int = 0,
) -> Function:
    """`NAME_backward`, as the `gradients` of `with_gradient`. Its own go through `twin`.

    What the forward op `kept` comes between the tensors and the options. The twin needs none of it.
    """
    end = results + len(tensors)

    def twin_backward(*args: Any) -> list[Tensor]:
        by_results, needs = args[:results], args[-1]
        arguments = (*args[results:end], *args[end + kept : -1])
        return vjp(twin, arguments, wanted(needs), by_results)

    def fake_backward(*args: Any) -> list[Tensor]:
        arguments, needs = args[results:-1], args[-1]
        return [arguments[i].new_empty(arguments[i].shape) for i in wanted(needs)]

    def second_derivatives(by: Sequence[Tensor], args: Sequence[Any], needs: int) -> list[Tensor]:
        return vjp(twin_backward, args, wanted(needs), by)

    incoming = [f"Tensor by_result{i}" for i in range(results)]
    saved = [f"Tensor kept{i}" for i in range(kept)]
    op = define_op(
        f"{name}_backward",
        f"({', '.join([*incoming, *tensors, *saved, *options])}, int needs) -> Tensor[]",
        fake=fake_backward,
        twin=twin_backward,
        kernel=kernel,
    )
    backward = with_gradient(op, end + kept, second_derivatives)
    return lambda by_results, args, needs: backward(*by_results, *args, needs)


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
    kept: int = 0,
) -> Function:
    """An op and its backward op. The kernel and the fake give `kept` more results, for that op."""

    def twin_and_kept(*args: Any) -> tuple[Tensor, ...]:
        return *as_tuple(twin(*args)), *fake(*args)[-kept:]

    forward = define_op(
        name,
        schema([*tensors, *options], results + kept),
        fake=fake,
        twin=twin_and_kept if kept else twin,
        kernel=kernel,
        row_arguments=row_arguments,
    )
    gradients = define_backward(
        name, tensors, options, results, twin=twin, kernel=backward_kernel, kept=kept
    )
    return with_gradient(forward, len(tensors), gradients, kept=kept)
