"""The terms of Q that a source of noise gives. `rows` are the examples that a term is for."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

_CPU_TILE, _GPU_TILE = 2**20, 2**27  # the CPU's stays in cache


def tile(like: Tensor) -> int:
    """How many elements of a Jacobian to hold at once."""
    return _CPU_TILE if like.is_cpu else _GPU_TILE


def as_lines(G: Tensor) -> Tensor:
    """[examples, outputs x units, positions], by the copy that keeps neighbours together."""
    return G.movedim(3, 1).flatten(2).mT if G.stride(2) == 1 else G.flatten(1, 2)


class Kind(Enum):
    SHARED = auto()  # of the linear part of Q, and all the examples meet the same noises
    OWN = auto()  # of the linear part, and each example has its own
    REMAINDER = auto()  # of the remainder, which no draw of the noise predicts


class Term(NamedTuple):
    """J diag(variance) J^T, for n independent noises."""

    kind: Kind
    rows: slice
    J: Tensor  # [examples, outputs, n]
    variance: Tensor  # [examples or 1, n]
    directions: Tensor  # [examples or 1, draws, n]: some draws of those noises, or none

    def terms(self) -> Iterator["Term"]:
        yield self

    def responses(self) -> Tensor:
        """[examples, outputs, draws]: J times each of the `directions`."""
        directions = self.directions.to(self.J).mT
        return self.J @ (directions[0] if len(directions) == 1 else directions)


class LayerTerm(NamedTuple):
    """The same for a matrix of independent weights, whose Jacobian is G @ inputs."""

    rows: slice
    G: Tensor  # [examples, outputs, units, positions]
    inputs: Tensor  # [examples, positions, features]
    variance: Tensor  # [units, features]
    directions: Tensor  # [draws, units, features]

    @property
    def units_are_alike(self) -> bool:
        """Whether one row of `variance` stands for all."""
        return self.variance.stride(0) == 0

    def moved(self) -> Tensor:
        """[examples, draws, units, positions]: what the `directions` add to the layer's result."""
        moved = self.inputs @ self.directions.flatten(0, 1).T
        return moved.unflatten(2, self.directions.shape[:2]).movedim(1, 3)

    def units_at_once(self, size: int) -> int:
        examples, outputs = self.G.shape[:2]
        return max(1, size // max(examples * outputs * self.inputs.shape[2], 1))

    def blocks(self, size: int) -> Iterator[Term]:
        """The Jacobian, about `size` elements at a time, each to be used while it is in cache."""
        step = self.units_at_once(size)
        parts = self.G.split(step, 2), self.variance.split(step), self.directions.split(step, 1)
        for G, variance, directions in zip(*parts, strict=True):
            J = (as_lines(G) @ self.inputs).view(*G.shape[:2], -1)
            yield Term(
                Kind.SHARED, self.rows, J, variance.reshape(1, -1), directions.flatten(1)[None]
            )

    def terms(self) -> Iterator[Term]:
        """At one position, the weights give each unit a noise of its own, with no Jacobian."""
        if self.inputs.shape[1] > 1:
            yield from self.blocks(tile(self.G))
            return
        weights = self.variance[:1] if self.units_are_alike else self.variance
        variance = (self.inputs[:, 0].square() @ weights.T).expand(-1, self.G.shape[2])
        yield Term(Kind.OWN, self.rows, self.G[..., 0], variance, self.moved()[..., 0])


class Loadings(NamedTuple):
    """A part of the Jacobian by z, the normals common to every `Factor`. The parts are summed
    before they are squared."""

    rows: slice
    J: Tensor  # [examples, outputs, k]


AnyTerm = Term | LayerTerm | Loadings
