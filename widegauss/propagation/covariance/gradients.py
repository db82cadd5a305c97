"""Gradients of results that keep no graph, by running the model again a piece at a time.

The graph of the closed form would hold batch x q x parameters numbers, and that of the draws
hundreds of passes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.precision import no_autocast
from widegauss.propagation.model.draws import plain_outputs
from widegauss.propagation.model.model import Problem, flat
from widegauss.propagation.trace.layout import agree

# Takes the problem, whether to keep a graph, and any further tensors that the results depend on.
# Yields an index into the results, and what is to be added to each of them there.
Pieces = Callable[..., Iterable[tuple[Any, Sequence[Tensor]]]]


def summed(pieces: Iterable[tuple[Any, Sequence[Tensor]]], *likes: Tensor) -> list[Tensor]:
    totals = [torch.zeros_like(like) for like in likes]
    for where, results in pieces:
        for total, result in zip(totals, results, strict=False):
            total[where] += result
    return totals


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Problem, Tensor, Pieces], results: Sequence[Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        return tuple(result.detach() for result in results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (problem, plain, pieces), saved = ctx.call, ctx.saved_tensors
        count = len(problem.tensors)
        tensors = [
            tensor.detach().requires_grad_(needed)
            for tensor, needed in zip(saved, ctx.needs_input_grad[2:], strict=True)
        ]
        with torch.enable_grad(), no_autocast(tensors[0]):
            again, _ = plain_outputs(problem.with_tensors([t.detach() for t in saved[:count]]))
            if not agree(flat(again), plain):
                raise RuntimeError(
                    "the backward pass of propagate ran the model again and got other outputs, "
                    "so `outputs` or something that the model reads has changed since the "
                    "call: bind a loop's variable, as in `lambda y, k=k: ...`, or call "
                    "backward() before the change"
                )
            problem = problem.with_tensors(tensors[:count])
            for where, results in pieces(problem, True, *tensors[count:]):
                loss = sum((r * grad[where]).sum() for r, grad in zip(results, grads, strict=False))
                if isinstance(loss, Tensor) and loss.requires_grad:
                    loss.backward(retain_graph=True)  # the pieces share some nodes
                del results, loss
        return None, None, *(tensor.grad for tensor in tensors)


def with_gradients(
    problem: Problem, plain: Tensor, pieces: Pieces, results: Sequence[Tensor], *further: Tensor
) -> list[Tensor]:
    """`results`, differentiable in the tensors of `problem` and in the `further` ones."""
    return [*_Recomputed.apply((problem, plain, pieces), results, *problem.tensors, *further)]
