"""The closed form as a covariance. Each method traces the model anew, in parts of the batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widegauss.propagation.covariance import gram, head, joint, tangents
from widegauss.propagation.covariance.base import ClosedForm, Covariance, Drawing
from widegauss.propagation.covariance.batching import Batches, slices
from widegauss.propagation.covariance.gradients import Chunks, computed, with_gradients
from widegauss.propagation.covariance.last_layer import LastLayer, last_layer
from widegauss.propagation.model.model import Model
from widegauss.propagation.trace.linearity import Linearity
from widegauss.propagation.trace.trace import Trace

# Columns for one trace. With a graph, autograd keeps the gradients of them all.
_COLUMNS, _COLUMNS_WITH_A_GRAPH = 64, 8


@dataclass(frozen=True)
class Sketch(ClosedForm):
    """The outputs' mean, and the variances of a few mixtures of them."""

    last_layer: LastLayer  # empty, if it would have to share a factor with other noise
    last_variance: Tensor  # [B, q]: what that layer's noise gives
    gradient_bytes: int  # of one backward pass


class Traced(Covariance[ClosedForm]):
    """Any method may raise `NoClosedForm`."""

    def blocks(self) -> ClosedForm:
        return self._of_each_example(diagonal=False)

    def diagonal(self) -> ClosedForm:
        at_once = min(self.model.plain.shape[1], gram.DIAGONAL_OUTPUTS)
        return self._of_each_example(diagonal=True, at_once=at_once)

    def joint(self) -> ClosedForm:
        return self._entries(joint.entries, may_split=False)

    def _of_each_example(self, diagonal: bool, **options: Any) -> ClosedForm:
        model, compute = self.model, partial(gram.entries, diagonal=diagonal)
        if self.directions or not model.layer_inputs:
            return self._entries(compute, **options)
        Q = head.covariance(model, diagonal)
        again = partial(_moments, compute, options)
        moments = with_gradients(model, again, [model.plain, Q, torch.zeros_like(Q)])
        return replace(ClosedForm.of_variances(*moments), may_jump=False)

    def _entries(self, compute: Callable[[Trace], list[Tensor]], **options: Any) -> ClosedForm:
        batches = self._checked(compute, self.model.plain.shape[1], **options)
        *moments, responses = batches.joined()
        again = partial(_moments, compute, options)
        mean, linear, remainder = with_gradients(self.model, again, moments)
        return ClosedForm(mean, linear, remainder, responses, *self._findings(batches))

    def sketch(self, weights: Tensor, needs_factor: bool) -> Sketch:
        """For the mixtures `outputs @ weights`. Only a check reads their variances, so with no
        `directions` those are left at zero."""
        valid, count = self.model.plain.isfinite(), weights.shape[1]
        layers = set()

        def compute(trace: Trace) -> list[Tensor]:
            layer, variance = last_layer(trace)
            layers.add(layer)
            if not self.directions:
                return [trace.mean, variance, *gram.zeros(trace, count, diagonal=True)]
            trace.reserve(count)
            start = weights.T[:, None] * valid[trace.rows]
            return [trace.mean, variance, *gram.Gram(trace, start, diagonal=True).compute()]

        batches = self._checked(compute, count)
        mean, variance, linear, remainder, responses = batches.joined()
        layer, *others = layers  # the parts of the batch may not agree
        shares_a_factor = needs_factor and not (layer.is_independent or layer.is_all)
        if others or shares_a_factor:
            layer, variance = LastLayer(), torch.zeros_like(variance)
        again = partial(Batches, partial(_mean_and_variance, layer), outputs=1, at_once=0)
        mean, variance = with_gradients(self.model, again, [mean, variance])
        closed = mean, linear, remainder, responses, *self._findings(batches)
        return Sketch(*closed, layer, variance, sum(batches.gradient_bytes.values()))

    def _checked(
        self, compute: Callable[[Trace], list[Tensor]], outputs: int, **options: Any
    ) -> Batches:
        """The batches that also find what a check needs."""
        model, directions = self.model, self.directions
        linearity = Linearity(model.plain.shape[1]) if directions and not model.is_linear else None
        return Batches(
            compute, model, outputs, directions=directions, linearity=linearity, **options
        )

    def _findings(self, batches: Batches) -> tuple[bool, bool]:
        """`may_jump` and `is_direct`."""
        linearity = batches.linearity
        if linearity is None or batches.may_jump:
            return batches.may_jump, batches.is_direct
        if linearity.is_blind and not linearity.is_far:
            linearity.fills_variances = True
            Batches(lambda trace: [trace.mean], self.model, 1, 0, linearity=linearity).joined()
        return linearity.is_far, batches.is_direct

    def matmul(self, V: Tensor, with_remainder: bool = True) -> Tensor:
        """Q, or its linear part, times `V` [B, q, columns]."""

        def chunks(model: Model, V: Tensor) -> Chunks:
            count = V.shape[2]
            for places in slices(count, _COLUMNS_WITH_A_GRAPH if model.differentiable else count):
                compute = partial(tangents.products, V[..., places], with_remainder)
                for rows, product in _with_tangents(compute, model, V[..., places].shape[2]):
                    yield (rows, slice(None), places), product

        return computed(self.model, chunks, V, V)

    def _drawing(self) -> Drawing:
        return _samples


def _samples(model: Model, numbers: range, mean: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    quiet = model.replace(shows_progress=False)
    for places in slices(len(numbers), _COLUMNS_WITH_A_GRAPH if model.differentiable else _COLUMNS):
        compute = partial(tangents.samples, model.seed, numbers[places])
        for rows, (samples,) in _with_tangents(compute, quiet, len(numbers[places])):
            yield rows, places, samples


def _moments(
    compute: Callable[[Trace], list[Tensor]], options: dict[str, Any], model: Model
) -> Chunks:
    # Unlike a loop, this keeps no part's graph while the next is made.
    return map(_without_responses, Batches(compute, model, model.plain.shape[1], **options))


def _without_responses(part: tuple[slice, list[Tensor]]) -> tuple[slice, list[Tensor]]:
    rows, (*moments, _) = part
    return rows, moments


def _mean_and_variance(layer: LastLayer, trace: Trace) -> list[Tensor]:
    return [trace.mean, last_layer(trace, most=layer.sources)[1]]


def _with_tangents(compute: Callable[[Trace], list[Tensor]], model: Model, columns: int) -> Batches:
    return Batches(compute, model, columns, at_once=tangents.FEWEST_COLUMNS, has_tangents=True)
