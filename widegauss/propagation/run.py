"""The closed form: the model, up and down, for as much of the batch as fits in memory."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.propagation.backward import DIAGONAL_OUTPUTS, covariance
from widegauss.propagation.draws import plain_outputs
from widegauss.propagation.forward import Forward
from widegauss.propagation.graph import Graph, NoClosedForm, TooLarge
from widegauss.propagation.layout import ExamplesMixed, agree
from widegauss.propagation.modes import OwnGenerators
from widegauss.propagation.parameters import Parameter
from widegauss.propagation.problem import Problem, Tensors

CPU_BUDGET = 2**29  # bytes, for one part of the batch
_GPU_SHARE = 8  # a GPU gives one part in this many of its memory


class ClosedForm(NamedTuple):
    """Q is `linear + remainder`. Each field has a row for each example."""

    M: Tensor
    linear: Tensor  # J diag(std^2) J^T over the weights and the input, if there are `changes`
    remainder: Tensor  # what activations, products and dropout add
    responses: Tensor  # [B, q, draws]: J times each of the `changes`


def _budget(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / _GPU_SHARE
    return CPU_BUDGET


def _no_generator(device: torch.device) -> torch.Generator:
    raise NoClosedForm("the model draws random numbers that no rule follows")


class Run:
    """`plain` are the outputs without noise. `changes` has some draws' changes to each noisy
    tensor, stacked. The results have gradients only if `differentiable`."""

    def __init__(
        self,
        problem: Problem,
        plain: Tensor,
        changes: Tensors,
        diagonal: bool,
        differentiable: bool,
    ) -> None:
        self.problem, self.plain, self.changes = problem, plain, changes
        self.diagonal, self.differentiable = diagonal, differentiable
        self.budget = _budget(problem.tensors[0].device)
        self.may_jump = False  # whether a noisy value was rounded, compared or detached
        self.parameters = [
            Parameter(
                name,
                problem.means[name].clone(memory_format=torch.contiguous_format),
                std.square(),
                changes.get(name),
            )
            for name, std in problem.stds.items()
            if name in problem.originals
        ]

    def _go_up(self, graph: Graph, rows: slice) -> tuple[Tensor, list[Parameter]]:
        """M, and the noisy parameters with the dropout masks."""
        problem = self.problem.part(rows)
        weights = [problem.means[name] for name in problem.exact_parameters]
        forward = Forward(graph, self.parameters, weights + [p.mean for p in self.parameters])
        given = {parameter.name: parameter.stand_in for parameter in self.parameters}
        for name in filter(problem.stds.__contains__, problem.inputs.tensors):
            changes = self.changes.get(name)
            if changes is not None and self.problem.is_batched(name):
                changes = changes[:, rows]
            mean, variance = problem.means[name].clone(), problem.stds[name].square()
            given[name] = forward.noisy_input(mean, variance, changes)
        generators = OwnGenerators(_no_generator) if problem.dropout else None
        M = forward.finish(problem.call(given, generators, forward)[0])
        self.may_jump |= forward.may_jump
        return M, forward.parameters

    def _moments(self, rows: slice, must_finish: bool) -> tuple[ClosedForm, int]:
        """The closed form, and about how many bytes it took.

        It raises `TooLarge` or `ExamplesMixed` unless it `must_finish`. Then it ignores the budget,
        and goes down once for each example if they cannot be told apart.
        """
        q = self.plain.shape[1]
        at_once = 1 + (min(q, DIAGONAL_OUTPUTS) if self.diagonal else q)
        graph = Graph(self.differentiable, math.inf if must_finish else self.budget, at_once)
        draws = max(map(len, self.changes.values()), default=0)
        try:
            M, parameters = self._go_up(graph, rows)
            peak = graph.peak_bytes(len(M))
            if peak > graph.budget:
                raise TooLarge
            if M.is_cpu:
                advice = 'with fewer `outputs` or covariance="diagonal" it would take less'
                checks.fits_in_memory(f"the covariance of {q:,} outputs ({advice})", peak)
            go_down = partial(covariance, graph, parameters, self.diagonal, draws)
            try:
                sums = go_down(M)
            except ExamplesMixed:
                if not must_finish:
                    raise
                sums = [torch.cat(each) for each in zip(*map(go_down, M.split(1)), strict=True)]
        finally:
            graph.taps.clear()  # they refer to the graph, and it to them
        return ClosedForm(M if self.differentiable else M.detach(), *sums), peak

    def _stands_alone(self, rows: slice) -> bool:
        """Whether these examples give alone what they give in the batch."""
        if len(self.plain) != self.problem.rows:
            return False
        try:
            alone, _ = plain_outputs(self.problem.part(rows))
        except Exception:  # the model's own: some other argument is made for the whole batch
            return False
        return agree(alone, self.plain[rows])

    def parts(self) -> Iterator[tuple[slice, ClosedForm]]:
        """Yields some rows of the batch, with their closed form, until all are done.

        It tries the whole batch. If that is too large it measures one example, and then takes as
        many as fit. If the examples cannot be told apart it takes them one by one.
        """
        total, whole, first = self.problem.rows, slice(None), slice(0, 1)
        try:
            closed, _ = self._moments(whole, total <= 1)
        except (TooLarge, ExamplesMixed) as error:
            mixed = isinstance(error, ExamplesMixed)
        else:
            yield whole, closed
            return
        if self._stands_alone(first):
            closed, peak = self._moments(first, True)
            step = 1 if mixed else max(1, int(self.budget / max(peak, 1)))
            others = [slice(row, min(row + step, total)) for row in range(1, total, step)]
            if all(map(self._stands_alone, others)):
                yield first, closed
                del closed
                for rows in others:
                    yield from self._part(rows)
                return
        yield whole, self._moments(whole, True)[0]

    def _part(self, rows: slice) -> Iterator[tuple[slice, ClosedForm]]:
        """For rows that stand alone. One by one, if they will not go together and can."""
        singles = [slice(row, row + 1) for row in range(rows.start, rows.stop)]
        with suppress(TooLarge, ExamplesMixed):
            yield rows, self._moments(rows, len(singles) == 1)[0]
            return
        for each in singles if all(map(self._stands_alone, singles)) else [rows]:
            yield each, self._moments(each, True)[0]

    def whole(self) -> ClosedForm:
        parts = [closed for _, closed in self.parts()]
        return ClosedForm(*map(torch.cat, zip(*parts, strict=True)))
