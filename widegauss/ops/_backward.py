"""Ops with gradients: from a backward op, or from slopes that the forward kernel finds."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.precision import under_autocast
from widegauss._utils.transforms import is_batch_of_gradients
from widegauss.ops._library import (
    Function,
    Gradients,
    Needs,
    Op,
    as_tuple,
    differentiable,
    save_inputs,
)
from widegauss.ops.products import with_bfloat16_products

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

        def second_derivative(ctx: Any, *grads: Any) -> Gradients:
            if isinstance(grads[0], list):  # as the dispatcher passes them
                grads = tuple(grads[0])
            args = (*ctx.saved_tensors, *ctx.options)
            return _autograd(op.reference, args, grads, ctx.needs_input_grad)

        self.call = differentiable(op, second_derivative)

    def gradients(self, ctx: Any, *grads: Tensor) -> Gradients:
        """The backward pass of the forward op, after `save_inputs`."""
        return self(*grads, *ctx.saved_tensors, *ctx.options, needs=ctx.needs_input_grad)

    def __call__(self, *args: Any, needs: Needs) -> Gradients:
        """From the results' gradients, and then the forward op's arguments."""
        grads = args[: self.results]
        if any(map(is_batch_of_gradients, grads)):
            return _autograd(self.forward.reference, self._inputs([*args, None]), grads, needs)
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


def _save_inputs_and(ctx: Any, inputs: Sequence[Any], kept: Sequence[Tensor]) -> None:
    """`kept` are results with no gradient, which are saved after the op's tensors."""
    save_inputs(ctx, inputs, None, kept)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)  # or they would get gradients of zeros


def _with_backward_from_result(op: Op, backward: Function | None) -> Function:
    backward_op = BackwardOp(op, results=1, kept=1, kernel=backward)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        save_inputs(ctx, inputs, None, [output])

    return differentiable(op, backward_op.gradients, setup_context)


def _with_backward(op: Op, backward: Function | None, results: int, kept: int) -> Function:
    backward_op = BackwardOp(op, results=results, kept=kept, kernel=backward)
    if not kept:
        return differentiable(op, backward_op.gradients)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save_inputs_and(ctx, inputs, output[results:])
        ctx.shapes = [result.shape for result in output[:results]]

    def gradients(ctx: Any, *grads: Any) -> Gradients:
        saved = ctx.saved_tensors
        filled = [
            saved[0].new_zeros(shape) if grad is None else grad
            for grad, shape in zip(grads, ctx.shapes, strict=False)
        ]
        return backward_op(*filled, *saved, *ctx.options, needs=ctx.needs_input_grad)

    return differentiable(op, gradients, setup_context)


def define(
    schema: str,
    *,
    reference: Function,
    fake: Function,
    kernel: Function | None = None,
    backward: Function | None = None,
    batched: Sequence[str] = (),
    kept: int = 0,
    reads_result: bool = False,
    follows_autocast: bool = False,
) -> Function:
    """Registers an op and its backward op, and returns a differentiable function that calls it.

    Args:
        schema, reference, fake, kernel, batched: as for `Op`.
        backward: the `kernel` of its `BackwardOp`.
        kept: how many of its last results serve the backward pass alone.
        reads_result: whether `backward` takes the op's one result, in the place of those.
        follows_autocast: whether its kernels call `product`. Under autocast the function then
            calls a second op, NAME_bfloat16. So the choice is made once, going forward, and holds
            in the backward pass and in a traced program, neither of which runs under autocast.
    """
    results = schema.partition("->")[2].count("Tensor") - kept

    def register(schema: str, kernel: Function | None, backward: Function | None) -> Function:
        op = Op(schema, reference=reference, fake=fake, kernel=kernel, batched=batched)
        if reads_result:
            return _with_backward_from_result(op, backward)
        return _with_backward(op, backward, results, kept)

    plain = register(schema, kernel, backward)
    if not follows_autocast:
        return plain
    assert kernel is not None and backward is not None
    rounded = register(
        schema.replace("(", "_bfloat16(", 1), *map(with_bfloat16_products, (kernel, backward))
    )
    return lambda *args: rounded(*args) if under_autocast(args[0]) else plain(*args)


def _scaled(grad: Tensor, slopes: Sequence[Tensor], needs: Needs) -> Gradients:
    def scaled(slope: Tensor) -> Tensor:
        more = slope.dim() - grad.dim()
        return slope * (grad.view(*grad.shape, *[1] * more) if more else grad)

    return _with_gaps(map(scaled, compress(slopes, needs)), needs)


def define_with_slopes(
    schema: str,
    *,
    reference: Function,
    fake: Function,
    kernel: Function,
    batched: Sequence[str] = (),
    sloped: int = 2,
) -> Function:
    """`define`, for a function with one result for each example. It adds `NAME_and_slopes`.

    The slopes are the result's derivatives by the first `sloped` tensors, and have their shapes.
    The backward pass is then a multiplication. `kernel(kernels, *args, slopes=...)` lists the
    result and, if they are asked for, the slopes.
    """

    def reference_with_slopes(*args: Any) -> Any:
        tensors, rest = args[:sloped], args[sloped:]
        result, pull_back = torch.func.vjp(lambda *t: reference(*t, *rest), *tensors)[:2]
        return result, *pull_back(torch.ones_like(result))

    def fake_with_slopes(*args: Any) -> Any:
        return fake(args[0]), *(tensor.new_empty(tensor.shape) for tensor in args[:sloped])

    def backward_kernel(kernels: Any, grad: Tensor, *args: Any, needs: Needs) -> Gradients:
        return _scaled(grad, kernel(kernels, *args, slopes=True)[1:], needs)

    op = Op(
        schema,
        reference=reference,
        fake=fake,
        kernel=lambda *args: kernel(*args, slopes=False)[0],
        batched=batched,
    )
    op_with_slopes = Op(
        f"{op.name}_and_slopes({', '.join(op.arguments)}) -> (Tensor{', Tensor' * sloped})",
        reference=reference_with_slopes,
        fake=fake_with_slopes,
        kernel=lambda *args: tuple(kernel(*args, slopes=True)),
        batched=batched,
    )
    backward_op = BackwardOp(op, results=1, kernel=backward_kernel)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save_inputs_and(ctx, inputs, output[1:])

    def gradients(ctx: Any, grad: Tensor | None, *_: Any) -> Gradients:
        saved = ctx.saved_tensors
        tensors, slopes = saved[:-sloped], saved[-sloped:]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():  # for a second derivative, to which the slopes are constants
            return backward_op(grad, *tensors, *ctx.options, needs=ctx.needs_input_grad)
        return _scaled(grad, slopes, ctx.needs_input_grad)

    plain = differentiable(op, backward_op.gradients)
    with_slopes = differentiable(op_with_slopes, gradients, setup_context)

    def call(*args: Any) -> Any:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in args[:sloped]):
            return with_slopes(*args)[0]
        return plain(*args)

    return call
