"""The backward ops, and the ops whose forward kernel also finds their derivatives."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from widegauss import native
from widegauss._utils.precision import no_autocast
from widegauss._utils.transforms import in_forward_mode, needs_dispatcher
from widegauss.ops._library import (
    Function,
    Gradients,
    Needs,
    Op,
    OpFunction,
    as_tuple,
    differentiable,
)

_BITS = [1 << i for i in range(63)]


def _as_integer(needs: Needs) -> int:
    """As the schemas take it: bit i stands for tensor i."""
    return sum(compress(_BITS, needs))


def _with_gaps(wanted: Iterable[Tensor], needs: Needs) -> tuple[Tensor | None, ...]:
    remaining = iter(wanted)
    return tuple([next(remaining) if needed else None for needed in needs])


def call_backward(op: Function, *args: Any, needs: Needs) -> Gradients:
    """Calls a backward op, which lists only the gradients that are wanted."""
    return _with_gaps(op(*args, _as_integer(needs)), needs)


def _autograd(function: Function, args: Sequence[Any], grads: Any, needs: Needs) -> Gradients:
    """The gradients of a plain-torch `function`, given the `grads` of its first results."""

    def of_wanted(*wanted: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(compress(range(len(args)), needs), wanted, strict=True))
        return as_tuple(function(*[given.get(i, arg) for i, arg in enumerate(args)]))[: len(grads)]

    _, pull_back = torch.func.vjp(of_wanted, *compress(args, needs))[:2]
    return _with_gaps(pull_back(tuple(grads)), needs)


class BackwardOp:
    """`NAME_backward`, for the op NAME. Second derivatives are those of that op's reference.

    Args:
        forward: that op.
        results: how many of its results have a gradient.
        kept: how many more it gives, for the backward pass alone.
        kernel: `kernel(kernels, *grads, *tensors, *kept, *options, needs=...)` gives `Gradients`.
            By default, the compiled library's op of the same name.
    """

    def __init__(
        self, forward: Op, *, results: int, kept: int = 0, kernel: Function | None = None
    ) -> None:
        tensors = [each for each in forward.arguments if each.startswith("Tensor")]
        arguments = [
            *(f"Tensor by_result{i}" for i in range(results)),
            *tensors,
            *(f"Tensor kept{i}" for i in range(kept)),
            *forward.arguments[len(tensors) :],
            "int needs",
        ]
        self.forward, self.kernel, self.results, self.tensors = forward, kernel, results, tensors
        self.op = op = Op(
            f"{forward.name}_backward({', '.join(arguments)}) -> Tensor[]",
            reference=self._reference,
            fake=self._fake,
            kernel=kernel and self._kernel,
        )

        class SecondDerivative(OpFunction):
            @staticmethod
            def forward(*args: Any) -> tuple[Tensor, ...]:
                return tuple(op(*args))

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Gradients:
                if isinstance(grads[0], list):  # as the dispatcher passes them
                    grads = tuple(grads[0])
                args = (*ctx.saved_tensors, *ctx.options)
                return _autograd(op.reference, args, grads, ctx.needs_input_grad)

        self.call = differentiable(op, SecondDerivative)

    def __call__(self, *args: Any, needs: Needs) -> Gradients:
        """From the results' gradients, and then the forward op's arguments."""
        is_seen = torch.is_grad_enabled() or torch.compiler.is_compiling() or in_forward_mode()
        if self.kernel is not None and not is_seen and not needs_dispatcher(args):
            count, kernels = len(self.tensors), native.kernels(args[0].device)
            if kernels is not None:  # as in `Op`, a plain eager call goes straight to the kernel
                with no_autocast(args[0]):
                    found = self.kernel(kernels, *args, needs=needs[:count])
                return (*found, *[None] * (len(needs) - count))
        return call_backward(self.call, *args, needs=needs)

    def _needs(self, args: Sequence[Any]) -> Needs:
        return [bool(args[-1] >> i & 1) for i in range(len(self.tensors))]

    def _inputs(self, args: Sequence[Any]) -> list[Any]:
        by_name = dict(zip(self.op.argument_names, args, strict=True))
        return [by_name[name] for name in self.forward.argument_names]

    def _reference(self, *args: Any) -> list[Tensor]:
        grads, needs = args[: self.results], self._needs(args)
        found: Any = _autograd(self.forward.reference, self._inputs(args), grads, needs)
        return list(compress(found, needs))

    def _fake(self, *args: Any) -> list[Tensor]:
        return [t.new_empty(t.shape) for t in compress(self._inputs(args), self._needs(args))]

    def _kernel(self, kernels: Any, *args: Any) -> list[Tensor]:
        assert self.kernel is not None
        needs = self._needs(args)
        return list(compress(self.kernel(kernels, *args[:-1], needs=needs), needs))


def _scaled(grad: Tensor, slopes: Sequence[Tensor], needs: Needs) -> Gradients:
    def scaled(slope: Tensor) -> Tensor:
        more = slope.dim() - grad.dim()
        return slope * (grad.view(*grad.shape, *[1] * more) if more else grad)

    return _with_gaps(map(scaled, compress(slopes, needs)), needs)


class SlopeFunction(OpFunction):
    """The gradient of `SlopeOps.with_slopes`. It saves the slopes after the op's tensors."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        ctx.save_for_backward(*tensors, *output[1:])
        ctx.options = tuple(inputs[len(tensors) :])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)


