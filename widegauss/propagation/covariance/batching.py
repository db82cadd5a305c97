"""The closed form: the model, up and down, for as much of the batch as fits in memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.propagation.model.draws import plain_outputs
from widegauss.propagation.model.model import Problem, flat
from widegauss.propagation.model.modes import OwnGenerators
from widegauss.propagation.trace.backward import Descent
from widegauss.propagation.trace.forward import Forward
from widegauss.propagation.trace.graph import Graph, NoClosedForm, TooLarge
from widegauss.propagation.trace.layout import ExamplesMixed, agree
from widegauss.propagation.trace.parameters import Parameter

CPU_BUDGET = 2**29  # bytes, for one part of the batch
_GPU_SHARE = 8  # a GPU gives one part in this many of its memory


class ClosedForm(NamedTuple):
    """Q is `linear + remainder`. Each field has a row for each example."""

    M: Tensor
    linear: Tensor  # J Σ J^T, over the weights and the input
    remainder: Tensor  # what activations, products and dropout add
    responses: Tensor  # [B, q, draws]: J times the changes that the first draws make


class Goal(NamedTuple):
    """What a run is to find: tensors with a row for each example that went up."""

    find: Callable[[Descent], list[Tensor]]
    outputs: int  # how many sums of outputs go down
    at_once: int  # and the fewest that do so together
    needs_whole_batch: bool = False
    has_tangents: bool = False  # as in `Graph`


def _budget(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / _GPU_SHARE
    return CPU_BUDGET


def _no_generator(device: torch.device) -> torch.Generator:
    raise NoClosedForm("the model draws random numbers that no rule follows")


class Run:
    """`plain` are the outputs without noise. Results have gradients only if `differentiable`."""

    def __init__(self, problem: Problem, plain: Tensor, goal: Goal, differentiable: bool) -> None:
        self.problem, self.plain, self.goal = problem, plain, goal
        self.differentiable = differentiable
        self.budget = _budget(problem.tensors[0].device)
        self.may_jump = False  # whether a noisy value was rounded, compared or detached
        self.is_direct = True  # whether the outputs are the one noisy layer's own result
        self.parameters = [
            Parameter(name, problem.own(name).contiguous(), noise)
            for name, noise in problem.noises.items()
            if name in problem.originals
        ]

    def _go_up(self, graph: Graph, rows: slice) -> tuple[Tensor, list[Parameter]]:
        """M, and the noisy parameters with the dropout masks."""
        problem = self.problem.part(rows)
        weights = [problem.means[name] for name in problem.exact_parameters]
        forward = Forward(graph, self.parameters, weights + [p.mean for p in self.parameters])
        given = {parameter.name: parameter.stand_in for parameter in self.parameters}
        for name in filter(problem.noises.__contains__, problem.inputs.tensors):
            mean = problem.means[name].clone()
            given[name] = forward.noisy_input(name, mean, problem.noises[name].own_variance(mean))
        generators = OwnGenerators(_no_generator) if problem.dropout else None
        M = forward.finish(problem.call(given, generators, forward)[0])
        self.may_jump |= forward.may_jump
        self.is_direct &= [tap.edge.node for tap in graph.taps] == [M.grad_fn]
        return flat(M), forward.parameters

    def _moments(self, rows: slice, must_finish: bool) -> tuple[list[Tensor], int]:
        """The goal's tensors, and about how many bytes they took.

        It raises `TooLarge` or `ExamplesMixed` unless it `must_finish`. Then it ignores the budget,
        and goes down once for each example if they cannot be told apart.
        """
        budget = math.inf if must_finish else self.budget
        kinds = self.problem.is_linear, self.goal.has_tangents
        graph = Graph(self.differentiable, budget, 1 + self.goal.at_once, *kinds)
        try:
            M, parameters = self._go_up(graph, rows)
            cut = partial(self.problem.part_of_changes, rows=rows)
            descent = Descent(graph, M, parameters, rows, cut, self.advance)
            try:
                found = self.goal.find(descent)
            except ExamplesMixed:
                if not must_finish:
                    raise
                each = [
                    self.goal.find(replace(descent, M=one, rows=slice(row, row + 1)))
                    for row, one in enumerate(M.split(1), rows.start or 0)
                ]
                found = [torch.cat(tensors) for tensors in zip(*each, strict=True)]
        finally:
            graph.taps.clear()  # they refer to the graph, and it to them
        return found if self.differentiable else [t.detach() for t in found], descent.peak

    def _stands_alone(self, rows: slice) -> bool:
        """Whether these examples give alone what they give in the batch."""
        if len(self.plain) != self.problem.rows:
            return False
        try:
            alone, _ = plain_outputs(self.problem.part(rows))
        except Exception:  # the model's own: some other argument is made for the whole batch
            return False
        return agree(flat(alone), self.plain[rows])

    def parts(self) -> Iterator[tuple[slice, list[Tensor]]]:
        """Yields some rows of the batch, with their results, until all are done."""
        title = "propagate: gradients" if self.differentiable else "propagate: closed form"
        with self.problem.progress(title, len(self.plain) * self.goal.outputs) as self.advance:
            yield from self._parts()

    def _parts(self) -> Iterator[tuple[slice, list[Tensor]]]:
        """It tries the whole batch. If that is too large it measures one example, and then takes as
        many as fit. If the examples cannot be told apart it takes them one by one.
        """
        total, whole, first = self.problem.rows, slice(None), slice(0, 1)
        try:
            found, _ = self._moments(whole, total <= 1 or self.goal.needs_whole_batch)
        except (TooLarge, ExamplesMixed) as error:
            mixed = isinstance(error, ExamplesMixed)
        else:
            yield whole, found
            return
        if self._stands_alone(first):
            found, peak = self._moments(first, True)
            step = 1 if mixed else max(1, int(self.budget / max(peak, 1)))
            others = [slice(row, min(row + step, total)) for row in range(1, total, step)]
            if all(map(self._stands_alone, others)):
                yield first, found
                del found
                for rows in others:
                    yield from self._part(rows)
                return
        yield whole, self._moments(whole, True)[0]

    def _part(self, rows: slice) -> Iterator[tuple[slice, list[Tensor]]]:
        """For rows that stand alone. One by one, if they will not go together and can."""
        singles = [slice(row, row + 1) for row in range(rows.start, rows.stop)]
        with suppress(TooLarge, ExamplesMixed):
            yield rows, self._moments(rows, len(singles) == 1)[0]
            return
        for each in singles if all(map(self._stands_alone, singles)) else [rows]:
            yield each, self._moments(each, True)[0]

    def whole(self) -> list[Tensor]:
        parts = [found for _, found in self.parts()]
        return [*map(torch.cat, zip(*parts, strict=True))] if len(parts) > 1 else parts[0]
