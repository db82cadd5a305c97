"""Each example's Jacobian by a noisy parameter, from the gradients at its uses."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.propagation.noise.terms import Kind, LayerTerm, Term, tile
from widegauss.propagation.trace.layout import Layout
from widegauss.propagation.trace.parameters import Parameter
from widegauss.propagation.trace.uses import Use


class Reached(NamedTuple):
    """A use of a parameter, with the gradient [outputs, ...] of the tensor that it gave."""

    use: Use
    gradient: Tensor
    layout: Layout


class ParameterJacobian:
    """It comes for a few examples at a time, unless they must be `together`."""

    def __init__(self, parameter: Parameter, uses: Sequence[Reached], together: bool) -> None:
        self.parameter, self.uses, self.together = parameter, uses, together
        self.use, self.gradient, self.layout = uses[0]
        self.is_single = len(uses) == 1 and self.use.weight.is_distinct
        shape = self.layout._replace(part=slice(1)).split(self.gradient.detach()[:1]).shape[2:]
        self.has_factors = self.is_single and self.use.has_factors(shape)

    @property
    def is_product(self) -> bool:
        """Whether `products` serves, for the parameter as a matrix."""
        return self.has_factors and self.use.weight.selection is None

    def _parts(self, elements: int) -> Iterator[Layout]:
        """For a Jacobian of so many `elements` for each example and output."""
        size = sum(each.gradient.numel() for each in self.uses) // self.layout.rows
        at_once = math.inf if self.together else tile(self.gradient)
        return self.layout.parts(size + len(self.gradient) * elements, at_once)

    @property
    def _elements(self) -> int:
        return sum(use.jacobian_bytes // G.element_size() for use, G, _ in self.uses)

    def products(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some examples, and the two `Use.factors` of their Jacobian."""
        has_many_positions = self.use.has_many_positions(self.layout.rows)
        for layout in self._parts(self._elements if has_many_positions else 0):
            yield layout.part, *self.use.factors(layout.split(self.gradient), layout)

    def _by_index(self, part: slice) -> tuple[Tensor, Tensor]:
        """The Jacobians by all the uses, side by side, and the element that each column is for."""
        Js, indices = [], []
        for use, gradient, layout in self.uses:
            layout = layout._replace(part=part)
            Js.append(use.jacobian(layout.split(gradient), layout))
            indices.append(use.split(use.weight.index[None], layout)[:, 0].expand(len(Js[0]), -1))
        return torch.cat(Js, 2), torch.cat(indices, 1)

    def whole(self) -> Iterator[tuple[slice, Tensor]]:
        """Some examples, and their Jacobian [examples, outputs, the parameter's elements]."""
        size = self.parameter.mean.numel()
        for layout in self._parts(self._elements + size):
            yield layout.part, _summed(*self._by_index(layout.part), size)

    def terms(self, variance: Tensor, directions: Tensor) -> Iterator[Term | LayerTerm]:
        """For independent noise in the elements that have a gradient. `variance` has the
        parameter's shape, and so has each of the `directions`."""
        if not self.is_single:
            for layout in self._parts(self._elements):
                yield self._of_many_uses(layout.part, variance, directions)
            return
        use, variance = self.use, self.use.weight.select(variance)
        directions = use.weight.select(directions)
        if self.has_factors:
            for rows, G, inputs in self.products():
                yield LayerTerm(rows, G, inputs, variance.flatten(1), directions.flatten(2))
            return
        for layout in self._parts(self._elements):
            J = use.jacobian(layout.split(self.gradient), layout)
            own = use.split(variance[None], layout)[:, 0]
            kind = self._kind(is_shared=len(own) == 1)
            yield Term(kind, layout.part, J, own, use.split(directions, layout))

    def _of_many_uses(self, part: slice, variance: Tensor, directions: Tensor) -> Term:
        (J, index), size = self._by_index(part), variance.numel()
        variance = variance.reshape(1, size)
        directions = directions.reshape(1, len(directions), size)
        if index.shape[1] < size:  # a few rows of an embedding, say
            reached = index.unique() if self.together else index.sort().values
            index, reached = torch.searchsorted(reached, index), reached.view(-1, reached.size(-1))
            variance = variance[0][reached]
            directions = directions[0][:, reached].transpose(0, 1)
        J = _summed(J, index, variance.shape[1])
        return Term(self._kind(is_shared=True), part, J, variance, directions)

    def _kind(self, is_shared: bool) -> Kind:
        if self.parameter.is_mask:
            return Kind.REMAINDER
        return Kind.SHARED if is_shared else Kind.OWN


def _summed(J: Tensor, index: Tensor, size: int) -> Tensor:
    return J.new_zeros(*J.shape[:2], size).scatter_add_(2, index[:, None].expand_as(J), J)
