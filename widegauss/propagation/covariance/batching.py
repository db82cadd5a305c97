"""Traces the model on as much of the batch at a time as fits in memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from widegauss.propagation.model.model import Model, Tensors
from widegauss.propagation.trace.graph import Graph, NoClosedForm, TooLarge
from widegauss.propagation.trace.layout import ExamplesMixed
from widegauss.propagation.trace.linearity import Linearity
from widegauss.propagation.trace.parameters import Parameter
from widegauss.propagation.trace.trace import Trace

CPU_BUDGET = 2**29  # bytes, for one part of the batch
_GPU_FRACTION = 1 / 8  # of a GPU's memory, for one part


def _budget(device: torch.device) -> float:
    if device.type == "cuda":
        return _GPU_FRACTION * torch.cuda.get_device_properties(device).total_memory
    return CPU_BUDGET


def slices(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


@dataclass
class Batches:
    """Yields some rows of the batch, and what `compute` gives for their trace, until all are done.

    It tries the whole batch. If that is too large it measures one example, and then takes as many
    as fit. If the examples cannot be told apart it takes them one by one.
    """

    compute: Callable[[Trace], list[Tensor]]  # each tensor has a row for each example
    model: Model
    outputs: int  # how many sums of outputs it takes backward
    at_once: int | None = None  # the fewest that go together, unless all do
    directions: Tensors = field(default_factory=dict)
    may_split: bool = True
    has_tangents: bool = False  # as in `Graph`
    linearity: Linearity | None = None  # as in `Forward`

    def __post_init__(self) -> None:
        model = self.model
        if model.is_random and not model.function.dropout:
            raise NoClosedForm("the model draws random numbers")
        self.budget = _budget(model.tensors[0].device)
        self.may_jump, self.is_direct = False, True  # as in `ClosedForm`, for the parts so far
        self.gradient_bytes: dict[int, int] = {}  # of one backward pass, by each part's first row
        self.parameters = [
            Parameter(name, model.own(name).contiguous(), model.noises[name])
            for name in model.noisy_parameters
        ]

    def joined(self) -> list[Tensor]:
        parts = [results for _, results in self]
        return [*map(torch.cat, zip(*parts, strict=True))] if len(parts) > 1 else parts[0]

    def __iter__(self) -> Iterator[tuple[slice, list[Tensor]]]:
        model, whole = self.model, slice(None)
        title = "propagate: gradients" if model.differentiable else "propagate: closed form"
        with model.progress(title, len(model.plain) * self.outputs) as self.advance:
            try:
                results, _ = self._part(whole, must_finish=model.rows <= 1 or not self.may_split)
            except (TooLarge, ExamplesMixed) as error:
                parts = self._split(one_by_one=isinstance(error, ExamplesMixed))
            else:
                parts = iter([(whole, results)])
            yield from parts

    def _split(self, one_by_one: bool) -> Iterator[tuple[slice, list[Tensor]]]:
        whole, first, stands_alone = slice(None), slice(0, 1), self.model.stands_alone
        if stands_alone(first):
            results, peak = self._part(first, must_finish=True)
            step = 1 if one_by_one else max(1, int(self.budget / max(peak, 1)))
            others = slices(self.model.rows, step, start=1)
            if all(map(stands_alone, others)):
                yield first, results
                del results
                for rows in others:
                    yield from self._together_or_singly(rows)
                return
        yield whole, self._part(whole, must_finish=True)[0]

    def _together_or_singly(self, rows: slice) -> Iterator[tuple[slice, list[Tensor]]]:
        singles = slices(rows.stop, 1, rows.start)
        with suppress(TooLarge, ExamplesMixed):
            yield rows, self._part(rows, must_finish=len(singles) == 1)[0]
            return
        for each in singles if all(map(self.model.stands_alone, singles)) else [rows]:
            yield each, self._part(each, must_finish=True)[0]

    def _part(self, rows: slice, must_finish: bool) -> tuple[list[Tensor], int]:
        """The results for these rows, and about how many bytes they took.

        It raises `TooLarge` or `ExamplesMixed` unless it `must_finish`. Then it ignores the budget,
        and goes backward once for each example if they cannot be told apart.
        """
        model, budget = self.model, math.inf if must_finish else self.budget
        gradients = 1 + (self.outputs if self.at_once is None else self.at_once)  # with the probe
        graph = Graph(model.differentiable, budget, gradients, model.is_linear, self.has_tangents)
        try:
            trace = Trace(
                model, rows, graph, self.parameters, self.directions, self.advance, self.linearity
            )
            self.may_jump |= trace.may_jump
            self.is_direct &= trace.is_direct
            try:
                results = self.compute(trace)
            except ExamplesMixed:
                if not must_finish:
                    raise
                each = [self.compute(example) for example in trace.examples()]
                results = [*map(torch.cat, zip(*each, strict=True))]
        finally:
            graph.sources.clear()  # they refer to the graph, and it to them
        self.gradient_bytes[rows.start or 0] = sum(graph.sizes)
        return results if model.differentiable else [t.detach() for t in results], trace.peak
