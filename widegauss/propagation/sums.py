"""Q as the sum of J diag(r) J^T over the sources of noise.

Each source is added as soon as its gradient is known. Only a parameter with several uses has to
wait for the end.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.ops.descent import weighted_gram
from widegauss.propagation.graph import Graph, NoClosedForm, Tap
from widegauss.propagation.layout import ExamplesMixed, Layout, Probe
from widegauss.propagation.operands import total
from widegauss.propagation.parameters import Elements, Parameter
from widegauss.propagation.uses import ElementwiseUse, Use

_CPU_TILE, _GPU_TILE = 2**20, 2**27  # elements of a Jacobian at once; the CPU's stays in cache


class _Reached(NamedTuple):
    """A use of a parameter, with the gradient [outputs, ...] of the tensor that it gave."""

    use: Use
    gradient: Tensor
    layout: Layout


class _Term(NamedTuple):
    """n independent noises, for some examples."""

    variance: Tensor  # [examples or 1, n]
    J: Tensor  # [examples, outputs, n]
    changes: Tensor | None  # [examples or 1, draws, n], or None for a part of the remainder


def _tile(like: Tensor) -> int:
    return _CPU_TILE if like.is_cpu else _GPU_TILE


def _terms(parameter: Parameter, uses: Sequence[_Reached], part: slice) -> Iterator[_Term]:
    """The parameter's elements that have a gradient."""
    uses = [each._replace(layout=each.layout._replace(part=part)) for each in uses]
    use, gradient, layout = uses[0]
    if len(uses) == 1 and use.weight.is_distinct:
        variance, changes = use.split(use.weight.variance, layout), use.weight.changes
        changes = None if changes is None else use.split_draws(changes, layout)
        for places, J in use.blocks(layout.split(gradient), layout, _tile(gradient)):
            yield _Term(variance[:, places], J, None if changes is None else changes[..., places])
        return
    J = torch.cat([use.flat_jacobian(layout.split(G), layout) for use, G, layout in uses], 2)
    indices = [use.split(use.weight.index, layout).expand(len(J), -1) for use, _, layout in uses]
    index, variance = torch.cat(indices, 1), parameter.variance.reshape(1, -1)
    changes = parameter.changes
    changes = None if changes is None else changes.reshape(1, len(changes), variance.shape[1])
    if index.shape[1] < variance.shape[1]:  # a few rows of an embedding, say
        reached = index.sort().values
        index, variance = torch.searchsorted(reached, index), variance.take(reached)
        changes = None if changes is None else changes[0][:, reached].transpose(0, 1)
    summed = J.new_zeros(*J.shape[:2], variance.shape[1])
    yield _Term(variance, summed.scatter_add_(2, index[:, None].expand_as(J), J), changes)


class Sums:
    """The last three fields of a `ClosedForm`, for the outputs that `start` [outputs, rows, q]
    picks from M. `guess` is as in `Probe`."""

    def __init__(
        self, graph: Graph, start: Tensor, diagonal: bool, draws: int, guess: bool
    ) -> None:
        self.graph, self.diagonal = graph, diagonal
        self.outputs, self.rows, _ = start.shape
        self.probe = Probe(start, guess) if self.rows > 1 else None
        self.start = start if self.probe is None else torch.cat([start, self.probe.gradient[None]])
        shape = (self.rows, *[self.outputs] * (1 if diagonal else 2))
        self.linear, self.remainder = start.new_zeros(shape), start.new_zeros(shape)
        self.responses = start.new_zeros(self.rows, self.outputs, draws)
        self.waiting: dict[Parameter, list[_Reached]] = defaultdict(list)
        self.finished: set[Parameter] = set()

    def _parts(self, size: int, like: Tensor) -> Iterator[slice]:
        """Of the examples, each of which takes `size` elements."""
        step = max(1, _tile(like) // max(size, 1))
        return (slice(first, first + step) for first in range(0, self.rows, step))

    def _add(self, part: slice, terms: Iterable[_Term]) -> None:
        for variance, J, changes in terms:
            gram = weighted_gram(variance.expand(len(J), -1), J, self.diagonal)
            (self.remainder if changes is None else self.linear)[part] += gram.to(self.linear)
            if changes is not None and self.responses.numel():
                changes = changes.detach().to(J).mT
                response = J.detach() @ (changes[0] if len(changes) == 1 else changes)
                self.responses[part] += response.to(self.responses)

    def _add_parameter(self, parameter: Parameter, uses: Sequence[_Reached]) -> None:
        size = sum(
            gradient.numel() // self.rows
            + self.outputs * use.jacobian_bytes // gradient.element_size()
            for use, gradient, _ in uses
        )
        for part in self._parts(size, parameter.mean):
            self._add(part, _terms(parameter, uses, part))
        self.finished.add(parameter)

    def _add_independent(
        self, variance: Tensor, changes: Tensor | None, gradient: Tensor, layout: Layout
    ) -> None:
        """Noise in each element of a tapped tensor, which the draws change by `changes`."""
        variance = variance.to(gradient.dtype).expand(gradient.shape[1:])
        for part in self._parts(gradient.numel() // self.rows, gradient):
            split = layout._replace(part=part).split
            r, G = split(variance), split(gradient)
            G = G.reshape(*G.shape[:2], -1)
            own = (
                None
                if changes is None
                else split(changes).reshape(len(G), len(changes), G.shape[2])
            )
            self._add(part, [_Term(r.reshape(len(r), -1), G, own)])

    def add_tap(self, tap: Tap, gradients: Tensor) -> None:
        """`gradients` are those at the tapped tensor, one for each row of `start`."""
        if gradients.numel() == 0:
            return
        gradient, layout = gradients[: self.outputs], Layout(1)
        if self.probe is not None:
            feature_dims = max((use.feature_dims for use in tap.uses), default=0)
            layout = self.probe.layout(gradient, gradients[-1], feature_dims)
        shape = gradient.shape[1:]
        new, linear, changes = tap.new_variance, None, tap.changes
        if changes is not None:  # an input
            new, linear = None, new
        for use in tap.uses:
            parameter, reached = use.weight.parameter, _Reached(use, gradient, layout)
            if self.graph.use_counts[parameter] > 1:
                self.waiting[parameter].append(reached)
            elif (variance := use.independent_variance(shape, layout)) is None:
                self._add_parameter(parameter, [reached])
            else:
                self.finished.add(parameter)
                if (own := use.weight.changes) is None:
                    new = total(new, variance)
                else:
                    linear, changes = total(linear, variance), total(changes, use.moved(own, shape))
        if new is not None:
            self._add_independent(new, None, gradient, layout)
        if linear is not None:
            self._add_independent(linear, changes, gradient, layout)

    def finish(self, unseen: dict[Parameter, Tensor]) -> list[Tensor]:
        """`unseen` has the gradients that reached parameters by a way that no rule saw."""
        for parameter, gradient in unseen.items():
            if self.rows > 1:
                raise ExamplesMixed
            if parameter in self.finished:
                raise NoClosedForm(f"compiled code shares {parameter.name} with torch's functions")
            use = ElementwiseUse(Elements(parameter.stand_in, parameter, None))
            self.waiting[parameter].append(_Reached(use, gradient.to_dense(), Layout(1)))
        for parameter, uses in self.waiting.items():
            self._add_parameter(parameter, uses)
        return [self.linear, self.remainder, self.responses]
