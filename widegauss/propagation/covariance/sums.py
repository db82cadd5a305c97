"""From the gradient at each source of noise to the terms of Q, which a subclass sums.

Each source is added as soon as its gradient is known. Only a parameter with several uses has to
wait for the end.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from widegauss.propagation.covariance.jacobians import ParameterJacobian, Reached
from widegauss.propagation.noise.forms import COMMON
from widegauss.propagation.noise.terms import Kind, LayerTerm, Loadings, Term, tile
from widegauss.propagation.trace.graph import NoClosedForm, Source
from widegauss.propagation.trace.layout import ExamplesMixed, Layout, Probe
from widegauss.propagation.trace.parameters import Elements, Parameter
from widegauss.propagation.trace.trace import Trace
from widegauss.propagation.trace.uses import ElementwiseUse


def _reads_are_slow(tensor: Tensor) -> bool:
    return not tensor.is_cpu


class Sums(ABC):
    """For the sums of outputs that `start` [outputs, rows, q] weights. The sources with the numbers
    `skipped` are left out."""

    together = False  # whether a term must hold all the examples
    with_remainder = True  # whether those terms are wanted

    def __init__(self, trace: Trace, start: Tensor, skipped: Collection[int] = ()) -> None:
        self.trace, self.graph, self.start, self.skipped = trace, trace.graph, start, skipped
        self.outputs, self.rows, _ = start.shape

    @abstractmethod
    def clear(self) -> None:
        """Sets the sums to zero."""

    @abstractmethod
    def add(self, term: Term) -> None: ...

    def add_layer(self, layer: LayerTerm) -> None:
        for term in layer.terms():
            self.add(term)

    @abstractmethod
    def results(self) -> list[Tensor]: ...

    def compute(self) -> list[Tensor]:
        """The `results` of a backward pass. With several rows, it may raise `ExamplesMixed`."""
        unseen = self._backward(guess=_reads_are_slow(self.start))
        if self.probe is not None and not self.probe.guessed_right():
            unseen = self._backward(guess=False)
        self._finish(unseen)
        return self.results()

    def _backward(self, guess: bool) -> dict[Parameter, Tensor]:
        if self.trace.can_vmap:
            with suppress(NoClosedForm):
                return self._backward_once(guess)
            self.trace.can_vmap = False  # the backward pass of some operation does not run under it
        return self._backward_once(guess)

    def _backward_once(self, guess: bool) -> dict[Parameter, Tensor]:
        """Starts afresh. `guess` is as in `Probe`, and the result as in `Trace.backward`."""
        self.clear()
        self.loadings: Tensor | None = None
        self.waiting: dict[Parameter, list[Reached]] = defaultdict(list)
        self.finished: set[Parameter] = set()
        self.noise_key = (0, 0)  # names the noise whose terms are being added, in any part's trace
        start = self.start
        self.probe = Probe(start, guess) if self.rows > 1 else None
        if self.probe is not None:
            start = torch.cat([start, self.probe.gradient[None]])
        return self.trace.backward(start, self._add_source)

    def _add_source(self, number: int, gradients: Tensor) -> None:
        """`gradients` has one for each row of `start`, and then the probe's."""
        source = self.graph.sources[number]
        self.trace.advance(self.rows * self.outputs / len(self.graph.sources))
        if number in self.skipped:
            self.finished.update(use.weight.parameter for use in source.uses)
            return
        is_wanted = source.input_name is not None or self.with_remainder
        variance = source.new_variance if is_wanted else None
        if gradients.numel() == 0 or (variance is None and not source.uses):
            return
        gradient, layout = gradients, Layout(1)
        if self.probe is not None:
            gradient, dims = gradients[:-1], max((u.feature_dims for u in source.uses), default=0)
            layout = self.probe.layout(gradient, gradients[-1], dims)
        if variance is not None:
            self.noise_key = (number, 0)
            self._add_independent(source, variance, gradient, layout)
        for place, use in enumerate(source.uses, 1):
            parameter, reached = use.weight.parameter, Reached(use, gradient, layout)
            self.noise_key = (number, place)
            if self.graph.use_counts[parameter] > 1:
                self.waiting[parameter].append(reached)
            else:
                self._add_parameter(parameter, [reached])

    def _add_independent(
        self, source: Source, variance: Tensor, gradient: Tensor, whole: Layout
    ) -> None:
        """Noise in each element of a source."""
        kind = Kind.REMAINDER if source.input_name is None else Kind.OWN
        directions = self.trace.directions_of(source.input_name, gradient, source.shape)
        variance = variance.to(gradient.dtype).expand(source.shape)
        at_once = math.inf if self.together or self.graph.has_tangents else tile(gradient)
        for layout in whole.parts(gradient.numel() // self.rows, at_once):
            r, G = layout.split(variance), layout.split(gradient)
            G = G.reshape(*G.shape[:2], -1)
            own = layout.split(directions).reshape(len(G), len(directions), G.shape[2])
            self.add(Term(kind, layout.part, G, r.reshape(len(r), -1), own))

    def _add_parameter(self, parameter: Parameter, uses: Sequence[Reached]) -> None:
        self.finished.add(parameter)
        if parameter.is_mask and not self.with_remainder:
            return
        noise, mean = parameter.noise, parameter.mean
        directions = self.trace.directions_of(parameter.name, mean, noise.coordinates(mean))
        for term in noise.terms(
            ParameterJacobian(parameter, uses, self.together), mean, directions
        ):
            if isinstance(term, Loadings):
                if self.loadings is None:
                    self.loadings = self.start.new_zeros(self.rows, *term.J.shape[1:])
                self.loadings[term.rows] += term.J.to(self.loadings)
            elif isinstance(term, LayerTerm):
                self.add_layer(term)
            else:
                self.add(term)

    def _finish(self, unseen: dict[Parameter, Tensor]) -> None:
        for parameter, gradient in unseen.items():
            if self.rows > 1:
                raise ExamplesMixed
            if parameter in self.finished:
                raise NoClosedForm(f"compiled code shares {parameter.name} with torch's functions")
            use = ElementwiseUse(Elements(parameter.stand_in, parameter, None))
            self.waiting[parameter].append(Reached(use, gradient.to_dense(), Layout(1)))
        for place, (parameter, uses) in enumerate(self.waiting.items()):
            self.noise_key = (len(self.graph.sources), place)
            self._add_parameter(parameter, uses)
        if (J := self.loadings) is not None:
            self.noise_key = (len(self.graph.sources) + 1, 0)
            directions = self.trace.directions_of(COMMON, J, J.shape[2:])
            self.add(Term(Kind.SHARED, slice(None), J, J.new_ones(1, J.shape[2]), directions[None]))
