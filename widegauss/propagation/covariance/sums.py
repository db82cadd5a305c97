"""From the gradient at each tap to the shares of Q, which a subclass sums.

Each source of noise is added as soon as its gradient is known. Only a parameter with several uses
has to wait for the end.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from widegauss.propagation.covariance.jacobians import ParameterJacobian, Reached
from widegauss.propagation.noise.forms import SHARED
from widegauss.propagation.noise.terms import LayerTerm, Loadings, Share, Term, tile
from widegauss.propagation.trace.graph import Graph, NoClosedForm
from widegauss.propagation.trace.layout import ExamplesMixed, Layout, Probe
from widegauss.propagation.trace.parameters import Elements, Parameter
from widegauss.propagation.trace.uses import ElementwiseUse


class Sums:
    """For the sums of outputs that `start` [outputs, rows, q] weights.

    `changes` has some draws of each noise, stacked, and perhaps none. The taps with the numbers
    `skipped` are left out. `guess` is as in `Probe`.
    """

    together = False  # whether a term must hold all the examples
    has_remainder = True  # whether those terms are wanted

    def __init__(
        self,
        graph: Graph,
        start: Tensor,
        changes: dict[str, Tensor],
        guess: bool,
        skipped: Collection[int] = (),
    ) -> None:
        self.graph, self.changes, self.skipped = graph, changes, skipped
        self.outputs, self.rows, _ = start.shape
        self.probe = Probe(start, guess) if self.rows > 1 else None
        self.start = start if self.probe is None else torch.cat([start, self.probe.gradient[None]])
        self.loadings: Tensor | None = None
        self.waiting: dict[Parameter, list[Reached]] = defaultdict(list)
        self.finished: set[Parameter] = set()
        self.source = (0, 0)  # the tap whose terms are being added, and a number for each noise

    def add(self, term: Term) -> None:
        raise NotImplementedError

    def add_layer(self, layer: LayerTerm) -> None:
        for term in layer.terms():
            self.add(term)

    def results(self) -> list[Tensor]:
        raise NotImplementedError

    def _add_shares(self, shares: Iterable[Share]) -> None:
        for share in shares:
            if isinstance(share, Loadings):
                if self.loadings is None:
                    self.loadings = self.start.new_zeros(self.rows, *share.J.shape[1:])
                self.loadings[share.rows] += share.J.to(self.loadings)
            elif isinstance(share, LayerTerm):
                self.add_layer(share)
            else:
                self.add(share)

    def _add_parameter(self, parameter: Parameter, uses: Sequence[Reached]) -> None:
        changes = self.changes.get(parameter.name)  # a dropout mask has none
        if changes is not None or self.has_remainder:
            jacobian = ParameterJacobian(parameter, uses, self.together)
            self._add_shares(parameter.noise.shares(jacobian, parameter.mean, changes))
        self.finished.add(parameter)

    def _add_independent(
        self, variance: Tensor, changes: Tensor | None, gradient: Tensor, whole: Layout
    ) -> None:
        """Noise in each element of a tapped tensor."""
        variance = variance.to(gradient.dtype).expand(gradient.shape[1:])
        at_once = math.inf if self.together or self.graph.has_tangents else tile(gradient)
        for layout in whole.parts(gradient.numel() // self.rows, at_once):
            r, G = layout.split(variance), layout.split(gradient)
            G = G.reshape(*G.shape[:2], -1)
            own = None
            if changes is not None:
                own = layout.split(changes).reshape(len(G), len(changes), G.shape[2])
            self.add(Term(layout.part, G, r.reshape(len(r), -1), own, False))

    def add_tap(self, number: int, gradients: Tensor) -> None:
        """`gradients` are those at the tapped tensor, one for each row of `start`."""
        tap = self.graph.taps[number]
        changes = None if tap.input_name is None else self.changes[tap.input_name]
        variance = tap.new_variance if changes is not None or self.has_remainder else None
        if number in self.skipped:
            self.finished.update(use.weight.parameter for use in tap.uses)
            return
        if gradients.numel() == 0 or (variance is None and not tap.uses):
            return
        gradient, layout = gradients, Layout(1)
        if self.probe is not None:
            gradient, dims = gradients[:-1], max((u.feature_dims for u in tap.uses), default=0)
            layout = self.probe.layout(gradient, gradients[-1], dims)
        if variance is not None:
            self.source = (number, 0)
            self._add_independent(variance, changes, gradient, layout)
        for place, use in enumerate(tap.uses, 1):
            parameter, reached = use.weight.parameter, Reached(use, gradient, layout)
            self.source = (number, place)
            if self.graph.use_counts[parameter] > 1:
                self.waiting[parameter].append(reached)
            else:
                self._add_parameter(parameter, [reached])

    def finish(self, unseen: dict[Parameter, Tensor]) -> list[Tensor]:
        """`unseen` has the gradients that reached parameters by a way that no rule saw."""
        for parameter, gradient in unseen.items():
            if self.rows > 1:
                raise ExamplesMixed
            if parameter in self.finished:
                raise NoClosedForm(f"compiled code shares {parameter.name} with torch's functions")
            use = ElementwiseUse(Elements(parameter.stand_in, parameter, None))
            self.waiting[parameter].append(Reached(use, gradient.to_dense(), Layout(1)))
        for place, (parameter, uses) in enumerate(self.waiting.items()):
            self.source = (len(self.graph.taps), place)
            self._add_parameter(parameter, uses)
        if self.loadings is not None:
            self.source = (len(self.graph.taps) + 1, 0)
            ones = self.loadings.new_ones(1, self.loadings.shape[2])
            self.add(Term(slice(None), self.loadings, ones, self.changes[SHARED][None], True))
        return self.results()
