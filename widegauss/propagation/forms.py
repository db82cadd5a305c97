"""The forms of Q. Those here find each entry; `estimate` has the one for many outputs."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.ops.low_rank import LowRank
from widegauss.propagation.check.base import View
from widegauss.propagation.check.verdict import CLOSED, DRAWN, Verdict
from widegauss.propagation.covariance.base import ClosedForm, Covariance, Found
from widegauss.propagation.covariance.drawn import Drawn
from widegauss.propagation.covariance.gram import MANY_OUTPUTS
from widegauss.propagation.covariance.traced import Traced
from widegauss.propagation.model.model import Model
from widegauss.propagation.nystrom import factored

_COPIES = 6  # of a full Q, that a call holds at once
_BLAMED_OUTPUTS = 0.25  # with more for each example, an error asks for fewer outputs


class Answer(NamedTuple):
    M: Tensor  # of any shape
    Q: Tensor | LowRank  # as `propagate` returns it
    samples: int = 0  # how many estimated the variances


class Form(View):
    """It has a method for each way to an answer. `closed` is what its `closed_form` gave."""

    @abstractmethod
    def from_closed_form(self, closed: Any, traced: Traced, verdict: Verdict) -> Answer:
        """Where the closed form stands for every example."""

    @abstractmethod
    def corrected(self, closed: Any, traced: Traced, drawn: Drawn, verdict: Verdict) -> Answer:
        """Where the closed form gives a part of the answer, and the draws give the rest."""

    @abstractmethod
    def from_draws(self, drawn: Drawn) -> Answer:
        """Where nothing of the closed form stands."""


class Entries(Form):
    """A form that one method of a `Covariance` gives. Each example goes its own way."""

    @abstractmethod
    def entries(self, covariance: Covariance[Found]) -> Found: ...

    def shaped(self, Q: Tensor) -> Tensor | LowRank:
        return Q

    def closed_form(self, traced: Traced) -> ClosedForm:
        return self.entries(traced)

    def from_closed_form(self, closed: Any, traced: Traced, verdict: Verdict) -> Answer:
        return Answer(closed.mean, self.shaped(closed.linear + closed.remainder))

    def corrected(self, closed: Any, traced: Traced, drawn: Drawn, verdict: Verdict) -> Answer:
        real = self.entries(drawn)
        M = torch.where(verdict.ways[:, None] == CLOSED, closed.mean, real.mean)
        ways = verdict.ways.view(-1, *[1] * (real.linear.dim() - 1))
        linear = torch.where(ways == DRAWN, real.linear, closed.linear)
        Q = linear + torch.where(ways == CLOSED, closed.remainder, real.remainder)
        if (kept := verdict.kept) is not None:  # as a block of their own, which keeps Q positive
            M, either, both = closed.mean.where(kept, M), kept, kept
            if Q.dim() == 3:
                either, both = kept[:, None] | kept[..., None], kept[:, None] & kept[..., None]
            Q = (closed.linear + closed.remainder).where(both, Q.masked_fill(either, 0))
        return Answer(M, self.shaped(Q))

    def from_draws(self, drawn: Drawn) -> Answer:
        real = self.entries(drawn)
        return Answer(real.mean, self.shaped(real.linear + real.remainder))


class Blocks(Entries):
    """A full Q for each example."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        plain, (rows, q) = model.plain, model.plain.shape
        if q > _BLAMED_OUTPUTS * rows:
            what = f"a full Q of {q:,} outputs ({MANY_OUTPUTS})"
        else:
            what = f"a full Q for {rows:,} examples (pass fewer at a time)"
        checks.fits_in_memory(what, _COPIES * plain.nbytes * q, plain.device)

    def entries(self, covariance: Covariance[Found]) -> Found:
        return covariance.blocks()


class Diagonal(Entries):
    def entries(self, covariance: Covariance[Found]) -> Found:
        return covariance.diagonal()

    def shaped(self, Q: Tensor) -> Tensor:
        return Q.reshape(self.model.shape)


class Factored(Blocks):
    """A `LowRank` of few outputs, from their full Q."""

    def __init__(self, model: Model, rank: int) -> None:
        super().__init__(model)
        self.rank = rank

    def shaped(self, Q: Tensor) -> LowRank:
        (factor, diagonal), shape = factored(Q, self.rank), self.model.shape
        return LowRank(factor.reshape(*shape, self.rank), diagonal.reshape(shape))


class Joint(Entries):
    """The whole batch counts as one example."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        plain, (rows, q) = model.plain, model.plain.shape
        what = f"the joint Q of {rows:,} x {q:,} outputs (pass fewer of either)"
        checks.fits_in_memory(what, _COPIES * plain.nbytes * rows * q, plain.device)
        self.remainder_is_guessed = rows > 1 and bool(model.noisy_parameters)

    def project(self, outputs: Tensor) -> Tensor:
        return outputs.flatten(-2).unsqueeze(-2)

    def entries(self, covariance: Covariance[Found]) -> Found:
        return covariance.joint()

    def shaped(self, Q: Tensor) -> Tensor:
        return Q[0]
