"""Going down: Q is the sum of J diag(r) J^T over the sources of noise.

All outputs go down together, under vmap, and each source is added to Q as soon as its gradient is
known. Only a parameter with several uses has to wait for the end.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss.ops.descent import weighted_gram
from widegauss.propagation.graph import Graph, Tap
from widegauss.propagation.layout import ExamplesMixed, Layout, Probe
from widegauss.propagation.operands import Parameter, Weight, total
from widegauss.propagation.uses import ElementwiseUse, Use

DIAGONAL_OUTPUTS = 16  # go down at once, where Q is diagonal and so needs no pairs of them
_CPU_TILE, _GPU_TILE = 2**20, 2**27  # elements of a Jacobian at once; the CPU's stays in cache


class _Reached(NamedTuple):
    """A use of a parameter, with the gradient [outputs, ...] of the tensor that it gave."""

    use: Use
    gradient: Tensor
    layout: Layout


def _tiles(rows: int, size: int, like: Tensor) -> Iterator[slice]:
    step = max(1, (_CPU_TILE if like.is_cpu else _GPU_TILE) // max(size, 1))
    return (slice(first, first + step) for first in range(0, rows, step))


def _jacobian(parameter: Parameter, uses: Sequence[_Reached], part: slice) -> tuple[Tensor, Tensor]:
    """Variances [examples or 1, n] of some of the parameter's elements, and the Jacobian
    [examples, outputs, n] by them. Elements that are left out have no gradient."""
    terms = []
    for use, gradient, layout in uses:
        layout = layout._replace(part=part)
        G = layout.split(gradient)
        terms.append((use, layout, use.jacobian(G, layout).reshape(*G.shape[:2], -1)))
    use, layout, J = terms[0]
    if len(terms) == 1 and use.weight.is_distinct:
        return use.split(use.weight.variance, layout), J
    J = torch.cat([J for _, _, J in terms], 2)
    places = [use.split(use.weight.index, layout).expand(len(J), -1) for use, layout, _ in terms]
    index, variance = torch.cat(places, 1), parameter.variance.reshape(1, -1)
    if index.shape[1] < variance.shape[1]:  # a few rows of an embedding, say
        reached = index.sort().values
        index, variance = torch.searchsorted(reached, index), variance.take(reached)
    summed = J.new_zeros(*J.shape[:2], variance.shape[1])
    return variance, summed.scatter_add_(2, index[:, None].expand_as(J), J)


class _Covariance:
    """Sums Q for the outputs that `start` [outputs, rows, q] picks from M."""

    def __init__(self, graph: Graph, start: Tensor, diagonal: bool) -> None:
        self.graph, self.diagonal = graph, diagonal
        self.outputs, self.rows, _ = start.shape
        self.probe = Probe(start) if self.rows > 1 else None
        self.start = start if self.probe is None else torch.cat([start, self.probe.gradient[None]])
        self.Q = start.new_zeros(self.rows, *[self.outputs] * (1 if diagonal else 2))
        self.waiting: dict[Parameter, list[_Reached]] = defaultdict(list)
        self.finished: set[Parameter] = set()

    def _add(self, size: int, like: Tensor, term: Callable[[slice], tuple[Tensor, Tensor]]) -> None:
        """`term` gives r and J for some examples, each of which takes `size` elements."""
        grams = []
        for part in _tiles(self.rows, size, like):
            variance, J = term(part)
            grams.append(weighted_gram(variance.expand(len(J), -1), J, self.diagonal))
        self.Q = self.Q + torch.cat(grams).to(self.Q)

    def _add_parameter(self, parameter: Parameter, uses: Sequence[_Reached]) -> None:
        size = sum(
            gradient.numel() // self.rows
            + self.outputs * use.jacobian_bytes // gradient.element_size()
            for use, gradient, _ in uses
        )
        self._add(size, parameter.mean, lambda part: _jacobian(parameter, uses, part))
        self.finished.add(parameter)

    def _add_independent(self, variance: Tensor, gradient: Tensor, layout: Layout) -> None:
        variance = variance.to(gradient.dtype).expand(gradient.shape[1:])

        def term(part: slice) -> tuple[Tensor, Tensor]:
            r, G = (layout._replace(part=part).split(t) for t in (variance, gradient))
            return r.reshape(len(r), -1), G.reshape(*G.shape[:2], -1)

        self._add(gradient.numel() // self.rows, gradient, term)

    def add_tap(self, tap: Tap, gradients: Tensor) -> None:
        """`gradients` are those at the tapped tensor, one for each row of `start`."""
        if gradients.numel() == 0:
            return
        gradient, layout = gradients[: self.outputs], Layout(1)
        if self.probe is not None:
            feature_dims = max((use.feature_dims for use in tap.uses), default=0)
            layout = self.probe.layout(gradient, gradients[-1], feature_dims)
        independent = tap.new_variance
        for use in tap.uses:
            parameter, reached = use.weight.parameter, _Reached(use, gradient, layout)
            if self.graph.use_counts[parameter] > 1:
                self.waiting[parameter].append(reached)
            elif (variance := use.independent_variance(gradient.shape[1:], layout)) is None:
                self._add_parameter(parameter, [reached])
            else:
                independent = total(independent, variance)
                self.finished.add(parameter)
        if independent is not None:
            self._add_independent(independent, gradient, layout)

    def finish(self, unseen: dict[Parameter, Tensor]) -> Tensor:
        """Q. `unseen` has the gradients that reached parameters by a way that no rule saw."""
        for parameter, gradient in unseen.items():
            if self.rows > 1:
                raise ExamplesMixed
            if parameter in self.finished:
                raise ValueError(
                    f"{parameter.name} is used both by torch's functions and by compiled code that "
                    "propagate cannot see into: leave it out of weight_std"
                )
            use = ElementwiseUse(Weight(self.graph, parameter.stand_in, parameter, None))
            self.waiting[parameter].append(_Reached(use, gradient, Layout(1)))
        for parameter, uses in self.waiting.items():
            self._add_parameter(parameter, uses)
        return self.Q


class _OutsideVmap(torch.autograd.Function):
    """Under vmap, calls `function` with the whole tensor, its mapped dimension first."""

    @staticmethod
    def forward(tensor: Tensor, function: Callable[[Tensor], None]) -> None:
        """A gradient that is the same for every output does not depend on them, so it is zero."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, tensor: Tensor, function: Callable[[Tensor], None]) -> Any:
        function(tensor.movedim(dims[0], 0))
        return None, None


