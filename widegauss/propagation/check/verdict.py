"""The outcome of a check: each example's way to its answer, and that answer's estimated errors."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from widegauss.propagation.covariance.base import ClosedForm, variances
from widegauss.propagation.covariance.drawn import even_and_odd

CLOSED, CORRECTED, DRAWN = range(3)
WAY_NAMES = ("closed form", "corrected", "draws")


class Verdict(NamedTuple):
    """As a `Report`, with a row for each example that the check saw."""

    ways: Tensor
    pairs: int
    mean_error: Tensor
    variance_error: Tensor
    obstacle: str | None = None

    @classmethod
    def unchecked(cls, closed: ClosedForm) -> Self:
        unknown = torch.full((len(closed.mean),), torch.nan, device=closed.mean.device)
        return cls(torch.full_like(unknown, CLOSED, dtype=torch.long), 0, unknown, unknown)

    @classmethod
    def of(cls, ways: Tensor, pairs: Tensor, claim: ClosedForm | None) -> Self:
        """Where `pairs` [n, 2, B, q] give a result, the error is its standard error. Elsewhere it
        is how far they are from the `claim`."""
        n, (even, odd) = len(pairs), even_and_odd(pairs)
        spread = (even - even.mean(0)).square().sum(2) * n / (n - 1)
        total = odd.square().sum(2) + spread
        mean, variance, size = spread.mean(0) / n, total.var(0) / n, total.mean(0)
        if claim is not None:
            linear, remainder = variances(claim.linear).sum(1), variances(claim.remainder).sum(1)
            # What the odd parts hold beyond the linear one, from the draws whose J eps is known.
            known = claim.responses.movedim(2, 0)
            beyond = (odd[: len(known)].square() - known.square()).sum((0, 2)) / len(known)
            if_closed = (beyond + spread.mean(0) - remainder).square()
            if_corrected = beyond.square() + spread.var(0) / n
            mean = _by_way(ways, (even.mean(0) - claim.mean).square().sum(1), mean, mean)
            variance = _by_way(ways, if_closed, if_corrected, variance)
            size = _by_way(ways, linear + remainder, linear + spread.mean(0), size)
        size = size.clamp(min=torch.finfo(size.dtype).tiny)
        return cls(ways, n, (mean / size).sqrt(), variance.sqrt() / size)


def _by_way(ways: Tensor, if_closed: Tensor, if_corrected: Tensor, if_drawn: Tensor) -> Tensor:
    return if_closed.where(ways == CLOSED, if_corrected.where(ways == CORRECTED, if_drawn))
