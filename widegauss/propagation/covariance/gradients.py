"""Gradients of results that keep no graph, by running the model again a chunk at a time.

The graph of the closed form would hold batch x q x parameters numbers, and that of the draws
hundreds of passes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.precision import no_autocast
from widegauss.propagation.model.model import Model

# Each is an index into the results, and what is to be added to each of them there.
Chunks = Iterable[tuple[Any, Sequence[Tensor]]]


def _summed(chunks: Chunks, likes: Sequence[Tensor]) -> list[Tensor]:
    totals = [torch.zeros_like(like) for like in likes]
    for where, results in chunks:
        for total, result in zip(totals, results, strict=True):
            total[where] += result
    return totals


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, model: Model, again: Callable[..., Chunks], results: Any, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.model, ctx.again = model, again
        ctx.save_for_backward(*tensors)
        return tuple(result.detach() for result in results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.model.tensors)
        tensors = [
            tensor.detach().requires_grad_(needed)
            for tensor, needed in zip(saved, ctx.needs_input_grad[3:], strict=True)
        ]
        with torch.enable_grad(), no_autocast(tensors[0]):
            if not ctx.model.with_tensors([t.detach() for t in saved[:count]]).gives_plain():
                raise RuntimeError(
                    "the backward pass of propagate ran the model again and got other outputs, "
                    "so `outputs` or something that the model reads has changed since the "
                    "call: bind a loop's variable, as in `lambda y, k=k: ...`, or call "
                    "backward() before the change"
                )
            model = ctx.model.with_tensors(tensors[:count], differentiable=True)
            for where, results in ctx.again(model, *tensors[count:]):
                loss = sum((r * grad[where]).sum() for r, grad in zip(results, grads, strict=True))
                if isinstance(loss, Tensor) and loss.requires_grad:
                    loss.backward(retain_graph=True)  # the chunks share some nodes
                del results, loss
        return None, None, None, *(tensor.grad for tensor in tensors)


def with_gradients(
    model: Model, again: Callable[..., Chunks], results: Sequence[Tensor], *further: Tensor
) -> Sequence[Tensor]:
    """`results`, differentiable in the user's tensors and in the `further` ones.

    `again(model, *further)` computes them. The graph keeps it, so it should hold nothing large.
    """
    if not model.wants_gradients:
        return results
    model = model.attached()
    if model.holds_a_gradient:  # only a graph that stays can reach that tensor
        model = model.with_tensors(model.tensors, differentiable=True)
        return _summed(again(model, *further), results)
    return _Recomputed.apply(model, again, results, *model.tensors, *further)


def computed(model: Model, chunks: Callable[..., Chunks], like: Tensor, *further: Tensor) -> Tensor:
    """The sum of `chunks(model, *further)`, `with_gradients`."""
    (total,) = _summed(chunks(model, *(tensor.detach() for tensor in further)), [like])
    return with_gradients(model, chunks, [total.detach()], *further)[0]
