"""The answer that follows from the check's verdict, and an account of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from widegauss.propagation.check.by_draws import CLOSED, DRAWN, Verdict, even_and_odd
from widegauss.propagation.covariance.batching import ClosedForm

_WAYS = ("closed form", "corrected", "draws")


@dataclass(frozen=True)
class Report:
    """How `propagate` came to its answer.

    Attributes:
        ways: for each example, "closed form", "corrected" or "draws".
        pairs: how many pairs of draws were made.
        mean_error: [B], the estimated error of M, in deviations of the outputs.
        variance_error: [B], the estimated relative error of the trace of Q.
        obstacle: why the model has no closed form, or None if it has one.
        samples: how many draws estimated the variances of many outputs, or else 0.

    Without draws, both errors are NaN.
    """

    ways: tuple[str, ...]
    pairs: int
    mean_error: Tensor
    variance_error: Tensor
    obstacle: str | None
    samples: int = 0


def _sum_of_squares(samples: Tensor, diagonal: bool) -> Tensor:
    """Of `samples` [n, B, q]."""
    if diagonal:
        return samples.square().sum(0)
    return samples.permute(1, 2, 0) @ samples.transpose(0, 1)


def combined(
    closed: ClosedForm | None, pairs: Tensor | None, ways: Tensor, diagonal: bool
) -> tuple[Tensor, Tensor]:
    """M and Q, each example's by its way. What no example needs is None."""
    if pairs is None:
        assert closed is not None
        return closed.M, closed.linear + closed.remainder
    is_masked = pairs[0, 0].isinf()
    even, odd = even_and_odd(pairs.masked_fill(is_masked, 0))
    M = even.mean(0)
    of_even = _sum_of_squares(even - M, diagonal) / (len(pairs) - 1)
    M = M.where(~is_masked, pairs[0, 0])
    of_odd = _sum_of_squares(odd, diagonal) / len(pairs)
    if closed is None:
        return M, of_odd + of_even
    M = torch.where(ways[:, None] == CLOSED, closed.M, M)
    ways = ways.view(-1, *[1] * (of_even.dim() - 1))
    linear = torch.where(ways == DRAWN, of_odd, closed.linear)
    return M, linear + torch.where(ways == CLOSED, closed.remainder, of_even)


def _errors(verdict: Verdict) -> tuple[Tensor, Tensor]:
    """Where draws gave a result, its standard error. Elsewhere, how far they are from it."""
    assert verdict.pairs is not None
    n, closed, ways = len(verdict.pairs), verdict.closed, verdict.ways
    even, odd = even_and_odd(verdict.pairs)
    spread = (even - even.mean(0)).square().sum(2) * n / (n - 1)
    total = odd.square().sum(2) + spread
    mean, variance, size = spread.mean(0) / n, total.var(0) / n, total.mean(0)
    if closed is not None:
        Q = combined(closed, verdict.pairs, ways, closed.linear.dim() == 2)[1]
        size, remainder = (
            (t if t.dim() == 2 else t.diagonal(0, 1, 2)).sum(1) for t in (Q, closed.remainder)
        )
        # What the odd parts hold beyond the linear one, from the draws whose J eps is known.
        known = closed.responses.movedim(2, 0)
        beyond = (odd[: len(known)].square() - known.square()).sum((0, 2)) / max(len(known), 1)
        if_closed = (beyond + spread.mean(0) - remainder).square()
        if_corrected = beyond.square() + spread.var(0) / n
        mean = torch.where(ways == CLOSED, (even.mean(0) - closed.M).square().sum(1), mean)
        unless_drawn = torch.where(ways == CLOSED, if_closed, if_corrected)
        variance = torch.where(ways == DRAWN, variance, unless_drawn)
    size = size.clamp(min=torch.finfo(size.dtype).tiny)
    return (mean / size).sqrt(), variance.sqrt() / size


def report_of(verdict: Verdict, obstacle: str | None, rows: int, samples: int) -> Report:
    """A joint verdict holds for each of the `rows`."""
    ways = tuple(_WAYS[way] for way in verdict.ways.expand(rows).tolist())
    if verdict.pairs is None:
        unknown = torch.full((rows,), torch.nan, device=verdict.ways.device)
        return Report(ways, 0, unknown, unknown, obstacle, samples)
    of_mean, of_variance = (error.expand(rows) for error in _errors(verdict))
    return Report(ways, len(verdict.pairs), of_mean, of_variance, obstacle, samples)
