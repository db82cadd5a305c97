"""A noisy count sketch. It tells how many of some rows are in a set, but not whether any one is.

Each distinct row adds 1 or -1 to one cell, both by its hash. Each cell then gets discrete Laplace
noise of scale 1, as differential privacy with epsilon = 1 asks.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from widegauss.data.examples import EXACT, ROUNDED

CELLS = 4096
SECRET_BYTES = 8 * CELLS  # two 32-bit numbers for each cell's noise
_NOISE_VARIANCE = 2 * math.e / (math.e - 1) ** 2
_DEVIATIONS = 4  # the noise reaches so many about once in 30,000 tries
_MOST_MERGED = 0.1  # of the distinct rows; if float32 merges more, exact values are sketched


def _signed_counts(hashes: np.ndarray) -> np.ndarray:
    return np.bincount(hashes % CELLS, 1 - 2 * (hashes // CELLS % 2), CELLS)


def _laplace_noise(secret: bytes) -> np.ndarray:
    """The difference of two geometric variables."""
    uniform = (np.frombuffer(secret, "<u4").reshape(2, CELLS) + 0.5) / 2**32
    first, second = np.floor(-np.log(uniform))
    return np.asarray(first - second)


def _most_expected(count: int) -> float:
    """A Poisson mean is hardly above this, if this `count` was observed."""
    return count + _DEVIATIONS * math.sqrt(count) + 4


@dataclass(frozen=True)
class Sketch:
    cells: bytes  # int8
    distinct: int  # rows
    recurring_share: float  # of the rows, at most, that equal another; and so of new rows
    exact: bool  # whether rows are known by their exact values, and not those in float32

    @classmethod
    def of(cls, keys: Tensor, secret: bytes) -> Self:
        """`secret` is `SECRET_BYTES` that no reader of the sketch can work out."""
        exact = len(keys[:, ROUNDED].unique()) < (1 - _MOST_MERGED) * len(keys[:, EXACT].unique())
        hashes, counts = np.unique(keys[:, EXACT if exact else ROUNDED].numpy(), return_counts=True)
        cells = (_signed_counts(hashes) + _laplace_noise(secret)).clip(-127, 127)
        recurring = 2 * _most_expected(int(counts[counts > 1].sum()) // 2)  # they come in pairs
        return cls(cells.astype(np.int8).tobytes(), len(hashes), recurring / len(keys), exact)

    def _distinct_hashes(self, keys: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(keys[:, EXACT if self.exact else ROUNDED].numpy(), return_counts=True)

    def _estimate(self, hashes: np.ndarray) -> tuple[float, float]:
        """How many of these distinct rows are in the set, and a margin for the error of that."""
        own = _signed_counts(hashes)
        variance = _NOISE_VARIANCE * float(own @ own) + len(hashes) * self.distinct / CELLS
        return float(own @ np.frombuffer(self.cells, np.int8)), _DEVIATIONS * math.sqrt(variance)

    def shared_and_missing(self, keys: Tensor) -> tuple[int, int]:
        """About how many of its rows are among `keys`, and how many are not; 0 if maybe none."""
        hashes = self._distinct_hashes(keys)[0]
        estimate, margin = self._estimate(hashes)
        shared = int(np.clip(round(estimate), 0, min(self.distinct, len(hashes))))
        some_are_missing = min(len(hashes), estimate + margin) < self.distinct
        return shared, self.distinct - shared if some_are_missing else 0

    def overlaps(self, keys: Tensor, rows: int) -> bool:
        """Whether more of `keys` are among its `rows` than those of a new sample would be.

        Common rows are in any sample, so only those that occur once in `keys` count. How many of
        those are in the set by chance follows from the repeats on either side (Good and Turing).
        """
        hashes, counts = self._distinct_hashes(keys)
        once, twice = hashes[counts == 1], int((counts == 2).sum())
        by_chance = min(
            len(once) * self.recurring_share, 2 * _most_expected(twice) * rows / len(keys)
        )
        estimate, margin = self._estimate(once)
        return by_chance + margin < min(estimate, len(once), self.distinct)
