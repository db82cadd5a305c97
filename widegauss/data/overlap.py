"""Signs that a sample is not independent of the rows that a prior saw, where some rows are equal.

Each function takes hashes of inputs. Were both samples independent draws from one distribution,
every way of dealing their pooled rows between them would be as likely as any other.
"""

import math

import torch
from torch import Tensor

from widegauss._utils.tails import log_binomial_tail, log_choose
from widegauss.data.split import LOG_LEVEL

_LEAST_EXPECTED = 5  # rows in a cell, for the chi-squared distribution to hold


def numbered(*samples: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Numbers the distinct values. For each sample: its rows' numbers, and each number's count."""
    values, numbers = torch.cat(samples).unique(return_inverse=True)
    parts = list(numbers.split([len(sample) for sample in samples]))
    return parts, [torch.bincount(part, minlength=len(values)) for part in parts]


def earlier_copies(numbers: Tensor, counts: Tensor) -> Tensor:
    """For each row, how many rows before it have its number."""
    order = numbers.argsort(stable=True)
    starts = counts.cumsum(0) - counts
    earlier = torch.empty_like(numbers)
    earlier[order] = torch.arange(len(numbers), device="cpu") - starts[numbers[order]]
    return earlier


def share_rows(first: Tensor, second: Tensor) -> bool:
    return bool(torch.isin(first, second).any())


def _pairs_straddle(in_seen: Tensor, in_given: Tensor) -> bool:
    """Of the inputs that occur twice in all, too many occur once in each sample."""
    n, m = int(in_seen.sum()), int(in_given.sum())
    pairs = in_seen + in_given == 2
    on_one_side = int((pairs & (in_seen != 1)).sum())
    chance = 1 - 2 * n * m / ((n + m) * (n + m - 1))
    return log_binomial_tail(on_one_side, int(pairs.sum()), chance) < LOG_LEVEL


def _in_order(seen: Tensor, given: Tensor, in_given: Tensor) -> bool:
    """The seen rows stand among the given ones in their own order, and chance cannot explain it."""
    remaining = iter(given.tolist())
    if not all(row in remaining for row in seen.tolist()):
        return False
    placings = log_choose(len(given), seen.new_tensor(len(seen), dtype=torch.float64))
    return float(placings + (in_given[seen].double() / len(given)).log().sum()) < LOG_LEVEL


def _too_alike(in_seen: Tensor, in_given: Tensor) -> bool:
    """The counts of the common inputs agree better than those of two samples would."""
    pooled = (in_seen + in_given).double()
    share = float(in_seen.sum() / pooled.sum())
    common = pooled * min(share, 1 - share) >= _LEAST_EXPECTED
    if common.sum() < 10:
        return False
    gaps = (in_seen - share * pooled).square() / (pooled * share * (1 - share))
    degrees = (common.sum() - 1).double()
    return bool(torch.special.gammainc(degrees / 2, gaps[common].sum() / 2) < math.exp(LOG_LEVEL))


def holds_all(given: Tensor, part: Tensor) -> bool:
    """Whether `given` evidently holds every row of `part`, and not just rows that equal them."""
    (given, part), (in_given, in_part) = numbered(given, part)
    if not len(part) or (in_given < in_part).any():
        return False
    return _in_order(part, given, in_given) or _too_alike(in_part, in_given)


def holds_some(given: Tensor, part: Tensor) -> bool:
    """Whether `given` evidently holds many rows of `part`, or all of them."""
    _, (in_given, in_part) = numbered(given, part)
    return _pairs_straddle(in_part, in_given) or holds_all(given, part)


def is_thinned(given: Tensor, part: Tensor) -> bool:
    """Whether `given` has each distinct row of `part`, which has repeats, and none of its own."""
    _, (in_given, in_part) = numbered(given, part)
    repeats = int((in_part > 1).sum())
    return repeats > 0 and bool(in_given.max() == 1) and bool(in_given[in_part > 0].all())