def _go_down(
    graph: Graph, M: Tensor, parameters: Sequence[Parameter], start: Tensor, diagonal: bool
) -> Tensor:
    inputs = [graph.anchor, *(parameter.stand_in for parameter in parameters)]

    def backward(grad_M: Tensor) -> dict[int, Tensor]:
        options = {"retain_graph": True, "create_graph": graph.differentiable, "allow_unused": True}
        gradients = torch.autograd.grad(M, inputs, grad_M, **options)[1:]
        return {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}

    def together(sums: _Covariance) -> dict[int, Tensor]:
        graph.listener = lambda number, grad: _OutsideVmap.apply(
            grad, lambda gradients: sums.add_tap(graph.taps[number], gradients)
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap then loops
            return torch.func.vmap(backward)(sums.start)

    def in_turn(sums: _Covariance) -> dict[int, Tensor]:
        seen = defaultdict(list)
        graph.listener = lambda number, grad: seen[number].append(grad)
        passes = [backward(grad_M) for grad_M in sums.start]
        for number in list(seen):
            sums.add_tap(graph.taps[number], torch.stack(seen.pop(number)))
        return {i: torch.stack([each[i] for each in passes]) for i in passes[0]}

    try:
        unseen = together(sums := _Covariance(graph, start, diagonal))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # the backward pass of some operation does not run under vmap
        unseen = in_turn(sums := _Covariance(graph, start, diagonal))
    finally:
        graph.listener = None
    return sums.finish({parameters[i]: gradient for i, gradient in unseen.items()})


def covariance(graph: Graph, parameters: Sequence[Parameter], diagonal: bool, M: Tensor) -> Tensor:
    """Q [rows, q, q] or [rows, q] for M [rows, q]. Several rows may raise `ExamplesMixed`."""
    rows, q = M.shape
    if not M.requires_grad or M.numel() == 0:
        return M.new_zeros((rows, q) if diagonal else (rows, q, q))
    outputs = torch.arange(q, device=M.device)
    parts = []
    for chosen in outputs.split(DIAGONAL_OUTPUTS if diagonal else q):
        start = (chosen[:, None, None] == outputs).to(M.dtype).expand(-1, rows, -1)
        parts.append(_go_down(graph, M, parameters, start, diagonal))
    return torch.cat(parts, 1)
