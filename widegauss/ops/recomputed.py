"""A sum of large terms that holds one at a time, in the backward pass too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.transforms import in_forward_mode, inside_torch_func

Term = Callable[..., Tensor]


def _sum(term: Term, pieces: Sequence[Any], *tensors: Tensor) -> Tensor:
    return functools.reduce(torch.add, (term(piece, *tensors) for piece in pieces))


class _RecomputedSum(torch.autograd.Function):
    """Torch's `checkpoint` keeps a graph for each term, and imports the compiler."""

    @staticmethod
    def forward(ctx: Any, term: Term, pieces: Sequence[Any], *tensors: Tensor) -> Tensor:
        ctx.term, ctx.pieces = term, pieces
        ctx.save_for_backward(*tensors)
        return _sum(term, pieces, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        again = torch.is_grad_enabled()

        def gradients(piece: Any) -> tuple[Tensor, ...]:
            return torch.autograd.grad(ctx.term(piece, *tensors), wanted, grad, create_graph=again)

        with torch.enable_grad():
            # Views keep the derivatives partial where one tensor was made from another.
            tensors = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            wanted = [tensor for tensor in tensors if tensor.requires_grad]
            totals = [part.clone() for part in gradients(ctx.pieces[0])]
            for piece in ctx.pieces[1:]:
                totals = list(map(Tensor.add_, totals, gradients(piece)))
        return tuple(totals.pop(0) if needed else None for needed in ctx.needs_input_grad)


def recomputed_sum(term: Term, pieces: Sequence[Any], *tensors: Tensor) -> Tensor:
    """The sum of `term(piece, *tensors)`. Under torch's transforms, it holds every term's graph."""
    transformed = torch.compiler.is_compiling() or inside_torch_func() or in_forward_mode()
    if transformed or len(pieces) == 1:
        return _sum(term, pieces, *tensors)
    total: Tensor = _RecomputedSum.apply(term, pieces, *tensors)
    return total
