"""Each example's Q, or its diagonal, as the sum of J diag(r) J^T over the sources of noise."""

from collections.abc import Collection

import torch
from torch import Tensor

from widegauss.ops.descent import weighted_gram
from widegauss.propagation.covariance.base import variances
from widegauss.propagation.covariance.last_layer import last_sources
from widegauss.propagation.covariance.sums import Sums
from widegauss.propagation.noise.terms import Kind, Term
from widegauss.propagation.trace.trace import FEWER_EXAMPLES, Trace

DIAGONAL_OUTPUTS = 16  # go backward at once, where Q is diagonal and so needs no pairs of them
MANY_OUTPUTS = 'pass covariance="low_rank" or "diagonal", or pick fewer with `outputs`'


def zeros(trace: Trace, outputs: int, diagonal: bool) -> list[Tensor]:
    """The linear part, the remainder and the responses of outputs that have no noise."""
    mean, size = trace.mean, (len(trace.mean), outputs)
    shape = size if diagonal else (*size, outputs)
    return [mean.new_zeros(shape), mean.new_zeros(shape), mean.new_zeros(*size, trace.draws)]


class Gram(Sums):
    """Its results are as those of `zeros`."""

    def __init__(
        self, trace: Trace, start: Tensor, skipped: Collection[int] = (), diagonal: bool = False
    ) -> None:
        super().__init__(trace, start, skipped)
        self.diagonal = diagonal

    def clear(self) -> None:
        self.linear, self.remainder, self.responses = zeros(self.trace, self.outputs, self.diagonal)

    def add_responses(self, term: Term) -> None:
        if term.kind is not Kind.REMAINDER and self.responses.numel():
            with torch.no_grad():
                self.responses[term.rows] += term.responses().to(self.responses)

    def add(self, term: Term) -> None:
        gram = weighted_gram(term.variance.expand(len(term.J), -1), term.J, self.diagonal)
        total = self.remainder if term.kind is Kind.REMAINDER else self.linear
        total[term.rows] += gram.to(total)
        self.add_responses(term)

    def results(self) -> list[Tensor]:
        return [self.linear, self.remainder, self.responses]


def one_hot(outputs: Tensor, M: Tensor) -> Tensor:
    """The `start` that picks these outputs from each row of M."""
    rows, q = M.shape
    every = torch.arange(q, device=M.device)
    return (outputs[:, None, None] == every).to(M.dtype).expand(-1, rows, -1)


def entries(trace: Trace, diagonal: bool) -> list[Tensor]:
    """M, the linear part, the remainder and the responses."""
    M, q = trace.mean, trace.mean.shape[1]
    last = last_sources(trace) if q > DIAGONAL_OUTPUTS else []
    last = [source for source in last if diagonal or source.is_independent]
    if not trace.has_noise or 0 < len(last) == len(trace.graph.sources):
        linear, remainder, responses = zeros(trace, q, diagonal)
    else:
        at_once = min(q, DIAGONAL_OUTPUTS) if diagonal else q
        trace.reserve(at_once, MANY_OUTPUTS if at_once > DIAGONAL_OUTPUTS else FEWER_EXAMPLES)
        skipped = [source.number for source in last]
        parts = [
            Gram(trace, one_hot(chosen, M), skipped, diagonal).compute()
            for chosen in torch.arange(q, device=M.device).split(at_once)
        ]
        linear, remainder, responses = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    for source in last:
        variances(linear).add_(source.linear)
        variances(remainder).add_(source.remainder)
        responses += source.responses()
    return [M, linear, remainder, responses]
