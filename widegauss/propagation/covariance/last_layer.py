"""The variances that noise in the last layer gives, with no backward pass for each output.

A source counts as last if each output is a multiple of one of its elements. The variances that the
forward pass found there are then those of the outputs.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.propagation.model.generators import spread_out
from widegauss.propagation.noise.forms import COMMON
from widegauss.propagation.trace.graph import Source
from widegauss.propagation.trace.trace import Trace

# What rounding explains: in one output's tangent, as a multiple of eps, and in the sum of them all.
_TANGENT_ROUNDINGS, _SUM_ERROR = 64, 1e-5


def _selection(trace: Trace, source: Source) -> tuple[Tensor, Tensor] | None:
    """For each output, the element of the source that it reads, and its slope, if it is last.

    The tangents of the two digits of each element's place give those. A random tangent checks them.
    """
    M, size, counts = trace.mean, source.shape.numel(), trace.graph.use_counts
    if source.input_name is not None or size < M.numel():
        return None
    if not all(counts[use.weight.parameter] == 1 and use.has_exact_variance for use in source.uses):
        return None
    seed = spread_out(M.shape, M).requires_grad_()
    (gradient,) = trace.gradients(seed, [source.edge], create_graph=True)
    if gradient is None or gradient.device != M.device:
        return None

    def tangent(values: Tensor, create_graph: bool = False) -> Tensor:
        values = values.to(gradient).view(source.shape)
        options = {"retain_graph": True, "create_graph": create_graph}
        return torch.autograd.grad(gradient, seed, values, **options)[0]

    slope = tangent(M.new_ones(size), trace.graph.differentiable)
    places, base = torch.arange(size, device=M.device), math.isqrt(size) + 1
    high, low = (
        (tangent(digit) / slope.detach()).nan_to_num(0, 0, 0).round().long()
        for digit in (places // base, places % base)
    )
    index = (high * base + low).clamp(0, size - 1)
    values = spread_out((size,), M, stream=1)
    found, limits = tangent(values), torch.finfo(M.dtype)
    with torch.no_grad():
        allowed = _TANGENT_ROUNDINGS * limits.eps * found.abs() + limits.tiny
        fits = (found - slope * values[index]).abs() <= allowed
        # A backward pass that autograd cannot differentiate is missing from the tangents.
        by_gradient, by_tangent = (gradient.reshape(-1) * values).sum(), seed * found
        is_whole = (by_gradient - by_tangent.sum()).abs() <= _SUM_ERROR * by_tangent.abs().sum()
    return (index, slope) if fits.all() & is_whole else None


class LastSource:
    """What one source adds to each output's variance. Each reads `slope` times its `index`."""

    def __init__(self, trace: Trace, number: int, index: Tensor, slope: Tensor) -> None:
        self.trace, self.source = trace, trace.graph.sources[number]
        self.number, self.index, self.slope = number, index, slope
        uses, zero = self.source.uses, torch.zeros_like(slope)
        self.weight_uses = [use for use in uses if not use.weight.parameter.is_mask]
        linear = [use.variance for use in self.weight_uses]
        remainder = [] if self.source.new_variance is None else [self.source.new_variance]
        remainder += [use.variance for use in uses if use.weight.parameter.is_mask]
        self.linear = slope.square() * sum(map(self._at_outputs, linear), zero)
        self.remainder = slope.square() * sum(map(self._at_outputs, remainder), zero)
        # Whether it adds nothing off the diagonal.
        self.is_independent = self._differ(index) and all(
            use.weight.parameter.noise.is_independent
            and use.weight.is_distinct
            and self._differ(self._at_outputs(use.groups()))
            for use in uses
        )

    def _at_outputs(self, values: Tensor) -> Tensor:
        return values.expand(self.source.shape).reshape(-1)[self.index]

    def _differ(self, numbers: Tensor) -> bool:
        """Whether no row holds a number twice, among the outputs that have a slope."""
        numbers = numbers.masked_fill(self.slope == 0, -1).sort(1).values
        return bool(((numbers.diff(dim=1) > 0) | (numbers[:, 1:] < 0)).all())

    @torch.no_grad()
    def responses(self) -> Tensor:
        """[B, q, draws]"""
        directions = self.trace.directions
        total = self.slope.new_zeros(*self.slope.shape, self.trace.draws)
        for use in self.weight_uses if directions else ():
            parameter = use.weight.parameter
            draws = zip(directions[parameter.name], directions[COMMON], strict=True)
            deltas = torch.stack([parameter.noise.delta(*draw, parameter.mean) for draw in draws])
            total += torch.stack([*map(self._at_outputs, use.response(deltas))], 2)
        return self.slope[..., None] * total


def last_sources(trace: Trace) -> list[LastSource]:
    """From the very last backwards, for as long as they count as last."""
    graph, M, found = trace.graph, trace.mean, []
    if not trace.has_noise:
        return []
    try:
        with graph.listening(lambda *_: None):  # this holds the variances fixed
            for number, source in reversed(list(enumerate(graph.sources))):
                if (selection := _selection(trace, source)) is None:
                    break
                found.append((number, *selection))
            if found and trace.parameters:
                stand_ins = [parameter.stand_in for parameter in trace.parameters]
                unseen = trace.gradients(torch.ones_like(M), stand_ins, create_graph=False)
                if any(gradient is not None for gradient in unseen):
                    return []
    except RuntimeError:  # some operation has no second derivative, which only this needs
        return []
    return [LastSource(trace, *each) for each in found]


class LastLayer(NamedTuple):
    """Last sources that are all the noise, or that draws can leave out by fixing some weights."""

    sources: int = 0
    names: frozenset[str] = frozenset()  # of those weights
    is_all: bool = False
    is_independent: bool = True


def last_layer(trace: Trace, most: float = math.inf) -> tuple[LastLayer, Tensor]:
    """With at `most` so many sources, and its variances."""
    found, variance = last_sources(trace) if most else [], torch.zeros_like(trace.mean)
    layer = LastLayer(is_all=0 < len(found) == len(trace.graph.sources))
    for each in found:
        can_be_fixed = 0 < len(each.weight_uses) == len(each.source.uses)
        if layer.sources == most or not (layer.is_all or can_be_fixed):
            break
        variance = variance + each.linear + each.remainder
        names = layer.names | {use.weight.parameter.name for use in each.source.uses}
        is_independent = layer.is_independent and each.is_independent
        layer = LastLayer(layer.sources + 1, names, layer.is_all, is_independent)
    return layer, variance
