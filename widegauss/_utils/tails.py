"""Exact tails of counts, as logarithms, so that a level such as 2^-4096 stays finite."""

import math

import torch
from torch import Tensor


def log_choose(n: int, k: Tensor) -> Tensor:
    return math.lgamma(n + 1) - torch.lgamma(k + 1) - torch.lgamma(n - k + 1)


def _up_to(most: int, least: int = 0) -> Tensor:
    return torch.arange(least, most + 1, dtype=torch.float64, device="cpu")


def log_binomial_tail(count: int, trials: int, chance: float) -> float:
    """log P(at most `count` successes)."""
    k = _up_to(count)
    terms = log_choose(trials, k) + torch.xlogy(k, chance)
    terms += torch.special.xlog1py(trials - k, -chance)
    return float(terms.logsumexp(0))


def log_hypergeometric_tail(count: int, drawn: int, marked: int, total: int) -> float:
    """log P(at most `count` of the `marked` are among `drawn` of `total`, without replacement)."""
    k = _up_to(count, max(0, drawn + marked - total))
    ways = (log_choose(marked, k) + log_choose(total - marked, drawn - k)).logsumexp(0)
    return float(ways - log_choose(total, k.new_tensor(drawn)))
