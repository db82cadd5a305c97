"""A hold-out bound for losses from 0 to 1, which gains where they are seldom 0 or 1.

If the true mean is mu or more, the product of 1 + bet * (mu - loss) over independent losses has an
expectation of at most 1, for any bet from 0 to 1 / (1 - mu). So has a mixture of such products, and
by Markov's inequality it reaches 1 / delta with a chance of at most delta.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from widegauss.certificates.inequalities import monte_carlo_upper

# Stored certificates verify by these constants.
_BINS = 32
# Multiples of the best bet against losses of 0 or 1, and their weights. The first has most, so that
# such losses get nearly Hoeffding's bound.
_BETS, _WEIGHTS = np.array([1, 2.5, 6]), np.array([0.7, 0.2, 0.1])
_BOLDEST = 0.9  # of the largest bet, which one loss of 1 would ruin
_STEPS = 2048  # of the means that are tried, for each factor of e
_ROUNDING = 1e-9  # nats for each loss


def histogram(losses: Tensor) -> list[float]:
    """Weights at 0, 1/32, ..., 1. Sharing a loss between its two neighbours keeps the mean.

    The log of a factor is concave in the loss, so that can only lower a product.
    """
    places = losses.to("cpu", torch.float64).numpy() * _BINS
    below = np.minimum(places.astype(np.int64), _BINS - 1)
    above = np.bincount(below + 1, places - below, _BINS + 1)
    return list((above + np.bincount(below, below + 1 - places, _BINS + 1)).tolist())


def _least_plausible(mu: np.ndarray, budget: float) -> np.ndarray:
    """The least p with kl(p || mu) <= budget, by bisection. The best bet is the one against it."""
    low, high = np.zeros_like(mu), mu
    for _ in range(40):
        p = (low + high) / 2
        plausible = p * np.log(p / mu) + (1 - p) * (np.log1p(-p) - np.log1p(-mu)) <= budget
        low, high = np.where(plausible, low, p), np.where(plausible, p, high)
    return low


def betting_bound(weights: Sequence[float], delta: float, choices: int = 1) -> float:
    """From a `histogram`. Fixed means are tried from the top down, until one is not rejected."""
    counts, losses = np.array(weights, np.float64), np.linspace(0, 1, _BINS + 1)
    if counts.shape != losses.shape or not (counts >= 0).all() or not counts.any():
        raise ValueError("the histogram of the losses is none")
    examples, total = round(counts.sum()), float(counts @ losses)
    level = math.log(choices) - math.log(delta)
    # From here up, the first bet alone rejects every mean.
    hoeffding = monte_carlo_upper(total, examples, delta * _WEIGHTS[0], choices)
    lowest = min(hoeffding, (total + 1e-3) / examples)
    first, last = (math.floor(-math.log(mean) * _STEPS) for mean in (hoeffding, lowest))
    means = np.exp(-np.arange(first, last + 2) / _STEPS)
    mu = means[1:, None]
    best = 1 - _least_plausible(mu, (level - math.log(_WEIGHTS[0])) / examples) / mu
    bets = np.minimum(_BETS * best, np.maximum(best, _BOLDEST)).clip(max=1 - 1e-12) / (1 - mu)
    logs = np.log1p(bets[..., None] * (mu[..., None] - losses)) @ counts + np.log(_WEIGHTS)
    rejected = np.logaddexp.reduce(logs, axis=1) >= level + _ROUNDING * examples
    return float(means[np.append(rejected, False).argmin()])
