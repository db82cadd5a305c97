"""Seeds for a certificate's draws, and the warnings against keeping the luckiest."""

import secrets
import warnings
from collections import Counter, defaultdict

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.data.examples import Examples
from widegauss.nn.network import Network

# How often this process has drawn a certificate of one kind for the same weights and data.
_drawn: Counter[tuple[str, ...]] = Counter()
# The models that this process has given a hold-out bound, for each set of rows.
_tried: defaultdict[tuple[int, ...], set[tuple[str, int]]] = defaultdict(set)


class RedrawWarning(UserWarning):
    """The same rows were certified again, and the best of several results is no certificate."""


def fresh_seed(net: Network, ranks: Ranks) -> int:
    """From the operating system, and the same on every process."""
    return net.shards.gather(ranks.gather(secrets.randbits(63))[0])[0]


def given_seed(seed: int | None) -> int | None:
    return None if seed is None else checks.integer("seed", seed, 0, 2**64 - 1)


def count_attempt(subject: tuple[str, ...], paid_for: int) -> None:
    _drawn[subject] += 1
    if _drawn[subject] > paid_for:
        warnings.warn(
            f"this is certificate number {_drawn[subject]} for these weights and data. Each holds "
            "alone, but the best of them does not: to pick one, pass attempts=",
            RedrawWarning,
            stacklevel=5,
        )


def count_model(rows: Examples, weights_hash: str, errors: int, paid_for: int) -> None:
    """The `errors` tell apart models that differ only in their code."""
    models = _tried[len(rows), *rows.keys().sum(0).tolist()]  # the same in any order
    models.add((weights_hash, errors))
    if len(models) > paid_for:
        warnings.warn(
            f"{len(models)} models have now had a hold-out bound on these rows. Each holds alone, "
            "but the best of them does not: to pick one of K, certify it with prior_choices=K, or "
            "on rows that had no part in the choice",
            RedrawWarning,
            stacklevel=5,
        )
