"""Sums over the hidden units, a tile at a time, so that memory does not grow with the width."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

# The elements in each of a tile's few dozen temporaries. A GPU needs more to hide its launches.
CPU_ELEMENTS, GPU_ELEMENTS = 2**19, 2**23
LEAST_UNITS = 256

Operands = Sequence[Tensor | None]


def elements_in_a_tile(like: Tensor) -> int:
    return CPU_ELEMENTS if like.is_cpu else GPU_ELEMENTS


def units_in_a_tile(like: Tensor, elements_per_unit: int) -> int:
    return max(LEAST_UNITS, elements_in_a_tile(like) // max(1, elements_per_unit))


@dataclass(frozen=True)
class Tiling:
    """`axes` says, from the end, along which axis of each operand the units lie, if any."""

    function: Callable[..., tuple[Tensor, ...]]
    axes: Sequence[int | None]
    width: int
    tile: int

    def cut(self, place: int, operand: Any, first: int) -> Any:
        """An operand that broadcasts along the units is shared by all tiles."""
        axis = self.axes[place]
        if operand is None:
            return None
        if axis is None or operand.dim() < -axis or operand.shape[axis] == 1:
            return operand.view_as(operand)  # which sheds the wrapper of a finished torch.func.vjp
        return operand.narrow(axis, first, min(self.tile, self.width - first))

    def tiles(self, operands: Operands) -> Iterator[tuple[int, list[Any]]]:
        for first in range(0, self.width, self.tile):
            yield first, [self.cut(place, each, first) for place, each in enumerate(operands)]

    def results(self, operands: Operands) -> tuple[Tensor, ...]:
        totals: list[Tensor] = []
        for _, tile in self.tiles(operands):
            parts = self.function(*tile)
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if totals else list(parts)
        return tuple(totals)

    def gradients(
        self, first: int, tile: list[Any], places: list[int], grad_results: Any
    ) -> Sequence[Tensor]:
        def of_chosen(*chosen: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(places, chosen, strict=True))
            return self.function(*[given.get(place, each) for place, each in enumerate(tile)])

        pull_back = torch.func.vjp(of_chosen, *[tile[place] for place in places])[1]
        return tuple(pull_back(grad_results))


class Recomputed(torch.autograd.Function):
    """Keeps only its operands, and makes each tile again going back."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tiling: Tiling, *operands: Tensor | None) -> tuple[Tensor, ...]:
        return tiling.results(operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.tiling = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grad_results: Tensor) -> tuple[Tensor | None, ...]:
        tiling, operands = ctx.tiling, ctx.saved_tensors
        places = [place for place, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        totals: dict[int, Tensor] = {}
        for first, tile in tiling.tiles(operands):
            for place, part in zip(
                places, tiling.gradients(first, tile, places, grad_results), strict=True
            ):
                if first == 0:
                    totals[place] = part.new_zeros(operands[place].shape)
                tiling.cut(place, totals[place], first).add_(part)
        return None, *[totals.get(place) for place in range(len(operands))]


def summed(tiling: Tiling, *operands: Tensor | None) -> tuple[Tensor, ...]:
    """`tiling.function` of the operands, whose results must be sums over the units."""
    if torch.compiler.is_compiling() or tiling.width <= tiling.tile:
        return tiling.function(*operands)
    if any(each is not None and unpack_dual(each).tangent is not None for each in operands):
        return tiling.results(operands)  # forward mode keeps nothing anyway
    results: tuple[Tensor, ...] = Recomputed.apply(tiling, *operands)
    return results
