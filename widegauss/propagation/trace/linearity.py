"""Tries an operation that the closed form linearises a few deviations from its input's mean.

A jump or a strong rival there is one that a few draws would miss.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from widegauss.propagation.model.functions import Function, tensors_in
from widegauss.propagation.model.generators import normals
from widegauss.propagation.trace.operands import Operand

_DEVIATIONS, _DIRECTIONS = 4, 2  # each element moves so far, with so many patterns of signs
# Of the move on the calmer side. A jump of this size, two deviations away, adds 10% to a variance.
_MOST_BEND = 0.5
_ROUNDINGS = 64  # a bend of so many eps of the result may be rounding


class FarFromLinear(BaseException):
    """It ends the probing pass. The model cannot catch it."""


def floats_in(tree: Any) -> list[Tensor]:
    return [t for t in tensors_in(tree) if t.is_floating_point() and t.layout == torch.strided]


@torch.no_grad()
def probe(func: Function, call: Any, outputs: int) -> list[Tensor]:
    """The variances of its results, or it raises `FarFromLinear`. `call` is (args, kwargs), with
    operands for tensors, and the model has so many `outputs`."""
    leaves, layout = tree_flatten(call)
    moves = {
        place: normals(0, place, range(_DIRECTIONS), leaf.tensor.shape, leaf.tensor).sign_()
        * (_DEVIATIONS * leaf.variance.sqrt())
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, Operand) and leaf.is_noisy
    }

    def results(direction: int, sign: int) -> list[Tensor]:
        values = [leaf.tensor if isinstance(leaf, Operand) else leaf for leaf in leaves]
        for place, move in moves.items():
            values[place] = values[place].add(move[direction], alpha=sign)
        if 0 not in moves and isinstance(values[0], Tensor):  # it may be written to
            values[0] = values[0].clone()
        args, kwargs = layout.unflatten(values)
        return floats_in(func(*args, **kwargs))

    try:
        ends = [results(direction, sign) for sign in (1, -1) for direction in range(_DIRECTIONS)]
        changes = [
            (centre, torch.stack([(end - centre).where(centre.isfinite(), 0) for end in each]))
            for centre, *each in zip(results(0, 0), *ends, strict=True)
        ]
    except RuntimeError as error:  # it is undefined there, or its result has another shape
        raise FarFromLinear from error
    return [_variance(centre, *change.chunk(2), outputs) for centre, change in changes]


def _variance(centre: Tensor, up: Tensor, down: Tensor, outputs: int) -> Tensor:
    """In a layer that is wider than the outputs, a bend counts against its neighbours' moves too."""
    moved = up.abs().minimum(down.abs()).amax(0).square()
    neighbours = max(centre.numel() / outputs - 1, 0) * moved.mean()
    rounding = _ROUNDINGS * torch.finfo(centre.dtype).eps * centre.abs().nan_to_num(0, 0)
    if not ((up + down).abs() <= _MOST_BEND * (moved + neighbours).sqrt() + rounding).all():
        raise FarFromLinear
    return ((up - down) / (2 * _DEVIATIONS)).square().mean(0)
