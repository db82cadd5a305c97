"""Gradients of results that keep no graph, by running the model again a chunk at a time.

The graph of the closed form would hold batch x q x parameters numbers, and that of the draws
hundreds of passes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.precision import no_autocast
from widegauss._utils.transforms import is_batch_of_gradients
from widegauss.propagation.model.functions import total
from widegauss.propagation.model.model import Model
from widegauss.propagation.model.sampler import Sampler

# Each is an index into the results, and what is to be added to each of them there.
Chunks = Iterable[tuple[Any, Sequence[Tensor]]]
_ONCE = (
    "the results of propagate are differentiable once, so they have no second derivatives, and no "
    "jvp by two backward passes: take finite differences of the first"
)
_SLOPE_DRAWS = 64, 4096  # the fewest and the most that check the slopes of draws
# The slopes may miss this fraction of the variance, and so many standard errors besides.
_SLOPE_MISS, _SLOPE_ERRORS = 0.05, 3.5
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the unit interval evenly


def _summed(chunks: Chunks, likes: Sequence[Tensor]) -> list[Tensor]:
    totals = [torch.zeros_like(like) for like in likes]
    for where, results in chunks:
        for so_far, result in zip(totals, results, strict=True):
            so_far[where] += result
    return totals


def _at(grad: Tensor, where: slice | tuple[slice, ...]) -> Tensor:
    """`grad[where]`, which a batch of gradients does not allow if that is all of it."""
    for dim, part in enumerate(where if isinstance(where, tuple) else [where]):
        start, stop, _ = part.indices(grad.shape[dim])
        grad = grad.narrow(dim, start, stop - start)
    return grad


def _gradients(
    results: Sequence[Tensor], seeds: Sequence[Tensor], leaves: Sequence[Tensor], by_name: bool
) -> list[Tensor | None]:
    """A batch of gradients needs the leaves named to autograd, which a reentrant checkpoint
    refuses."""
    used = [(r, seed) for r, seed in zip(results, seeds, strict=True) if r.requires_grad]
    outputs, grads = [result for result, _ in used], [seed for _, seed in used]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not used:
        return [None] * len(leaves)
    found: tuple[Tensor | None, ...]
    if by_name:
        found = torch.autograd.grad(outputs, wanted, grads, retain_graph=True, allow_unused=True)
    else:
        torch.autograd.backward(outputs, grads, retain_graph=True)  # the chunks share some nodes
        found = tuple(leaf.grad for leaf in wanted)
        for leaf in wanted:
            leaf.grad = None
    rest = iter(found)
    return [next(rest) if leaf.requires_grad else None for leaf in leaves]


class _Final(torch.autograd.Function):
    """A gradient, which depends on the `others` but cannot be differentiated.

    Torch's `once_differentiable` does not say what it depends on, so autograd takes it for zero.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *others: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(_ONCE)


def _refuse_a_graph(grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(_ONCE)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, model: Model, again: Callable[..., Chunks], results: Any, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.model, ctx.again = model, again
        ctx.save_for_backward(*tensors)
        return tuple(result.detach() for result in results)

    @staticmethod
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
            gradients: list[Tensor | None] = [None] * len(tensors)
            is_batched = any(map(is_batch_of_gradients, grads))
            for where, results in ctx.again(model, *tensors[count:]):
                seeds = [_at(grad, where) for grad in grads]
                gradients = [
                    *map(total, gradients, _gradients(results, seeds, tensors, is_batched))
                ]
                del results
        if torch.is_grad_enabled():
            gradients = [g if g is None else _Final.apply(g, *saved, *grads) for g in gradients]
        return None, None, None, *gradients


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
        totals = _summed(again(model, *further), results)
        for result in (each for each in totals if each.requires_grad):
            result.register_hook(_refuse_a_graph)
        return totals
    return _Recomputed.apply(model, again, results, *model.tensors, *further)


def computed(model: Model, chunks: Callable[..., Chunks], like: Tensor, *further: Tensor) -> Tensor:
    """The sum of `chunks(model, *further)`, `with_gradients`."""
    (found,) = _summed(chunks(model, *(tensor.detach() for tensor in further)), [like])
    return with_gradients(model, chunks, [found.detach()], *further)[0]


@torch.enable_grad()
def check_slopes(
    model: Model, sampler: Sampler, pairs: int, variance: Tensor, grad: Tensor
) -> None:
    """A hook, which refuses gradients of draws that miss a part of `variance` [B, q], as at a jump.

    As a draw's noise grows from nothing, a continuous output's squared move is the integral of its
    slope. So on average it equals the slope at a random point of the way.
    """
    model = model.with_tensors([t.detach() for t in model.tensors], differentiable=True)
    count, moves, slopes = min(max(pairs, _SLOPE_DRAWS[0]), _SLOPE_DRAWS[1]), [], []
    units = variance.rsqrt().nan_to_num(0, 0)
    for group in sampler.groups(range(count)):
        noise, steps = model.noise(group), variance.new_tensor(group) + 1
        places = (_GOLDEN * steps).frac().requires_grad_()
        partly = {n: (each.movedim(0, -1) * places).movedim(-1, 0) for n, each in noise.items()}
        start = sampler.outputs(model, group, noise, 0).detach()
        ends = torch.stack([sampler.outputs(model, group, each) for each in (noise, partly)])
        whole, part = ((ends - start).where(units > 0, 0) * units).square().sum((2, 3))
        by_name = model.holds_a_gradient or is_batch_of_gradients(grad)
        (slope,) = _gradients([part], [torch.ones_like(part)], [places], by_name)
        moves.append(whole.detach())
        slopes.append(torch.zeros_like(steps) if slope is None else slope)
    gaps = torch.cat(moves) - torch.cat(slopes)
    allowed = _SLOPE_MISS * torch.cat(moves).mean() + _SLOPE_ERRORS * gaps.std() / count**0.5
    if gaps.mean().abs() > allowed:
        raise RuntimeError(
            "the moments came from draws, whose gradients miss a part of the model's response to "
            "its noise, as they do where it rounds, compares or detaches: use a continuous form "
            "of that step, or take finite differences of propagate with a fixed seed"
        )
