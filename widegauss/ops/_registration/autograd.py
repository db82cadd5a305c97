"""Gives an op its gradient in each of torch's settings: eager, torch.func and torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.transforms import inside_torch_func
from widegauss.ops._registration.context import (
    TRANSFORMABLE,
    refuse_forward_mode,
    unobserved,
)
from widegauss.ops._registration.dispatch import LIBRARY, Function, Op


def _function(name: str, **methods: Function) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})


def with_gradient(op: Op, tensors: int, gradients: Function, *, kept: int = 0) -> Function:
    """`op`, whose first `tensors` arguments are tensors, as a differentiable function.

    gradients(by_results, args, needs) lists the gradients that `needs` asks for. The op's last
    `kept` results are not returned: they are saved, and follow the tensors in that call's `args`.
    """
    name, dispatched, direct = op.name, op.dispatched, op.direct

    def returned(results: Any) -> Any:
        if kept:
            return results[0] if len(results) == kept + 1 else results[:-kept]
        return tuple(results) if isinstance(results, list) else results

    def run(args: tuple[Any, ...]) -> Any:
        return direct(*args) if unobserved(args[:tensors]) else dispatched(*args)

    def save(ctx: Any, args: Sequence[Any], results: Any) -> None:
        ctx.save_for_backward(*args[:tensors], *(results[-kept:] if kept else ()))
        ctx.options = tuple(args[tensors:])
        ctx.returns = len(results) - kept if kept else None

    def backward(ctx: Any, *by_results: Any) -> tuple[Tensor | None, ...]:
        if isinstance(by_results[0], list):  # as the dispatcher passes those of a Tensor[]
            by_results = tuple(by_results[0])
        needed = ctx.needs_input_grad
        needs = 0
        for i in range(tensors):
            needs |= needed[i] << i
        found = iter(gradients(by_results[: ctx.returns], ctx.saved_tensors + ctx.options, needs))
        return tuple([next(found) if is_needed else None for is_needed in needed])

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        save(ctx, inputs, output)
        if kept:
            ctx.mark_non_differentiable(*output[-kept:])

    def transformable_forward(*args: Any) -> Any:
        results = dispatched(*args)
        return tuple(results) if isinstance(results, list) else results

    def eager_forward(ctx: Any, *args: Any) -> Any:
        results = run(args)
        save(ctx, args, results)
        return returned(results)

    torch.library.register_autograd(
        f"widegauss::{name}", backward, setup_context=setup_context, lib=LIBRARY
    )
    # torch.func needs an autograd.Function, under which forward mode raises. With the registered
    # formula alone, `grad` would raise and `jvp` would give zeros.
    TRANSFORMABLE[name] = _function(
        name, forward=transformable_forward, setup_context=setup_context, backward=backward
    )
    # Without a `setup_context`, `apply` does not bind its arguments, and takes a third of the time.
    eager = _function(name, forward=eager_forward, backward=backward)

    def call(*args: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        if inside_torch_func():
            if not compiling:
                return returned(TRANSFORMABLE[name].apply(*args))
            from widegauss.ops._registration.traced import transformed

            return returned(transformed(name, *args))
        if not compiling and torch.is_grad_enabled():
            return eager.apply(*args)
        refuse_forward_mode(name, args[:tensors])
        return returned(dispatched(*args) if compiling else run(args))

    return call
