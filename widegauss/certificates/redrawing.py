"""Seeds for a certificate's draws, and the warning against keeping the luckiest."""

import secrets
import warnings
from collections import Counter

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.nn.network import Network

# How often this process has drawn a certificate of one kind for the same weights and data.
_drawn: Counter[tuple[str, ...]] = Counter()


class RedrawWarning(UserWarning):
    """The same model was certified again, and the best of several draws is not a certificate."""


def fresh_seed(net: Network, ranks: Ranks) -> int:
    """From the operating system, and the same on every process."""
    return net.shards.gather(ranks.gather(secrets.randbits(63))[0])[0]


def given_seed(seed: int | None) -> int | None:
    return None if seed is None else checks.whole("seed", seed, 0, 2**64 - 1)


def count_attempt(subject: tuple[str, ...], paid_for: int) -> None:
    _drawn[subject] += 1
    if _drawn[subject] > paid_for:
        warnings.warn(
            f"this is certificate number {_drawn[subject]} for these weights and data. Each holds "
            "alone, but the best of them does not: to pick one, pass attempts=",
            RedrawWarning,
            stacklevel=3,
        )
