"""Each example's Q, or its diagonal, as the sum of J diag(r) J^T over the sources of noise."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from widegauss.ops.descent import weighted_gram
from widegauss.propagation.covariance.last_layer import last_taps
from widegauss.propagation.covariance.sums import Sums
from widegauss.propagation.noise.forms import SHARED
from widegauss.propagation.noise.terms import Term
from widegauss.propagation.trace.backward import DIAGONAL_OUTPUTS, MANY_OUTPUTS, SMALLER, Descent
from widegauss.propagation.trace.graph import Graph


class Gram(Sums):
    """Its results are the last three fields of a `ClosedForm`."""

    def __init__(
        self,
        graph: Graph,
        start: Tensor,
        changes: dict[str, Tensor],
        guess: bool,
        skipped: Collection[int] = (),
        diagonal: bool = False,
    ) -> None:
        super().__init__(graph, start, changes, guess, skipped)
        self.diagonal = diagonal
        shape = (self.rows, *[self.outputs] * (1 if diagonal else 2))
        self.linear, self.remainder = start.new_zeros(shape), start.new_zeros(shape)
        self.responses = start.new_zeros(self.rows, self.outputs, len(changes[SHARED]))

    def add_responses(self, term: Term) -> None:
        if term.changes is not None and self.responses.numel():
            with torch.no_grad():
                self.responses[term.rows] += term.responses().to(self.responses)

    def add(self, term: Term) -> None:
        gram = weighted_gram(term.variance.expand(len(term.J), -1), term.J, self.diagonal)
        total = self.remainder if term.changes is None else self.linear
        total[term.rows] += gram.to(total)
        self.add_responses(term)

    def results(self) -> list[Tensor]:
        return [self.linear, self.remainder, self.responses]


def one_hot(outputs: Tensor, M: Tensor) -> Tensor:
    """The `start` that picks these outputs from each row of M."""
    rows, q = M.shape
    every = torch.arange(q, device=M.device)
    return (outputs[:, None, None] == every).to(M.dtype).expand(-1, rows, -1)


def covariance(descent: Descent, diagonal: bool, changes: dict[str, Tensor]) -> list[Tensor]:
    """The fields of a `ClosedForm`."""
    graph, M, changes = descent.graph, descent.M, descent.cut(changes)
    (rows, q), draws = M.shape, len(changes[SHARED])
    last = last_taps(descent, changes) if q > DIAGONAL_OUTPUTS else []
    last = [tap for tap in last if diagonal or tap.is_independent]
    if not descent.has_noise or 0 < len(last) == len(graph.taps):
        shape = (rows, q) if diagonal else (rows, q, q)
        sums = [M.new_zeros(shape), M.new_zeros(shape), M.new_zeros(rows, q, draws)]
    else:
        at_once = min(q, DIAGONAL_OUTPUTS) if diagonal else q
        descent.reserve(at_once, MANY_OUTPUTS if at_once > DIAGONAL_OUTPUTS else SMALLER)
        gram = partial(Gram, skipped=[tap.number for tap in last], diagonal=diagonal)
        parts = [
            descent.run(partial(gram, graph, one_hot(chosen, M), changes))
            for chosen in torch.arange(q, device=M.device).split(at_once)
        ]
        sums = [torch.cat(each, 1) for each in zip(*parts, strict=True)]
    for tap in last:
        for total, variances in zip(sums, (tap.linear, tap.remainder), strict=False):
            (total if diagonal else total.diagonal(0, 1, 2)).add_(variances)
        sums[2] += tap.responses
    return [M, *sums]
