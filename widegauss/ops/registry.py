"""Registers an op with torch: schema, back end, fake tensors, vmap and autograd.

`torch.ops.widegauss.NAME` exists from import, and picks its back end when it runs. So tracing
compiles nothing, and an exported program works in a process that has not loaded the kernels yet.
An op takes its tensors first and then its options. `NAME_backward` takes the gradients of the
results, the same arguments, and `needs`, whose bit i asks for the gradient of tensor i.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from widegauss import native
from widegauss.arguments import no_autocast

LIBRARY = torch.library.Library("widegauss", "DEF")
Function = Callable[..., Any]


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _dense(results: Any) -> Any:
    """The strides that the kernels and the fakes give."""
    if isinstance(results, Tensor):
        return results.clone(memory_format=torch.contiguous_format)
    return type(results)(_dense(result) for result in results)


def _wanted(needs: int) -> list[int]:
    return [i for i in range(needs.bit_length()) if needs >> i & 1]


def _vjp(
    function: Function, args: Sequence[Any], wanted: list[int], by_results: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of `function` by the arguments at `wanted`."""

    def restricted(*values: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(wanted, values, strict=True))
        return _as_tuple(function(*[given.get(i, arg) for i, arg in enumerate(args)]))

    return list(torch.func.vjp(restricted, *[args[i] for i in wanted])[1](tuple(by_results)))


def _vmap_rule(op: Function, row_arguments: int) -> Function:
    """If only the first `row_arguments` are mapped, their rows join one call; else it loops."""

    def rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        size = info.batch_size
        mapped = {
            i: args[i].movedim(dim, 0) for i, dim in enumerate(in_dims) if isinstance(dim, int)
        }
        if max(mapped) < row_arguments:
            rows = [
                mapped[i] if i in mapped else args[i].expand(size, *args[i].shape)
                for i in range(row_arguments)
            ]
            results = op(*[row.flatten(0, 1) for row in rows], *args[row_arguments:])
            stacked = [result.unflatten(0, rows[0].shape[:2]) for result in _as_tuple(results)]
        else:
            each = [
                op(*[mapped[i][k] if i in mapped else arg for i, arg in enumerate(args)])
                for k in range(size)
            ]
            results, stacked = (
                each[0],
                [torch.stack(parts) for parts in zip(*map(_as_tuple, each), strict=True)],
            )
        if isinstance(results, Tensor):
            return stacked[0], 0
        return type(results)(stacked), type(results)([0] * len(stacked))

    return rule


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

    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op: Function = getattr(torch.ops.widegauss, name).default
    torch.library.register_fake(f"widegauss::{name}", fake, lib=LIBRARY)
    torch.library.register_vmap(f"widegauss::{name}", _vmap_rule(op, row_arguments), lib=LIBRARY)
    return op


def _with_gradient(
    name: str, op: Function, tensors: int, gradients: Function, *, in_backward: bool = False
) -> Function:
    """`op`, differentiated by gradients(by_results, args, needs), which lists the needed ones."""

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[:tensors])
        ctx.options = tuple(inputs[tensors:])

    def backward(ctx: Any, *by_results: Any) -> tuple[Tensor | None, ...]:
        args = (*ctx.saved_tensors, *ctx.options)
        needed = [i for i, flag in enumerate(ctx.needs_input_grad[:tensors]) if flag]
        flat = by_results[0] if isinstance(by_results[0], list) else by_results
        found = gradients(flat, args, sum(1 << i for i in needed))
        return tuple(found[needed.index(i)] if i in needed else None for i in range(len(args)))

    def forward(*args: Any) -> Any:
        results = op(*args)
        return tuple(results) if isinstance(results, list) else results

    # Function.apply asks for the signature at every call.
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
    torch.library.register_autograd(
        f"widegauss::{name}", backward, setup_context=setup_context, lib=LIBRARY
    )
    # torch.func needs an autograd.Function, under which forward mode raises. With the registered
    # formula alone, `grad` would raise and `jvp` would give zeros.
    methods = {"forward": forward, "setup_context": setup_context, "backward": backward}
    members = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})

    def call(*args: Any) -> Any:
        # An ordinary backward pass records nothing, and is quicker without the Function.
        if not (torch.compiler.is_compiling() or (in_backward and not torch.is_grad_enabled())):
            return function.apply(*args)
        for tensor in args[:tensors]:
            if tensor is not None and unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(
                    f"widegauss.{name} has no forward mode (jvp); widegauss.reference has"
                )
        return op(*args)

    return call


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
    """An op and its backward op. Derivatives beyond the first go through `twin`."""

    def twin_backward(*args: Any) -> list[Tensor]:
        return _vjp(twin, args[results:-1], _wanted(args[-1]), args[:results])

    def fake_backward(*args: Any) -> list[Tensor]:
        return [args[results + i].new_empty(args[results + i].shape) for i in _wanted(args[-1])]

    signature = ", ".join([*tensors, *options])
    incoming = ", ".join(f"Tensor by_result{i}" for i in range(results))
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    forward = define(
        name,
        f"({signature}) -> {returns}",
        fake=fake,
        twin=twin,
        kernel=kernel,
        row_arguments=row_arguments,
    )
    backward = _with_gradient(
        f"{name}_backward",
        define(
            f"{name}_backward",
            f"({incoming}, {signature}, int needs) -> Tensor[]",
            fake=fake_backward,
            twin=twin_backward,
            kernel=backward_kernel,
        ),
        results + len(tensors),
        lambda by, args, needs: _vjp(twin_backward, args, _wanted(needs), by),
        in_backward=True,
    )
    return _with_gradient(
        name, forward, len(tensors), lambda by, args, needs: backward(*by, *args, needs)
    )