class SlopeOps:
    """The ops NAME and `NAME_and_slopes`, for a function with one result for each example.

    The slopes are the result's derivatives by the first two tensors, and have their shapes. The
    backward pass is then a multiplication. The arguments are those of `Op`, but
    `kernel(kernels, *args, slopes=...)` lists the result and, if they are asked for, the slopes.
    """

    def __init__(
        self,
        schema: str,
        *,
        reference: Function,
        fake: Function,
        kernel: Function,
        batched: Sequence[str] = (),
    ) -> None:
        def reference_with_slopes(first: Tensor, second: Tensor, *rest: Any) -> Any:
            result, pull_back = torch.func.vjp(lambda *t: reference(*t, *rest), first, second)[:2]
            return result, *pull_back(torch.ones_like(result))

        def fake_with_slopes(first: Tensor, second: Tensor, *rest: Any) -> Any:
            return fake(first), first.new_empty(first.shape), second.new_empty(second.shape)

        def backward_kernel(kernels: Any, grad: Tensor, *args: Any, needs: Needs) -> Gradients:
            return _scaled(grad, kernel(kernels, *args, slopes=True)[1:], needs)

        self.plain = Op(
            schema,
            reference=reference,
            fake=fake,
            kernel=lambda *args: kernel(*args, slopes=False)[0],
            batched=batched,
        )
        name, arguments = self.plain.name, ", ".join(self.plain.arguments)
        self.with_slopes = Op(
            f"{name}_and_slopes({arguments}) -> (Tensor, Tensor, Tensor)",
            reference=reference_with_slopes,
            fake=fake_with_slopes,
            kernel=lambda *args: tuple(kernel(*args, slopes=True)),
            batched=batched,
        )
        self.backward_op = BackwardOp(self.plain, results=1, kernel=backward_kernel)

    def gradients(self, ctx: Any, grad: Tensor | None) -> Gradients:
        """The backward pass of a `SlopeFunction`."""
        *tensors, first_slope, second_slope = ctx.saved_tensors
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():  # for a second derivative, to which the slopes are constants
            return self.backward_op(grad, *tensors, *ctx.options, needs=ctx.needs_input_grad)
        return _scaled(grad, (first_slope, second_slope), ctx.needs_input_grad)

    def differentiable(self, function: type[SlopeFunction]) -> Function:
        """A function that gives the result, and finds the slopes only if they will be used."""
        op, backward_op = self.plain, self.backward_op

        class WithoutSlopes(OpFunction):
            @staticmethod
            def forward(*args: Any) -> Any:
                return op(*args)

            @staticmethod
            def backward(ctx: Any, grad: Tensor) -> Gradients:
                args = (*ctx.saved_tensors, *ctx.options)
                return backward_op(grad, *args, needs=ctx.needs_input_grad)

        plain, sloped = (
            differentiable(op, WithoutSlopes),
            differentiable(self.with_slopes, function),
        )

        def call(first: Tensor, second: Tensor, *rest: Any) -> Any:
            if torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):
                return sloped(first, second, *rest)[0]
            return plain(first, second, *rest)

        return call
