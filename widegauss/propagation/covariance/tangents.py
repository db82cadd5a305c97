"""Products of Q with a few columns, and samples of N(0, Q), at a cost that is the same for any q.

Each is the sum of J^T t over the sources of noise, for some tangent t at each. Since the way down
is linear in its start, its own backward pass carries all those tangents up at once.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from widegauss.propagation.covariance.sums import Sums
from widegauss.propagation.model.draws import Draws
from widegauss.propagation.noise.terms import LayerTerm, Term, as_lines, tile
from widegauss.propagation.trace.backward import Descent
from widegauss.propagation.trace.graph import Graph, NoClosedForm
from widegauss.propagation.trace.layout import tolerance

FEWEST_COLUMNS, _MOST_COLUMNS = 4, 32  # go down at once
_COLUMN_BYTES = 2**26  # of gradients, for all of those
Normals = Callable[[tuple[int, int], Tensor], Tensor]


class _Tangents(Sums):
    """Its result is [rows, q, columns]. The graph must be one that `has_tangents`."""

    def __init__(
        self, graph: Graph, start: Tensor, changes: dict[str, Tensor], guess: bool
    ) -> None:
        self.seeds = start.view_as(start) if start.requires_grad else start.detach()
        super().__init__(graph, self.seeds.requires_grad_(), changes, guess)
        self.pairs: list[tuple[Tensor, Tensor]] = []  # a Jacobian, and its tangent

    def results(self) -> list[Tensor]:
        pairs, moved = [(J, t.expand_as(J)) for J, t in self.pairs if J.requires_grad], None
        if pairs:
            Js, tangents = zip(*pairs, strict=True)
            options = {"create_graph": self.graph.differentiable, "allow_unused": True}
            try:
                (moved,) = torch.autograd.grad(
                    Js, self.seeds, tangents, retain_graph=True, **options
                )
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise NoClosedForm(f"its backward pass has no derivative ({error})") from error
        return [(torch.zeros_like(self.seeds) if moved is None else moved).permute(1, 2, 0)]


class _Products(_Tangents):
    """Q times each row of `start`."""

    def _value(self, tensor: Tensor) -> Tensor:
        return tensor if self.graph.differentiable else tensor.detach()

    def add(self, term: Term) -> None:
        self.pairs.append((term.J, self._value(term.J) * term.variance[:, None]))

    def add_layer(self, layer: LayerTerm) -> None:
        G, inputs = self._value(layer.G), layer.inputs
        (rows, columns, units, positions), features = G.shape, inputs.shape[2]
        if positions == 1:
            super().add_layer(layer)
            return
        lines = columns * units
        if layer.units_are_alike and positions * (features + lines) < 2 * lines * features:
            between_positions = (inputs * layer.variance[0]) @ inputs.mT
            self.pairs.append((layer.G, (as_lines(G) @ between_positions).view(G.shape)))
            return
        step, parts = layer.units_at_once(tile(G)), []
        for some, variance in zip(G.split(step, 2), layer.variance.split(step), strict=True):
            J = (as_lines(some) @ inputs).view(rows, columns, -1, features).mul_(variance)
            parts.append((J.flatten(1, 2) @ inputs.mT).view(some.shape))
        self.pairs.append((layer.G, torch.cat(parts, 2) if len(parts) > 1 else parts[0]))

    def results(self) -> list[Tensor]:
        (product,) = super().results()
        with torch.no_grad():  # the first column's variance, as found going down and coming up
            down = sum((J[:, 0] * t[:, 0]).nansum().to(product) for J, t in self.pairs)
            up = self.seeds[0] * product[..., 0]
            if (up.sum() - down).abs() > 10 * tolerance(product) * up.abs().sum():
                raise NoClosedForm("a part of its backward pass has no derivative")
        return [product]


class _LinearProducts(_Products):
    has_remainder = False


class _Samples(_Tangents):
    """J times normals, which `normals` gives for a source of noise and a tensor of their shape.

    The examples share them, so that no cut of the batch shows.
    """

    def __init__(
        self, normals: Normals, graph: Graph, start: Tensor, changes: dict[str, Tensor], guess: bool
    ) -> None:
        super().__init__(graph, start, changes, guess)
        self.normals = normals

    def _drawn(self, variance: Tensor) -> Tensor:
        """[examples or 1, samples, ...], for a `variance` [examples or 1, ...]."""
        std = variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt()
        return std[:, None] * self.normals(self.source, std[0])

    def add(self, term: Term) -> None:
        self.pairs.append((term.J, self._drawn(term.variance).to(term.J)))

    def add_layer(self, layer: LayerTerm) -> None:
        if layer.inputs.shape[1] == 1:
            super().add_layer(layer)
        else:
            changes = self._drawn(layer.variance[None])[0]
            self.pairs.append((layer.G, layer._replace(changes=changes).moved()))


def _columns(descent: Descent, count: int) -> Iterator[slice]:
    fitting = _COLUMN_BYTES // max(sum(descent.graph.sizes), 1)
    step = min(max(fitting, FEWEST_COLUMNS), _MOST_COLUMNS, count)
    descent.reserve(step)
    return (slice(first, first + step) for first in range(0, count, step))


def products(
    basis: Tensor, with_remainder: bool, changes: dict[str, Tensor], descent: Descent
) -> list[Tensor]:
    """Q, or its linear part, times `basis` [B, q, columns]. `changes` are empty."""
    kind, start = _Products if with_remainder else _LinearProducts, basis[descent.rows]
    start, changes = start.permute(2, 0, 1).contiguous(), descent.cut(changes)
    parts = [
        descent.run(partial(kind, descent.graph, start[some], changes))[0]
        for some in _columns(descent, len(start))
    ]
    return [torch.cat(parts, 2)]


def samples(draws: Draws, numbers: range, descent: Descent) -> list[Tensor]:
    """[rows, q, len(numbers)], each with the closed form's covariance."""
    parts, changes = [], descent.cut(draws.problem.no_changes())
    for some in _columns(descent, len(numbers)):
        start = descent.M.new_zeros(len(numbers[some]), *descent.M.shape)
        start.uniform_(generator=torch.Generator(start.device).manual_seed(0))  # for the probe
        normals = partial(draws.normals, numbers[some])
        parts += descent.run(partial(_Samples, normals, descent.graph, start, changes))
    return [torch.cat(parts, 2)]
