"""Tries an operation that the closed form linearises a few deviations from its input's mean.

A jump or a strong rival there is one that a few draws would miss.
"""

from dataclasses import dataclass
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


def floats_in(tree: Any) -> list[Tensor]:
    return [t for t in tensors_in(tree) if t.is_floating_point() and t.layout == torch.strided]


@dataclass
class Linearity:
    """What the operations so far have shown, in a model whose outputs are [rows, `q`].

    One with no rule leaves no variance, so the trials after it are blind. A trace that
    `fills_variances` takes them from the trial, and so is not the closed form's.
    """

    q: int
    fills_variances: bool = False
    is_far: bool = False
    is_blind: bool = False

    @torch.no_grad()
    def try_out(self, func: Function, call: Any, rows: int) -> list[Tensor]:
        """The variances of its results. `call` is (args, kwargs), with operands for tensors."""
        try:
            changes = _changes(func, call)
        except RuntimeError:  # it may be undefined there, or its result may have another shape
            self.is_far, changes = True, []
        variances = []
        for centre, change in changes:
            up, down, near = change.chunk(3)
            bend = (up + down).abs().maximum(((up - down) / 2 - _DEVIATIONS * near).abs())
            squares = ((up - down) / 2).square().mean(0)
            # In a layer that is wider than the outputs, a bend is one of many moves that they sum.
            others = max(centre.numel() / rows - self.q, 0) * squares.mean()
            moved = (up.abs().minimum(down.abs()).amax(0).square() + others).sqrt()
            rounding = _ROUNDINGS * torch.finfo(centre.dtype).eps * centre.abs().nan_to_num(0, 0)
            self.is_far |= not (bend <= _MOST_BEND * moved + rounding).all()
            variances.append(squares / _DEVIATIONS**2)
        return variances


def _changes(func: Function, call: Any) -> list[tuple[Tensor, Tensor]]:
    """Each result at the means, and its changes far up, far down and one deviation up."""
    leaves, layout = tree_flatten(call)
    moves = {
        place: normals(0, place, range(_DIRECTIONS), leaf.tensor.shape, leaf.tensor).sign_()
        * (_DEVIATIONS * leaf.variance.sqrt())
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, Operand) and leaf.is_noisy
    }
    if not moves:
        raise RuntimeError("its noisy inputs, such as complex ones, have no variances")

    def results(direction: int, scale: float) -> list[Tensor]:
        values = [leaf.tensor if isinstance(leaf, Operand) else leaf for leaf in leaves]
        for place, move in moves.items():
            values[place] = values[place].add(move[direction], alpha=scale)
        if 0 not in moves and isinstance(values[0], Tensor):  # it may be written to
            values[0] = values[0].clone()
        args, kwargs = layout.unflatten(values)
        return floats_in(func(*args, **kwargs))

    ends = [
        results(direction, scale)
        for scale in (1, -1, 1 / _DEVIATIONS)
        for direction in range(_DIRECTIONS)
    ]
    return [
        (centre, (torch.stack(each) - centre).where(centre.isfinite(), 0))
        for centre, *each in zip(results(0, 0), *ends, strict=True)
    ]
