"""Gradients of results that keep no graph, by running the model again a piece at a time.

The graph of the closed form would hold batch x q x parameters numbers, and that of the draws
hundreds of passes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.precision import no_autocast
from widegauss.propagation.layout import agree
from widegauss.propagation.problem import Problem

# Yields an index along the results' first dimension, and the results there, with their graph.
Pieces = Callable[[Problem], Iterable[tuple[int | slice, Sequence[Tensor]]]]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, problem: Problem, pieces: Pieces, results: Sequence[Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.problem, ctx.pieces, ctx.first_result = problem, pieces, results[0]
        ctx.save_for_backward(*tensors)
        return tuple(result.clone() for result in results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [
            tensor.detach().requires_grad_(needed)
            for tensor, needed in zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)
        ]
        with torch.enable_grad(), no_autocast(tensors[0]):
            for where, results in ctx.pieces(ctx.problem.with_tensors(tensors)):
                if not agree(results[0], ctx.first_result[where]):
                    raise RuntimeError(
                        "the backward pass of propagate ran the model again and got other outputs, "
                        "so `outputs` or something that the model reads has changed since the "
                        "call: bind a loop's variable, as in `lambda y, k=k: ...`, or call "
                        "backward() before the change"
                    )
                loss = sum((r * grad[where]).sum() for r, grad in zip(results, grads, strict=True))
                if isinstance(loss, Tensor) and loss.requires_grad:
                    loss.backward(retain_graph=True)  # the pieces share some nodes
                del results, loss
        return None, None, None, *(tensor.grad for tensor in tensors)


def with_gradients(problem: Problem, pieces: Pieces, *results: Tensor) -> tuple[Tensor, ...]:
    """`results`, differentiable in the tensors of `problem`."""
    return _Recomputed.apply(problem, pieces, results, *problem.tensors)
