"""Products of Q with a few columns, and samples of N(0, Q), at a cost that is the same for any q.

Each is the sum of J^T t over the sources of noise, for some tangent t at each. Since a backward
pass is linear in its start, differentiating it carries all those tangents to the outputs at once.
"""

import torch
from torch import Tensor

from widegauss.propagation.covariance.batching import slices
from widegauss.propagation.covariance.sums import Sums
from widegauss.propagation.model.generators import normals, spread_out
from widegauss.propagation.model.model import tolerance
from widegauss.propagation.noise.terms import LayerTerm, Term, as_lines, tile
from widegauss.propagation.trace.graph import NoClosedForm
from widegauss.propagation.trace.trace import Trace

FEWEST_COLUMNS, _MOST_COLUMNS = 4, 32  # go backward at once
_COLUMN_BYTES = 2**26  # of gradients, for all of those
_SEED_STEP = 0x9E3779B97F4A7C15  # between sources, so that nearby seeds share no normals
_TOLERANCES = 10  # for two sums of one variance, each of which is rounded in several passes


class _Tangents(Sums):
    """Its result is [rows, q, columns]. The graph must be one that `has_tangents`."""

    def __init__(self, trace: Trace, start: Tensor) -> None:
        self.seeds = start.view_as(start) if start.requires_grad else start.detach()
        super().__init__(trace, self.seeds.requires_grad_())

    def clear(self) -> None:
        self.tangents: list[tuple[Tensor, Tensor]] = []  # a Jacobian, and its tangent

    def results(self) -> list[Tensor]:
        pairs, moved = [(J, t.expand_as(J)) for J, t in self.tangents if J.requires_grad], None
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
        self.tangents.append((term.J, self._value(term.J) * term.variance[:, None]))

    def add_layer(self, layer: LayerTerm) -> None:
        G, inputs = self._value(layer.G), layer.inputs
        (rows, columns, units, positions), features = G.shape, inputs.shape[2]
        if positions == 1:
            super().add_layer(layer)
            return
        lines = columns * units
        if layer.units_are_alike and positions * (features + lines) < 2 * lines * features:
            between_positions = (inputs * layer.variance[0]) @ inputs.mT
            self.tangents.append((layer.G, (as_lines(G) @ between_positions).view(G.shape)))
            return
        step, parts = layer.units_at_once(tile(G)), []
        for some, variance in zip(G.split(step, 2), layer.variance.split(step), strict=True):
            J = (as_lines(some) @ inputs).view(rows, columns, -1, features).mul_(variance)
            parts.append((J.flatten(1, 2) @ inputs.mT).view(some.shape))
        self.tangents.append((layer.G, torch.cat(parts, 2) if len(parts) > 1 else parts[0]))

    def results(self) -> list[Tensor]:
        (product,) = super().results()
        with torch.no_grad():  # the first column's variance, at the sources and at the outputs
            at_sources = sum((J[:, 0] * t[:, 0]).nansum().to(product) for J, t in self.tangents)
            at_outputs = self.seeds[0] * product[..., 0]
            allowed = _TOLERANCES * tolerance(product) * at_outputs.abs().sum()
            if (at_outputs.sum() - at_sources).abs() > allowed:
                raise NoClosedForm("a part of its backward pass has no derivative")
        return [product]


class _LinearProducts(_Products):
    with_remainder = False


class _Samples(_Tangents):
    """J times normals, for the draws with these `numbers`.

    The examples share the normals, so that no cut of the batch shows.
    """

    def __init__(self, trace: Trace, seed: int, numbers: range) -> None:
        start = spread_out((len(numbers), *trace.mean.shape), trace.mean)  # for the probe
        super().__init__(trace, start)
        self.seed, self.numbers = seed, numbers

    def _drawn(self, variance: Tensor) -> Tensor:
        """[examples or 1, samples, ...], for a `variance` [examples or 1, ...]."""
        std = variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt()
        source, use = self.noise_key  # real draws have the seed itself
        seed = (self.seed + _SEED_STEP * (source + 1)) % 2**64
        return std[:, None] * normals(seed, use, self.numbers, std.shape[1:], std)

    def add(self, term: Term) -> None:
        self.tangents.append((term.J, self._drawn(term.variance).to(term.J)))

    def add_layer(self, layer: LayerTerm) -> None:
        if layer.inputs.shape[1] == 1:
            super().add_layer(layer)
        else:
            directions = self._drawn(layer.variance[None])[0]
            self.tangents.append((layer.G, layer._replace(directions=directions).moved()))


def _columns(trace: Trace, count: int) -> list[slice]:
    fitting = _COLUMN_BYTES // max(sum(trace.graph.sizes), 1)
    step = min(max(fitting, FEWEST_COLUMNS), _MOST_COLUMNS, count)
    trace.reserve(step)
    return slices(count, step)


def products(V: Tensor, with_remainder: bool, trace: Trace) -> list[Tensor]:
    """Q, or its linear part, times `V` [B, q, columns]."""
    kind = _Products if with_remainder else _LinearProducts
    start = V[trace.rows].permute(2, 0, 1).contiguous()
    parts = [kind(trace, start[some]).compute()[0] for some in _columns(trace, len(start))]
    return [torch.cat(parts, 2)]


def samples(seed: int, numbers: range, trace: Trace) -> list[Tensor]:
    """[rows, q, len(numbers)], each with the closed form's covariance."""
    columns = _columns(trace, len(numbers))
    return [torch.cat([_Samples(trace, seed, numbers[some]).compute()[0] for some in columns], 2)]
