"""Registers the ops with torch, as `torch.ops.widegauss.NAME`.

An op exists from import, and picks the compiled kernel or the reference implementation when it
runs. So tracing compiles nothing, and an exported program loads in a new process. Exported programs
hold the ops' names and schemas, so those never change.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss import native
from widegauss._utils.precision import no_autocast
from widegauss._utils.transforms import (
    FUNCTIONS,
    in_forward_mode,
    inside_torch_func,
    needs_dispatcher,
    refuse_forward_mode,
)

LIBRARY = torch.library.Library("widegauss", "DEF")
Function = Callable[..., Any]
Needs = Sequence[bool]  # for each tensor argument, whether its gradient is wanted
Gradients = Sequence[Tensor | None]  # for each tensor argument; None where it is not wanted


def as_tuple(results: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _each(function: Function, results: Any) -> Any:
    """Applies `function` to a tensor, or to each one of a tuple or a list."""
    if isinstance(results, Tensor):
        return function(results)
    return type(results)(map(function, results))


def _unshared(results: Any, args: Sequence[Any]) -> Any:
    """The reference's results as a kernel gives them: contiguous, and sharing no memory."""
    taken = [arg.untyped_storage() for arg in args if isinstance(arg, Tensor)]

    def unshared(result: Tensor) -> Tensor:
        storage = result.untyped_storage()
        is_shared = any(storage is other for other in taken)
        if is_shared or result.storage_offset() or not result.is_contiguous():
            return result.clone(memory_format=torch.contiguous_format)
        taken.append(storage)
        return result

    return _each(unshared, results)


class Op:
    """One op, with no gradient until it is passed to `differentiable`.

    Args:
        schema: its name, arguments and results, in torch's notation. Tensors come first.
        reference: the op in plain torch.
        fake: gives empty results of the right shapes, for tracing.
        kernel: `kernel(kernels, *args)`, where `kernels` is the compiled library. By default, that
            library's op of the same name.
        batched: the arguments that have a row for each example, as the results do. If vmap maps
            no others, one call takes all its rows. Otherwise it loops.
    """

    def __init__(
        self,
        schema: str,
        *,
        reference: Function,
        fake: Function,
        kernel: Function | None = None,
        batched: Sequence[str] = (),
    ) -> None:
        self.name, _, arguments = schema.partition(") ->")[0].partition("(")
        self.arguments = arguments.split(", ")  # each with its type
        self.argument_names = [argument.split()[-1] for argument in self.arguments]
        self.reference, self.kernel = reference, kernel
        self.batched = [self.argument_names.index(name) for name in batched]
        LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(self.name, self._run, "CompositeExplicitAutograd")
        self.overload = getattr(torch.ops.widegauss, self.name).default
        torch.library.register_fake(self.overload, fake, lib=LIBRARY)
        torch.library.register_vmap(self.overload, self._vmap, lib=LIBRARY)

    def __call__(self, *args: Any) -> Any:
        """The dispatcher costs more than a small kernel, so a plain eager call skips it."""
        return self.overload(*args) if needs_dispatcher(args) else self._run(*args)

    def _run(self, *args: Any) -> Any:
        first = args[0][0] if isinstance(args[0], list) else args[0]
        kernels = native.kernels(first.device)
        if kernels is not None and self.kernel is None:
            return getattr(kernels, self.name).default(*args)
        with no_autocast(first):
            if kernels is not None and self.kernel is not None:
                return self.kernel(kernels, *args)
            return _unshared(self.reference(*args), args)

    def _vmap(self, info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        size, joined = info.batch_size, list(args)
        mapped = {i: args[i].movedim(d, 0) for i, d in enumerate(in_dims) if isinstance(d, int)}
        if mapped.keys() <= set(self.batched):
            for i in self.batched:
                stack = mapped[i] if i in mapped else args[i].expand(size, *args[i].shape)
                joined[i] = stack.flatten(0, 1)
            results = _each(lambda t: t.unflatten(0, stack.shape[:2]), self.overload(*joined))
        else:
            members = [
                self.overload(*[mapped[i][k] if i in mapped else a for i, a in enumerate(args)])
                for k in range(size)
            ]
            if isinstance(members[0], Tensor):
                results = torch.stack(members)
            else:
                results = type(members[0])(map(torch.stack, zip(*members, strict=True)))
        return results, _each(lambda _: 0, results)


def save_inputs(ctx: Any, inputs: Sequence[Any], output: Any, kept: Sequence[Tensor] = ()) -> None:
    """Saves the tensors and then `kept`, and the other arguments as `ctx.options`."""
    tensors = [value for value in inputs if value is None or isinstance(value, Tensor)]
    ctx.save_for_backward(*tensors, *kept)
    ctx.options = tuple(inputs[len(tensors) :])


def _autograd_function(
    name: str, forward: Function, backward: Function, setup_context: Function | None = None
) -> Any:
    """A class that profiles and `grad_fn` show by the op's name."""
    members: dict[str, Any] = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    if setup_context is not None:
        members |= {"setup_context": staticmethod(setup_context), "generate_vmap_rule": True}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


def differentiable(op: Op, backward: Function, setup_context: Function = save_inputs) -> Function:
    """A function that calls `op`, with a gradient in each of torch's modes.

    `backward` and `setup_context` are those of a `torch.autograd.Function`. A traced program
    holds the op itself, for which the same gradient is registered.
    """
    name, overload = op.name, op.overload
    torch.library.register_autograd(overload, backward, setup_context=setup_context, lib=LIBRARY)

    def forward(*args: Any) -> Any:
        output = op(*args)
        return tuple(output) if isinstance(output, list) else output

    def forward_and_setup(ctx: Any, *args: Any) -> Any:
        output = forward(*args)
        setup_context(ctx, args, output)
        return output

    # torch.func needs a separate `setup_context`, with which `apply` outlasts a small kernel.
    function = _autograd_function(name, forward_and_setup, backward)
    FUNCTIONS[name] = transformed = _autograd_function(name, forward, backward, setup_context)

    def call(*args: Any) -> Any:
        if not torch.compiler.is_compiling():
            if inside_torch_func():
                return transformed.apply(*args)
            if torch.is_grad_enabled() or in_forward_mode():
                return function.apply(*args)
            return forward(*args)
        if inside_torch_func():
            from widegauss._utils.traced import apply_in_graph

            return apply_in_graph(name, *args)
        refuse_forward_mode(name, args)
        return overload(*args)

    return call
