"""Registers a function as `torch.ops.widegauss.NAME`: schema, fake tensors, vmap and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

LIBRARY = torch.library.Library("widegauss", "DEF")
Function = Callable[..., Any]
TRANSFORMABLE: dict[str, Any] = {}  # for each op, the autograd.Function that torch.func can use
# Torch has no public name for this. If it goes, the route that is right everywhere is taken.
_inside_torch_func = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def wanted(needs: int) -> list[int]:
    """The tensors whose gradients are asked for: bit i of `needs` stands for tensor i."""
    return [i for i in range(needs.bit_length()) if needs >> i & 1]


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
            stacked = [result.unflatten(0, rows[0].shape[:2]) for result in as_tuple(results)]
        else:
            each = [
                op(*[mapped[i][k] if i in mapped else arg for i, arg in enumerate(args)])
                for k in range(size)
            ]
            results, stacked = (
                each[0],
                [torch.stack(parts) for parts in zip(*map(as_tuple, each), strict=True)],
            )
        if isinstance(results, Tensor):
            return stacked[0], 0
        return type(results)(stacked), type(results)([0] * len(stacked))

    return rule


def register(
    name: str, schema: str, run: Function, *, fake: Function, row_arguments: int = 0
) -> Function:
    """The first `row_arguments` have a row for each example, as the results do."""
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op: Function = getattr(torch.ops.widegauss, name).default
    torch.library.register_fake(f"widegauss::{name}", fake, lib=LIBRARY)
    torch.library.register_vmap(f"widegauss::{name}", _vmap_rule(op, row_arguments), lib=LIBRARY)
    return op


def with_gradient(
    name: str, op: Function, tensors: int, gradients: Function, *, slopes: int = 0
) -> Function:
    """`op`, differentiated by gradients(by_results, args, needs), which lists the needed ones.

    The op's last `slopes` results take no gradient. They are saved, and added to the end of `args`.
    """

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        kept = output[-slopes:] if slopes else ()
        ctx.save_for_backward(*inputs[:tensors], *kept)
        ctx.mark_non_differentiable(*kept)
        ctx.options = tuple(inputs[tensors:])

    def backward(ctx: Any, *by_results: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        args = (*saved[:tensors], *ctx.options, *saved[tensors:])
        needed = [i for i, flag in enumerate(ctx.needs_input_grad[:tensors]) if flag]
        flat = by_results[0] if isinstance(by_results[0], list) else by_results
        found = gradients(flat, args, sum(1 << i for i in needed))
        inputs = range(tensors + len(ctx.options))
        return tuple(found[needed.index(i)] if i in needed else None for i in inputs)

    def forward(*args: Any) -> Any:
        results = op(*args)
        return tuple(results) if isinstance(results, list) else results

    def forward_with_context(ctx: Any, *args: Any) -> Any:
        results = forward(*args)
        setup_context(ctx, args, results)
        return results

    def function(**methods: Function) -> Any:
        members = {key: staticmethod(method) for key, method in methods.items()}
        return type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})

    torch.library.register_autograd(
        f"widegauss::{name}", backward, setup_context=setup_context, lib=LIBRARY
    )
    # torch.func needs an autograd.Function, under which forward mode raises. With the registered
    # formula alone, `grad` would raise and `jvp` would give zeros.
    TRANSFORMABLE[name] = function(forward=forward, setup_context=setup_context, backward=backward)
    # Without a `setup_context`, `apply` does not bind its arguments, and takes a third of the time.
    quick = function(forward=forward_with_context, backward=backward)

    def call(*args: Any) -> Any:
        if _inside_torch_func():
            if torch.compiler.is_compiling():
                from widegauss.ops._registration.traced import transformed

                return transformed(name, *args)
            return TRANSFORMABLE[name].apply(*args)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return quick.apply(*args)
        for tensor in args[:tensors]:
            if tensor is not None and unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"widegauss.{name} has no forward mode (jvp)")
        return op(*args)

    return call
