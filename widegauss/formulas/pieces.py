"""Work on a user's activation, some rows at a time, so that memory is that of the inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.precision import no_autocast
from widegauss._utils.transforms import in_forward_mode, values_can_be_read
from widegauss.activations import Activation
from widegauss.activations.pinned import Pinned
from widegauss.formulas import tiles

Work = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True)
class _Rows(tiles.Tiling):
    """Tiles of rows, whose results are joined. The last operands are `pinned.trained`."""

    pinned: Pinned
    again: Work

    def _own(self, tile: list[Any]) -> int:
        return len(tile) - len(self.pinned.trained)

    def results(self, operands: tiles.Operands) -> tuple[Tensor, ...]:
        # Small results that outlived their pieces would fragment the heap, by megabytes each.
        joined: list[Tensor] = []
        for first, tile in self.tiles(operands):
            parts = self.function(*tile[: self._own(tile)])
            joined = joined or [part.new_empty(self.width, *part.shape[1:]) for part in parts]
            for whole, part in zip(joined, parts, strict=True):
                whole[first : first + self.tile] = part
        return tuple(joined)

    def gradients(
        self, first: int, tile: list[Any], places: list[int], grad_results: Any
    ) -> Sequence[Tensor]:
        """By plain autograd, since a user's function need not work under `torch.func`."""
        keeps_graph, own = torch.is_grad_enabled(), self._own(tile)
        if not keeps_graph:
            tile = [t if t is None else t.detach() for t in tile]
        chosen = [tile[place].requires_grad_() for place in places]
        with torch.enable_grad(), no_autocast(tile[0]):
            parts = self.pinned.run(lambda: self.again(*tile[:own]), tile[own:])
        pairs = [pair for pair in zip(parts, grad_results, strict=False) if pair[0].requires_grad]
        return torch.autograd.grad(
            [part for part, _ in pairs],
            chosen,
            [grad.narrow(0, first, len(part)) for part, grad in pairs],
            create_graph=keeps_graph,
            materialize_grads=True,
        )


def rows_in_a_piece(row: Tensor, values_per_element: int = 1) -> float:
    """For rows of the activation's input such as `row`, [1, ...]. A tracer gets them all."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return math.inf
    return max(1, tiles.elements_in_a_tile(row) // max(1, row.numel() * values_per_element))


def by_rows(
    work: Work,
    rows: Sequence[Tensor],
    shared: tiles.Operands = (),
    *,
    phi: Activation,
    row: Tensor,
    step: float,
    again: Work | None = None,
) -> tuple[Tensor, ...]:
    """`work(*rows, *shared)`, on `step` of the rows at a time. Backward makes each piece again.

    Args:
        work: each row of its results must depend on that row of `rows` alone.
        rows, shared: all the tensors that it reads, but for the activation's own.
        phi, row: the activation that it applies, and a row such as those that it applies it to.
        step: from `rows_in_a_piece`.
        again: a cheaper `work` for backward, which may leave out the last results.

    Under `torch.func`, in forward mode, or if the activation hides a tensor from `Pinned`, backward
    keeps every piece.
    """
    if step == math.inf or len(rows[0]) <= step:
        return work(*rows, *shared)
    is_plain = values_can_be_read(rows[0]) and not in_forward_mode()
    if is_plain and (pinned := Pinned(phi, row)).is_complete:
        # Inside another `by_rows`, these views are of its stand-ins.
        operands = [*rows, *shared, *(tensor.view_as(tensor) for tensor in pinned.trained)]
        axes = [-t.dim() for t in rows] + [None] * (len(operands) - len(rows))
        tiling = _Rows(work, axes, len(rows[0]), int(step), pinned, again or work)
        results: tuple[Tensor, ...] = tiles.Recomputed.apply(tiling, *operands)
        return results
    pieces = zip(*(tensor.split(int(step)) for tensor in rows), strict=True)
    return tuple(map(torch.cat, zip(*(work(*piece, *shared) for piece in pieces), strict=True)))
