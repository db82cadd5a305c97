"""The theorems, as functions from figures to bounds. Each result is rounded up."""

import math

from widegauss._utils.tails import log_binomial_tail
from widegauss.ops.kl_inverse import kl_inverse
from widegauss.training.objectives import confidence_cost

_UP = 1 + 2**-48  # covers the rounding of a few float64 operations


def _share(errors: float, count: int) -> float:
    return min(1.0, errors / count * _UP)


def monte_carlo_upper(errors: float, draws: int, delta_mc: float, attempts: int = 1) -> float:
    """Hoeffding's bound, in its kl form, on the mean of `draws` independent losses in [0, 1]."""
    budget = (math.log(attempts) - math.log(delta_mc)) / draws
    return kl_inverse(_share(errors, draws), budget * _UP)


def pac_bayes_bound(
    empirical_upper: float, kl: float, examples: int, delta: float, prior_choices: int
) -> float:
    """Langford and Seeger's bound, with Maurer's constant."""
    budget = (kl + confidence_cost(examples, delta, prior_choices)) / examples
    return kl_inverse(empirical_upper, budget * _UP)


def single_draw_bound(
    errors: float, log_ratio: float, examples: int, delta: float, choices: int
) -> float:
    """The same for one drawn network, with log(posterior / prior) at it in place of the KL."""
    least = -confidence_cost(examples, delta, choices)  # a kl is never negative
    return pac_bayes_bound(
        _share(errors, examples), max(log_ratio, least), examples, delta, choices
    )


def binomial_bound(errors: int, examples: int, delta: float, choices: int = 1) -> float:
    """Clopper and Pearson's: the error at which so few mistakes have the chance delta / choices."""
    rounding = 2**-48 * (examples + 8) * math.log(examples + 8)  # of the terms of a tail's log
    log_level = (math.log(delta) - math.log(choices)) * _UP - rounding
    low, high = 0.0, 1.0
    while errors < examples and high - low > 2**-44 * high:
        middle = (low + high) / 2
        if log_binomial_tail(errors, examples, middle) <= log_level:
            high = middle
        else:
            low = middle
    return high
